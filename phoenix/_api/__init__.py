"""The public functions and classes of `phoenix`, apart from ranks."""
