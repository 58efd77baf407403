"""Pickles the program of a cluster's run, and the handles of the matrices that runs return.

The runtime expects every peer to have the program's classes in its `__main__` module. So a program
is unpickled into the peer's `__main__`, which is then much like the notebook's or the script's own.
"""

import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from phoenix._cluster import payloads, picklers
from phoenix._codec import user_classes
from phoenix.errors import UsageError

# On a peer, while a program is unpickled: finds the matrix that a handle's key stands for.
_FIND_MATRIX: ContextVar[Callable[[str], Any]] = ContextVar("phoenix matrices")
# On a peer: the module that runs share, and the classes that stored values may be instances of.
_main = ModuleType("__main__")
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
# In a client: the handles that the user's program still refers to, by key.
_handles: WeakValueDictionary[str, "MatrixHandle"] = WeakValueDictionary()


class MatrixHandle:
    """Stands for a matrix or its factors, which stay on the peers for as long as this exists."""

    def __init__(self, key: str, shape: tuple[int, int], dtype: Any, text: str) -> None:
        self.shape, self.dtype = shape, dtype
        self._key, self._text = key, text

    def __repr__(self) -> str:
        return f"{self._text.removesuffix('>')}, on a cluster>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _matrix_for, (self._key,)

    def __copy__(self, *_: object) -> "MatrixHandle":
        return self

    __deepcopy__ = __copy__

    def to_numpy(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "this matrix is on the cluster's peers; collect it with "
            "cluster.run(phoenix.linalg.Matrix.to_numpy, matrix)"
        )

    __array__ = to_numpy


def handle_for(key: str, *description: Any) -> MatrixHandle:
    """In a client, return the one handle for `key`. A pickled result calls this."""
    return _handles.setdefault(key, MatrixHandle(key, *description))


def _matrix_for(key: str) -> Any:
    if (find := _FIND_MATRIX.get(None)) is None:
        raise UsageError("a matrix on a cluster can be used only by cluster.run, and not by a task")
    return find(key)


@dataclass
class ClusterProgram:
    """A run's function and arguments, and what a peer needs in order to load them."""

    data: bytes
    classes: dict[str, bytes]  # those of `__main__`, each pickled alone, for peers that join later
    sources: dict[str, list[str]]  # the lines of the files or cells that define its functions
    path: list[str]
    handles: set[str]  # the matrices that are still needed


class _MainGlobals:
    """Is unpickled as the globals of the peer's `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _ProgramPickler(picklers.WorkPickler):
    """Also lists the top-level definitions of `__main__` that it meets, and their source files."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.definitions: dict[str, Any] = {}
        self.files: set[str] = set()
        self.globals_ref[id(_main_globals())] = _MainGlobals()

    def identity_of(self, cls: type, key: str) -> str:
        """A class that a later cell defines again replaces the old one, in stored values too."""
        return cls.__qualname__ if _main_globals().get(cls.__qualname__) is cls else key

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            if _main_globals().get(name := value.__qualname__) is value:
                self.definitions[name] = value
            if isinstance(value, FunctionType):
                self.files.add(value.__code__.co_filename)
        return super().reducer_override(value)


def dump_program(
    main: Callable[..., Any], args: tuple[object, ...], path: list[str], class_names: set[str]
) -> bytes:
    """`class_names` is kept up to date with the classes of `__main__` that any run has used."""
    pickler = _ProgramPickler(file := io.BytesIO())
    try:
        pickler.dump((main, args))
        pickler.dump(dict(pickler.definitions))
    except (TypeError, pickle.PicklingError) as error:
        raise payloads.unsendable("the function or the arguments of the run", error) from error
    class_names.update(name for name, each in pickler.definitions.items() if isinstance(each, type))
    classes = {}
    for name in list(class_names):
        # If this run does not use the class, and it cannot be sent now, peers keep what they have.
        with suppress(TypeError, pickle.PicklingError):
            if isinstance(cls := _main_globals().get(name), type):
                _ProgramPickler(alone := io.BytesIO()).dump(cls)
                classes[name] = alone.getvalue()
    sources = {name: linecache.getlines(name) for name in pickler.files}
    handles = set(_handles.copy())
    return pickle.dumps(ClusterProgram(file.getvalue(), classes, sources, path, handles), 5)


def import_path() -> list[str]:
    """Where this process imports from, for `extend_path` in a peer with another directory."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def extend_path(entries: list[str]) -> None:
    """Let this peer import what the client can."""
    sys.path[:0] = [entry for entry in entries if entry not in sys.path]


def renew_main(classes: Mapping[str, bytes], matrices: Mapping[str, Any]) -> None:
    """Leave only these pickled classes in this peer's `__main__`.

    Stores may hold their instances. No other global of an earlier run remains, since a peer that
    has joined since would lack it.
    """
    sys.modules["__main__"] = _main
    vars(_main).clear()
    vars(_main).update(vars(ModuleType("__main__")))
    with _unpickling(matrices.get):
        vars(_main).update({name: pickle.loads(data) for name, data in classes.items()})


@contextmanager
def _unpickling(find_matrix: Callable[[str], Any]) -> Iterator[None]:
    matrices, classes = _FIND_MATRIX.set(find_matrix), picklers.REUSED_CLASSES.set(_classes)
    try:
        yield
    finally:
        _FIND_MATRIX.reset(matrices)
        picklers.REUSED_CLASSES.reset(classes)
        user_classes.find_builder.cache_clear()


def load_program(program: ClusterProgram, matrices: Mapping[str, Any]) -> Any:
    """Return the program's function and arguments, with `matrices` in place of their handles."""

    def find(key: str) -> Any:
        if key not in matrices:
            raise UsageError(
                "this cluster does not have a matrix that the run uses: it belongs to another "
                "cluster, or was lost with all the peers, or only some peers returned it; make it "
                "again"
            )
        return matrices[key]

    for name, lines in program.sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    with _unpickling(find):
        unpickler = pickle.Unpickler(io.BytesIO(program.data))
        call = unpickler.load()
        vars(_main).update(unpickler.load())
    return call


def dump_result(result: object, matrices: dict[str, Any], run: str) -> payloads.Payload:
    """Pickle what the run named `run` has returned, and add the matrices in it to `matrices`."""
    linalg = sys.modules.get("phoenix.linalg")
    keys = {id(matrix): key for key, matrix in matrices.items()}

    class HandlePickler(picklers.ResultPickler):
        def reducer_override(self, value: Any) -> Any:
            if linalg is None or not isinstance(value, linalg.Matrix | linalg.Factors):
                return super().reducer_override(value)
            tiles = getattr(value, "_matrix", value)._tiles
            key = keys.get(id(value)) or f"{run} {type(value).__name__} {tiles.name}"
            matrices[key] = value
            return handle_for, (key, value.shape, value.dtype, repr(value))

    return payloads.dumps(result, "the result of the run", copy=False, pickler_class=HandlePickler)
