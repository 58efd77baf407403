"""The data in MPI's messages: buffers, datatypes, pickles and reduction operations."""
