"""MPI's handles, errors, groups and constants."""
