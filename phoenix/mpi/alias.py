"""Makes `import mpi4py` mean `phoenix.mpi`, in this process only."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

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
            raise left_out(name)


def left_out(name: str) -> ImportError:
    text = f"phoenix.mpi leaves out {name}; docs/mpi-support.md has the table of what is supported"
    return ImportError(text, name=name)


def refuser(package: str, *names: str) -> Callable[[str], NoReturn]:
    """A package's `__getattr__`, so that `from mpi4py import futures` says why it fails."""

    def refuse(name: str) -> NoReturn:
        if name in names:
            raise left_out(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return refuse


def install() -> None:
    sys.meta_path.insert(0, _Finder())
