"""Starting and finalizing MPI, its options, and running scripts that import mpi4py."""
