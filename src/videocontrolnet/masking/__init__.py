"""Object tracking within a shot, for `tracking` and `segmenting`."""
