"""The communicator core that ranks and the MPI API share."""
