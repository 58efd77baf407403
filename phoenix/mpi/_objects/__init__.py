"""MPI's basic objects: handles, constants, errors, groups, info objects and statuses."""
