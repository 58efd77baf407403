"""Phoenix's `mpi4py.util.pool`: the interface of `multiprocessing.Pool`, on `mpi4py.futures`."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from types import MappingProxyType
from typing import Any, Self, TypeAlias

from phoenix.mpi import futures
from phoenix.mpi.futures._executors import call_each

__all__ = ["ApplyResult", "AsyncResult", "MapResult", "Pool", "ThreadPool"]

Function: TypeAlias = Callable[..., Any]
Callback: TypeAlias = Callable[[Any], object] | None

_NO_KEYWORDS: Mapping[str, Any] = MappingProxyType({})
_CHUNKS_PER_WORKER = 4


class AsyncResult:
    """A result that is on its way. It is ready once its callback has run."""

    def __init__(
        self, future: Future[Any], callback: Callback = None, error_callback: Callback = None
    ) -> None:
        self.future, self._ready = future, threading.Event()

        def on_done(_: Future[Any]) -> None:
            try:
                error = futures.CancelledError() if future.cancelled() else future.exception()
                if error is None and callback is not None:
                    callback(future.result())
                elif error is not None and error_callback is not None:
                    error_callback(error)
            finally:
                self._ready.set()

        future.add_done_callback(on_done)

    def get(self, timeout: float | None = None) -> Any:
        if not self._ready.wait(timeout):
            raise futures.TimeoutError
        return self.future.result()

    def wait(self, timeout: float | None = None) -> None:
        self._ready.wait(timeout)

    def ready(self) -> bool:
        return self._ready.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError("the result is not ready")
        return not self.future.cancelled() and self.future.exception() is None


class ApplyResult(AsyncResult):
    """What `Pool.apply_async` returns."""


class MapResult(AsyncResult):
    """What `Pool.map_async` and `Pool.starmap_async` return."""


class Pool:
    """A pool of worker processes. Other keywords go to `MPIPoolExecutor`."""

    Executor = futures.MPIPoolExecutor

    def __init__(
        self,
        processes: Any = None,
        initializer: Function | None = None,
        initargs: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        for name in ("maxtasksperchild", "context"):
            if kwargs.pop(name, None) is not None:
                warnings.warn(f"{name} is not supported, and is ignored", stacklevel=2)
        if isinstance(processes, futures.MPIPoolExecutor):
            self.executor = processes
        else:
            self.executor = self.Executor(processes, initializer, initargs, **kwargs)

    def apply(
        self, func: Function, args: Iterable[Any] = (), kwds: Mapping[str, Any] = _NO_KEYWORDS
    ) -> Any:
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Function,
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = _NO_KEYWORDS,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> ApplyResult:
        return ApplyResult(self.executor.submit(func, *args, **kwds), callback, error_callback)

    def map(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult:
        return self.starmap_async(func, zip(iterable), chunksize, callback, error_callback)

    def imap(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> Iterator[Any]:
        return self.istarmap(func, zip(iterable), chunksize)

    def imap_unordered(
        self, func: Function, iterable: Iterable[Any], chunksize: int = 1
    ) -> Iterator[Any]:
        return self.istarmap_unordered(func, zip(iterable), chunksize)

    def starmap(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult:
        calls = list(iterable)
        if chunksize is None:
            chunksize = (
                -(-len(calls) // (_CHUNKS_PER_WORKER * max(self.executor.num_workers, 1))) or 1
            )
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        chunks = futures.collect(
            self.executor.submit(partial(call_each, func), calls[start : start + chunksize])
            for start in range(0, len(calls), chunksize)
        )
        joined = futures.compose(chunks, lambda parts: [each for part in parts for each in part])
        return MapResult(joined, callback, error_callback)

    def istarmap(
        self, func: Function, iterable: Iterable[Any], chunksize: int = 1
    ) -> Iterator[Any]:
        return self.executor.starmap(func, iterable, chunksize=chunksize)

    def istarmap_unordered(
        self, func: Function, iterable: Iterable[Any], chunksize: int = 1
    ) -> Iterator[Any]:
        return self.executor.starmap(func, iterable, chunksize=chunksize, unordered=True)

    def close(self) -> None:
        """Take no more tasks."""
        self.executor.shutdown(wait=False)

    def terminate(self) -> None:
        """Take no more tasks, and cancel those that have not begun."""
        self.executor.shutdown(wait=False, cancel_futures=True)

    def join(self) -> None:
        """Wait for the tasks that remain."""
        self.executor.shutdown(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()


class ThreadPool(Pool):
    """A `Pool` whose workers are threads of this process."""

    Executor = futures.ThreadPoolExecutor
