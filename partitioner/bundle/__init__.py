"""What is kept on disk: the bundle format, and the cache."""
