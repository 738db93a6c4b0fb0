"""The files of the cache on disk."""
