"""Makes `import mpi4py` mean `phoenix.mpi`, in this process only."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_PRESENT = {
    "mpi4py": "phoenix.mpi",
    "mpi4py.MPI": "phoenix.mpi.MPI",
    "mpi4py.util": "phoenix.mpi.util",
    "mpi4py.util.dtlib": "phoenix.mpi.util.dtlib",
    "mpi4py.util.pkl5": "phoenix.mpi.util.pkl5",
}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "mpi4py":
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name == "mpi4py.rc":
            sys.modules[name] = import_module("phoenix.mpi").rc
        elif name in _PRESENT:
            sys.modules[name] = import_module(_PRESENT[name])
        else:
            raise ImportError(
                f"{name} is not supported by Phoenix; docs/mpi-support.md lists what is", name=name
            )


def install() -> None:
    sys.meta_path.insert(0, _Finder())
