"""Takes a snapshot of the program at the top of a loop, and loads one into a replay."""

import ast
import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import FunctionType
from typing import Any

import numpy as np

from phoenix._codec import array_views, buffer_pool, object_graph, pickling
from phoenix._codec.object_graph import ObjectGraph
from phoenix._codec.user_classes import UnsendableValue
from phoenix._comm.blocking.driver import BlockingDriver
from phoenix._resumable.files.rank_files import RankFiles
from phoenix._resumable.loops import analysis
from phoenix._resumable.loops.marking import END_SITE
from phoenix._resumable.loops.tracker import LoopRun, LoopTracker
from phoenix._resumable.state import mpi_state, refusals
from phoenix._resumable.state.anchors import (
    Anchors,
    OwnCode,
    Reference,
    class_attributes,
    is_allocation,
    release_garbage,
    walk,
)
from phoenix._resumable.state.reducers import Replay, SnapshotReducer, Unsaved, loading_into
from phoenix._resumable.state.refusals import SnapshotRefused
from phoenix._resumable.state.variables import Scope, scopes_of
from phoenix.errors import CheckpointError

# The global generators: the module, and its functions that get and set the state.
_GENERATORS = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
}


@dataclass
class EntryState:
    """What a run of a loop began with, all of which a replay will have made again."""

    anchors: Anchors
    variables: dict[str, set[str]]  # by the label of their scope
    modules: set[str]
    windows: set[int]


