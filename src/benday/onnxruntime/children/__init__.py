"""`install()` puts this folder on the path, which spawned processes inherit."""
