"""`mpi4py.util`."""

from phoenix.mpi._startup.alias import refuser as _refuser

__all__: list[str] = []
__getattr__ = _refuser("mpi4py.util", "pool", "sync")
