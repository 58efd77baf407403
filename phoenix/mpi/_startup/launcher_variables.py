"""Answers a rank's look-ups of `OMPI_COMM_WORLD_SIZE` and the other variables that mpiexec sets.

Some libraries import mpi4py only if they find such a variable, and would otherwise run a serial
copy on every rank. The variables are not really set, for two reasons. A real MPI, in this process
or in one that it starts, would take them to mean that its own launcher is there. And their values
are not known until every peer has joined the job. So `os.environ` answers only when it is asked for
one by name, and leaves them out of its listings and copies, which are what subprocesses get.
"""

import os
from collections.abc import Callable
from typing import NamedTuple


class Place(NamedTuple):
    """A rank's place in the world, and among the ranks of its host."""

    rank: int
    size: int
    local_rank: int
    local_size: int


# Open MPI's names, and then those of MPICH and Intel MPI, with the field of `Place` for each.
_FIELDS = {
    b"OMPI_COMM_WORLD_RANK": "rank",
    b"OMPI_COMM_WORLD_SIZE": "size",
    b"OMPI_COMM_WORLD_LOCAL_RANK": "local_rank",
    b"OMPI_COMM_WORLD_NODE_RANK": "local_rank",
    b"OMPI_COMM_WORLD_LOCAL_SIZE": "local_size",
    b"PMI_RANK": "rank",
    b"PMI_SIZE": "size",
    b"MPI_LOCALRANKID": "local_rank",
    b"MPI_LOCALNRANKS": "local_size",
}


class _Variables(dict[bytes, bytes]):
    """The dictionary behind `os.environ`, with answers for the launcher's variables."""

    def __init__(self, variables: dict[bytes, bytes], find_place: Callable[[], Place | None]):
        super().__init__(variables)
        self._find_place = find_place
        self._fields = dict(_FIELDS)  # less those that the program has deleted
        self._pid = os.getpid()  # a forked child is not a rank

    def __missing__(self, name: bytes) -> bytes:
        if name in self._fields and os.getpid() == self._pid and (place := self._find_place()):
            return b"%d" % getattr(place, self._fields[name])
        raise KeyError(name)

    def __delitem__(self, name: bytes) -> None:
        if self._fields.pop(name, None) is None or name in self:
            super().__delitem__(name)


def install(find_place: Callable[[], Place | None]) -> None:
    """Answer look-ups from now on. `find_place` returns None if this process cannot be a rank."""
    # If srun or mpiexec started phoenix-run, the values that it set describe the launchers.
    for name in _FIELDS:
        os.environb.pop(name, None)
    variables = _Variables(dict(os.environb), find_place)
    for mapping in (os.environ, os.environb):
        vars(mapping)["_data"] = variables