class ProgramState:
    """The state of one rank's program. Its methods act on the innermost loop of `tracker`."""

    def __init__(self, tracker: LoopTracker, driver: BlockingDriver, files: RankFiles) -> None:
        self.trees: list[ast.Module] = []  # of the program's own modules
        self.rebuilt_names: set[str] = set()  # from `# phoenix: rebuild`
        self._tracker, self._driver, self._files = tracker, driver, files

    def note_entry(self, *, is_replaying: bool) -> EntryState:
        scopes = self.scopes()
        anchors = Anchors(self._walk(scopes, is_bounded=True), hold=is_replaying)
        windows = mpi_state.windows_of(self._driver)
        for id, window in windows.items():
            if shares := mpi_state.shared_memory_of(window):
                anchors.keep(f"window#{id}:memory", _spanning(shares))
        variables = {scope.label: set(scope.read()) for scope in scopes}
        return EntryState(anchors, variables, self._own_code().names, set(windows))

    def scopes(self) -> list[Scope]:
        return scopes_of(self._tracker.modules, self._tracker.stack[-1].frame)

    # Saving.

    def save(self) -> dict[str, Any]:
        """Return a snapshot, which refers to the live arrays. Raises SnapshotRefused."""
        run, scopes = self._tracker.stack[-1], self.scopes()
        entry: EntryState = run.entry_state
        self.check_threads_and_children()
        if obstacle := mpi_state.window_obstacle(self._driver, entry.windows):
            raise SnapshotRefused(run.site, obstacle)
        release_garbage()
        reducer = self.reducer(run)
        self._check_rebuilt(run, reducer)
        allocations = {
            path: value
            for path, value in reducer.alive.items()
            if is_allocation(value) and id(value) not in reducer.rebuilt
        }
        with self._driver.lock:
            mpi = mpi_state.save(self._driver)
        root = {
            "allocations": list(allocations.values()),  # first, so that they are the first views
            "variables": {scope.label: self.variables_of(scope, entry) for scope in scopes},
            "deleted": {
                scope.label: entry.variables.get(scope.label, set()) - scope.namespace.keys()
                for scope in scopes
                if scope.frame is None
            },
            "definitions": self._definitions(reducer, scopes),
            "cells": [each.cells for each in self._tracker.stack],
            "iterators": [each.iterator and each.iterator.save() for each in self._tracker.stack],
            "generators": {
                name: getattr(sys.modules[name], functions[0])()
                for name, functions in _GENERATORS.items()
                if name in sys.modules
            },
            "mpi": mpi,
        }
        graph = self.graph_of(root, reducer, run, scopes).saved()
        modules = {file: each["__name__"] for file, each in self._tracker.modules.items()}
        return {"graph": graph, "allocations": list(allocations), "modules": modules}

    def check_threads_and_children(self) -> None:
        references = (each for each, _ in self._walk(self.scopes()))
        refusals.check_threads_and_children(self._tracker.stack[-1].site, references)

    def reducer(self, run: LoopRun) -> SnapshotReducer:
        entry: EntryState = run.entry_state
        reducer = SnapshotReducer(entry.anchors, self._own_code(), self._files, entry.modules)
        for path, value in reducer.alive.items():
            if entry.anchors.names.get(path, set()) & self.rebuilt_names:
                reducer.rebuilt[id(value)] = path
        return reducer

    def _check_rebuilt(self, run: LoopRun, reducer: SnapshotReducer) -> None:
        if not reducer.rebuilt or run.site is END_SITE:
            return
        used = self.rebuilt_names & analysis.names_used_by(run.site, self.trees)
        for path in reducer.rebuilt.values():
            for name in run.entry_state.anchors.names[path] & used:
                refusals.check_rebuilt(run.site, name, reducer.alive[path])

    def variables_of(self, scope: Scope, entry: EntryState) -> dict[str, Any]:
        left_out = self.rebuilt_names & entry.variables.get(scope.label, set())
        return {name: value for name, value in scope.read().items() if name not in left_out}

    def graph_of(
        self, root: object, reducer: SnapshotReducer, run: LoopRun, scopes: Sequence[Scope]
    ) -> ObjectGraph:
        """Pickle `root`, or raise SnapshotRefused."""
        try:
            return self._try_graph_of(root, reducer, run, scopes)
        except SnapshotRefused:
            if reducer.uses_own_pickling or not reducer.has_ignored_own_pickling:
                raise
        reducer.uses_own_pickling = True
        return self._try_graph_of(root, reducer, run, scopes)

    def _try_graph_of(
        self, root: object, reducer: SnapshotReducer, run: LoopRun, scopes: Sequence[Scope]
    ) -> ObjectGraph:
        """Pickle `root`. If that fails, find the objects at fault, and try again without them."""

        def save(value: object) -> ObjectGraph:
            with warnings.catch_warnings(action="ignore"):  # pickling `itertools` is deprecated
                return ObjectGraph(value, origin=None, is_state=True, hooks=reducer)

        try:
            return save(root)
        except UnsendableValue:
            pass
        label = scopes[0].label if scopes[0].frame is run.frame else run.site.file

        def is_dead(each: Reference) -> bool:
            return each.scope == label and analysis.is_dead(each.variable, run.site, self.trees)

        leaves = (each for each, is_leaf in self._walk(scopes) if is_leaf and _may_fail(each.value))
        refusals.set_aside_unsaveable(
            run.site,
            leaves,
            reducer,
            run.entry_state.anchors,
            save=save,
            used=set() if run.site is END_SITE else analysis.names_used_by(run.site, self.trees),
            is_dead=is_dead,
        )
        try:
            return save(root)
        except UnsendableValue as failure:
            kind = type(failure.value).__name__
            cause = f"the loop's items or variables hold a {kind}, which cannot be saved"
            cure = "loop over a list or a range" if "pickle" in failure.advice else failure.advice
            raise SnapshotRefused(run.site, f"{cause}; {cure}") from None

    def _definitions(self, reducer: SnapshotReducer, scopes: Sequence[Scope]) -> list[Any]:
        """List what the program's classes and functions hold. They themselves are not pickled."""
        own = self._own_code()
        candidates = [*reducer.alive.values()]
        candidates += (
            value for scope in scopes if not scope.frame for value in scope.read().values()
        )
        entered = self._tracker.stack[-1].entry_state.modules
        held: list[Any] = []
        for each in {id(each): each for each in candidates if own.defines(each)}.values():
            if id(each) not in reducer.paths and each.__module__ in entered:
                continue  # the loop has made it
            if not isinstance(each, FunctionType):
                # A method that has another name than its attribute may have been put there later.
                assigned = {
                    name: method
                    for name, method in vars(each).items()
                    if type(method) is FunctionType and own.defines(method)
                    if method.__name__ != name and not name.startswith("__")
                }
                held.append((each, class_attributes(each) | assigned, ()))
            elif each.__defaults__ or each.__kwdefaults__ or each.__closure__ or vars(each):
                defaults = {
                    "__defaults__": each.__defaults__,
                    "__kwdefaults__": each.__kwdefaults__,
                }
                held.append((each, defaults | vars(each), each.__closure__))
        return held

    def _own_code(self) -> OwnCode:
        return OwnCode(self._tracker.modules.values())

    def _walk(
        self, scopes: Sequence[Scope], is_bounded: bool = False
    ) -> Iterator[tuple[Reference, bool]]:
        stack, own = self._tracker.stack, self._own_code()
        return walk(scopes, stack, own, skipped=self.rebuilt_names, is_bounded=is_bounded)

    # Restoring.

    def restore(self, saved: dict[str, Any], fetch: Callable[[list[memoryview]], None]) -> None:
        """Make the replay's state that of a snapshot. Raises CheckpointError if it does not fit.

        `saved` is the snapshot's outline. `fetch` gets a buffer for each region, and fills them.
        """
        stack = self._tracker.stack
        anchors: Anchors = stack[-1].entry_state.anchors
        for file, name in saved["modules"].items():
            if file not in self._tracker.modules:
                import_module(name)  # the loop had imported it
        body, _, views, for_torch, buffers = saved["graph"]
        regions, memory = _place_regions(saved["graph"], saved["allocations"], anchors)
        fetch([region.data.data for region in regions])
        graph = body, regions, views, for_torch, buffers
        token = loading_into.set(Replay(anchors, self._files))
        try:
            with warnings.catch_warnings(action="ignore"):
                root = object_graph.load(graph, loads=_loads, memory=memory)
        finally:
            loading_into.reset(token)
        scopes = {scope.label: scope for scope in self.scopes()}
        if missing := root["variables"].keys() - scopes.keys():
            raise CheckpointError(
                f"it reached the loop, but not from {min(missing).partition('#')[0]}"
            )
        for label, variables in root["variables"].items():
            scopes[label].write(variables)
            for name in root["deleted"].get(label, ()):
                scopes[label].namespace.pop(name, None)
        for definition, attributes, _ in root["definitions"]:
            for name, value in attributes.items():
                if (
                    not isinstance(definition, Unsaved)
                    and getattr(definition, name, root) is not value
                ):
                    setattr(definition, name, value)
        for run, position in zip(stack, root["iterators"], strict=True):
            if run.iterator is not None:
                run.iterator.restore(position, run.site)
        for name, state in root["generators"].items():
            getattr(import_module(name), _GENERATORS[name][1])(state)
        mpi_state.restore(self._driver, root["mpi"])


