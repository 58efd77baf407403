"""Phoenix's `mpi4py.util`, which has `dtlib`, `pkl5`, `pool` and `sync`."""

__all__: list[str] = []
