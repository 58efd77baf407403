"""Starting and finalizing MPI."""
