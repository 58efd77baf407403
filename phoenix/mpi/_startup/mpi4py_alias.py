"""An import hook that makes `import mpi4py` load `phoenix.mpi`, in this process and its workers."""

import sys
from collections.abc import Sequence
from importlib import import_module, util
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


def _real_name(name: str) -> str:
    return "phoenix.mpi" + name.removeprefix("mpi4py")


def _real_spec(name: str) -> Any:
    """Return the spec of the module that `name` stands for, or None if Phoenix has none."""
    try:
        return util.find_spec(_real_name(name))
    except ValueError:  # a placeholder from `_stable_names`, which has no spec
        return None


class _Mpi4pyFinder:
    """The `sys.meta_path` finder and loader for `mpi4py` and all its submodules."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "mpi4py.rc":
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if name.partition(".")[0] != "mpi4py" or (real := _real_spec(name)) is None:
            return None
        spec = ModuleSpec(name, self, origin=real.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def get_code(self, name: str) -> CodeType | None:
        """Return the code for `python -m` to run."""
        real = _real_spec(name)
        return real.loader.get_code(real.name) if real else None

    def find_distributions(self, context: Any) -> list[Any]:
        """Answer `importlib.metadata.version("mpi4py")`.

        Only a search by that name is answered, so listings of installed packages do not show
        mpi4py.
        """
        if (context.name or "").lower() != "mpi4py":
            return []
        from importlib.metadata import Distribution

        class AliasDistribution(Distribution):
            def read_text(self, filename: str) -> str | None:
                version = import_module("phoenix.mpi").__version__
                return f"Name: mpi4py\nVersion: {version}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return Path(__file__).parent / path

        return [AliasDistribution()]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Replace the empty module in `sys.modules` by Phoenix's, which the import then returns."""
        name = module.__name__
        if name == "mpi4py.rc":
            sys.modules[name] = import_module("phoenix.mpi").rc
        else:
            sys.modules[name] = import_module(_real_name(name))
        if name == "mpi4py":
            sys.modules["mpi4py.rc"] = sys.modules[name].rc


def install() -> None:
    """Install the hook, here and in any worker that multiprocessing starts from this process."""
    sys.meta_path.insert(0, _Mpi4pyFinder())
    if (folder := str(Path(__file__).with_name("worker_path"))) not in sys.path:
        sys.path.insert(0, folder)
