"""`collect` and `compose`, which make futures from other futures."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any


def _cancel(future: Future[Any]) -> None:
    """Cancel a future that no executor has, and wake those who wait for it."""
    if future.cancel():
        with suppress(RuntimeError):  # they have been woken already
            future.set_running_or_notify_cancel()


def collect(fs: Iterable[Future[Any]]) -> Future[list[Any]]:
    """Return a future of the list of results. It fails or is cancelled if any of `fs` does."""
    inputs, output, lock = list(fs), Future[list[Any]](), threading.Lock()
    remaining = len(inputs)

    def on_input(future: Future[Any]) -> None:
        nonlocal remaining
        with lock:
            remaining -= 1
            is_last = not remaining
        with suppress(InvalidStateError):  # another input has failed first
            if future.cancelled():
                output.cancel()
            elif (error := future.exception()) is not None:
                output.set_exception(error)
            elif is_last and not any(each.cancelled() or each.exception() for each in inputs):
                output.set_result([each.result() for each in inputs])

    def on_output(_: Future[Any]) -> None:
        _cancel(output)
        for future in inputs:
            future.cancel()

    output.add_done_callback(on_output)
    if not inputs:
        output.set_result([])
    for future in inputs:
        future.add_done_callback(on_input)
    return output


def compose(
    future: Future[Any],
    resulthook: Callable[[Any], Any] | None = None,
    excepthook: Callable[[BaseException], Any] | None = None,
) -> Future[Any]:
    """Return a future of what a hook makes of the outcome of `future`.

    If `excepthook` returns an exception, the new future fails with it.
    """
    output = Future[Any]()

    def outcome() -> Any:
        if (error := future.exception()) is None:
            return resulthook(future.result()) if resulthook else future.result()
        if isinstance(value := excepthook(error) if excepthook else error, BaseException):
            raise value
        return value

    def on_input(_: Future[Any]) -> None:
        if future.cancelled():
            output.cancel()
        elif not output.cancelled():
            with suppress(InvalidStateError):
                try:
                    value = outcome()
                except BaseException as error:
                    output.set_exception(error)
                else:
                    output.set_result(value)

    def on_output(_: Future[Any]) -> None:
        _cancel(output)
        future.cancel()

    output.add_done_callback(on_output)
    future.add_done_callback(on_input)
    return output
