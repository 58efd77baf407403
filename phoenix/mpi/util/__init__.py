"""Phoenix's `mpi4py.util`, which has `dtlib` and `pkl5` but not `pool` or `sync`."""

from phoenix.mpi._startup.mpi4py_alias import unsupported_submodules as _unsupported_submodules

__all__: list[str] = []
__getattr__ = _unsupported_submodules("mpi4py.util", "pool", "sync")
