"""The on-disk cache of compiled programs."""

from benday.caching.space import Usage, clear, folder, usage

__all__ = ["Usage", "clear", "folder", "usage"]
