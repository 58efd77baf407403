"""A snapshot of one rank's script: its variables and MPI's state, as one object graph.

snapshot.py         taking a snapshot, and loading it into a replay
regions.py          a snapshot without its arrays' memory, which a replay fetches at its jump
variables.py        the variables of the program's modules and frames
anchors.py          the objects that a loop began with, which a restore refills instead of replacing
reducers.py         how each kind of object is pickled
library_objects.py  the objects of libraries whose own pickling would fail, or lose state
refusals.py         what to do about an object, a thread or a child that cannot be saved
mpi_state.py        MPI's handles, requests, windows and waiting messages
"""