def _may_fail(value: object) -> bool:
    return type(value) is not np.ndarray or value.dtype.hasobject


def _spanning(shares: list[Any]) -> Any:
    """Return one array over the shares of a window, which lie one after another."""
    return np.lib.stride_tricks.as_strided(shares[0], (sum(map(len, shares)),), (1,))


def _place_regions(
    graph: Any, paths: list[str], anchors: Anchors
) -> tuple[list[array_views.Region], dict[int, Any]]:
    """Choose the memory for each region of an outline: the replay's array for it, or else its own.

    Also returns, by index, the regions that may stay there. Loading moves the rest into PyTorch.
    """
    _, sizes, views, for_torch, _ = graph
    memory = {}
    for path, (index, offset, *_) in zip(paths, views, strict=False):
        live, size = anchors.get(path), sizes[index][0]
        if index not in memory and is_allocation(live) and (offset, live.nbytes) == (0, size):
            memory[index] = array_views.bytes_of(live)
    regions = []
    for index, (size, misalignment) in enumerate(sizes):
        data = memory[index] if index in memory else _new_memory(size, misalignment)
        regions.append(array_views.Region(data, misalignment))
        if index not in for_torch:
            memory[index] = data
    return regions, memory


def _new_memory(size_bytes: int, misalignment: int) -> Any:
    """Return an uninitialised array of bytes, aligned as a region was where it was saved."""
    room = np.frombuffer(buffer_pool.allocate(size_bytes + array_views.ALIGNMENT), np.uint8)
    start = (misalignment - array_views.address_of(room)) % array_views.ALIGNMENT
    return room[start : start + size_bytes]


class _SnapshotUnpickler(pickling.TagUnpickler):
    def persistent_load(self, loaded: Any) -> Any:
        return loaded  # the stand-in for a container loads as that container


def _loads(data: bytes, buffers: Any) -> Any:
    return _SnapshotUnpickler(io.BytesIO(data), buffers=buffers).load()
