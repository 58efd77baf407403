"""`Comm` and `Request`."""
