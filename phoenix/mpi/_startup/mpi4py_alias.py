"""Makes `import mpi4py` mean `phoenix.mpi`, in this process only."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

_PRESENT = {
    "mpi4py": "phoenix.mpi",
    "mpi4py.MPI": "phoenix.mpi.MPI",
    "mpi4py.typing": "phoenix.mpi.typing",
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

    def find_distributions(self, context: Any) -> list[Any]:
        """For `importlib.metadata.version("mpi4py")`. Listings show only what is installed."""
        if (context.name or "").lower() != "mpi4py":
            return []
        from importlib.metadata import Distribution

        class Face(Distribution):
            def read_text(self, filename: str) -> str | None:
                version = import_module("phoenix.mpi").__version__
                return f"Name: mpi4py\nVersion: {version}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return Path(__file__).parent / path

        return [Face()]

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
    text = f"phoenix.mpi leaves out {name}; docs/reference/mpi.md lists what is supported"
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
