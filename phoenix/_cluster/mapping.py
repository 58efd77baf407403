"""The `map` of an executor: submits a task for each item, and yields the results as they end."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any


def map_tasks(
    submit: Callable[[Any], Future[Any]],
    interrupt: Callable[[Iterable[Future[Any]]], None],
    items: Iterator[Any],
    timeout_s: float | None,
    buffersize: int | None,
    *,
    unordered: bool = False,
) -> Iterator[Any]:
    """Submit the first `buffersize` items, or all of them, and return an iterator of the results.

    A result is forgotten as soon as it is yielded. If the caller stops early, the tasks that have
    not begun are cancelled. After a KeyboardInterrupt, the rest are given to `interrupt`.
    """
    if buffersize is not None and buffersize < 1:
        raise ValueError("buffersize must be None, or at least 1")
    deadline = None if timeout_s is None else monotonic() + timeout_s
    pending: set[Future[Any]] = set()
    in_order: deque[Future[Any]] = deque()
    ended: SimpleQueue[Future[Any]] = SimpleQueue()

    def submit_more(most: int | None) -> None:
        for item in islice(items, most):
            pending.add(future := submit(item))
            future.add_done_callback(ended.put) if unordered else in_order.append(future)

    def next_result() -> Any:
        wait_s = None if deadline is None else max(deadline - monotonic(), 0)
        try:
            future = ended.get(timeout=wait_s) if unordered else in_order.popleft()
        except Empty:
            raise TimeoutError from None
        result = future.result(wait_s)
        pending.remove(future)
        if buffersize is not None:
            submit_more(1)
        return result

    def give_up(error: BaseException) -> None:
        for future in pending:
            future.cancel()
        if isinstance(error, KeyboardInterrupt):
            interrupt(pending)

    def results() -> Iterator[Any]:
        try:
            while pending:
                yield next_result()
        except BaseException as error:
            give_up(error)
            raise

    try:
        submit_more(buffersize)
    except BaseException as error:
        give_up(error)
        raise
    return results()
