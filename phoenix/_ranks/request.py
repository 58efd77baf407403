"""`Request`: a rank's handle on an operation that goes on while the rank does something else."""

from __future__ import annotations

from typing import Generic, TypeVar

from phoenix._comm.async_driver import AsyncDriver
from phoenix._comm.request import BaseRequest
from phoenix._tags import stored_as

T = TypeVar("T")


@stored_as("phoenix.ranks.request:Request")
class Request(Generic[T]):
    """An operation begun by `Comm.start`.

    The request is open until `wait` has returned or `done` has been True. A rank cannot move while
    it has an open request.
    """

    def __init__(self, operation: BaseRequest, driver: AsyncDriver) -> None:
        self._operation = operation
        self._driver = driver

    @property
    def done(self) -> bool:
        """Whether `wait` would return at once. Asking takes in the messages that have come."""
        if not self._operation.done:
            self._driver.call.poll()
        if not self._operation.done:
            self._driver.missed()
            return False
        self._driver.uncollected.discard(self)
        return True

    async def wait(self) -> T:
        """Return the operation's result, or raise its error. If cancelled, it stays open."""
        await self._driver.wait_for(self._operation)
        self._driver.uncollected.discard(self)
        result: T = self._driver.collect(self._operation)
        return result
