"""`python -m mpi4py`, which is short for `python -m mpi4py.run`."""

from phoenix.mpi.run import main

if __name__ == "__main__":
    main()
