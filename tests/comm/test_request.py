import pytest

from phoenix._comm.request import CoroutineRequest, RunQueue


class Waiter(CoroutineRequest):
    """Waits once, and then calls `then` for its result."""

    def __init__(self, run_queue, then):
        super().__init__(run_queue)

        async def body():
            await self.wait(self, lambda: "for a test")
            return then()

        self._coroutine = body()
        self.step()


def test_a_request_that_wakes_another_ends_before_the_other_runs():
    queue, order = RunQueue(), []
    second = Waiter(queue, lambda: order.append("second"))

    def wake_the_second():
        second.set()
        queue.run()
        order.append("first")
        return 7

    first = Waiter(queue, wake_the_second)
    assert (first.done, first.why()) == (False, "for a test")
    first.set()
    first.set()
    assert len(queue.ready) == 1
    queue.run()
    assert (order, first.result(), second.done) == (["first", "second"], 7, True)


def test_the_first_interruption_is_raised_at_the_wait_and_becomes_the_error():
    queue = RunQueue()
    request = Waiter(queue, pytest.fail)
    request.interrupt(KeyError("first"))
    request.interrupt(ValueError("second"))
    queue.run()
    with pytest.raises(KeyError, match="first"):
        request.result()
