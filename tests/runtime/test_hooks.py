"""The hook around every operation."""

import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import trio

import phoenix
from phoenix import Comm, P_broadcast, P_recv, P_send, VpSet
from phoenix._api.hooks import HOOKS
from phoenix.linalg import Matrix, solve


@pytest.fixture
def seen():
    calls = []

    @phoenix.add_hook
    @contextmanager
    def note(call):
        try:
            yield
        finally:
            calls.append(call)

    yield calls
    for hook in list(HOOKS):
        phoenix.remove_hook(hook)


def test_messages_and_job_wide_calls_with_their_sites_and_sizes(seen):
    async def main():
        line = sys._getframe().f_lineno
        await P_send(1, np.zeros(100))
        await P_recv()
        await P_broadcast(VpSet.all(), b"abc")
        async for _ in phoenix.messages():
            await phoenix.safe_point()
        await phoenix.once(P_send, 1, None)
        await phoenix.gather(lambda vps: 0)
        await phoenix.map(abs, [1])
        await phoenix.P_set_assigned_vps(VpSet.all())
        await P_recv()
        return line

    line = phoenix.run(main)
    assert {call.site[0] for call in seen} == {__file__}
    assert [(call.name, call.site[1] - line, call.bytes) for call in seen] == [
        ("P_send", 1, 800),
        ("P_recv", 2, 800),
        ("P_broadcast", 3, 3),
        ("messages", 4, 3),
        ("safe_point", 5, 0),
        ("messages", 4, 0),
        ("P_send", 6, 0),
        ("once", 6, 0),
        ("gather", 7, 0),
        ("map", 8, 0),
        ("P_set_assigned_vps", 9, 0),
        ("P_recv", 10, 0),
    ]


def test_a_loop_over_messages_can_still_be_left_early(seen):
    async def main():
        await P_send(1, "first")
        await P_send(1, "dropped")
        async for _ in phoenix.messages():
            break
        return await phoenix.once(lambda: "went on")

    assert phoenix.run(main) == "went on"


def test_methods_of_comm_name_the_world_rank_and_requests_their_start(seen):
    async def program(comm):
        half = await comm.split(comm.rank % 2)
        request = half.start(half.allreduce, np.ones(4))
        await half.bcast(b"12345" if half.rank == 0 else None)
        return (await request.wait())[0]

    async def main():
        return await phoenix.run_ranks(program, size=4)

    assert phoenix.testing.run(main) == [2] * 4
    for name, size in (("Comm.split", 0), ("Comm.allreduce", 32), ("Comm.bcast", 5)):
        calls = [call for call in seen if call.name == name]
        assert sorted(call.rank for call in calls) == [0, 1, 2, 3]
        assert {(call.bytes, call.site[0]) for call in calls} == {(size, __file__)}
        assert len({call.site for call in calls}) == 1


def test_a_matrix_call_is_one_operation(seen):
    async def main():
        a = await Matrix.from_numpy(np.eye(8) * 2)
        return await solve(a, np.ones(8))

    assert phoenix.run(main).tolist() == [0.5] * 8
    assert [call.name for call in seen] == ["Matrix.from_numpy", "solve"]


def test_a_hook_changes_arguments_and_results_and_hooks_nest(seen):
    @phoenix.add_hook
    @contextmanager
    def translate(call):
        if call.name == "P_send":
            call.args = call.args[0], call.args[1].upper()
        yield
        if call.name == "P_recv":
            call.result = call.result[0], call.result[1] + "!"

    async def main():
        await P_send(dest=1, msg="hello")
        return await P_recv()

    assert phoenix.run(main) == (1, "HELLO!")
    assert seen[1].result == (1, "HELLO!")


def test_a_hook_sees_errors_and_cancellations_and_cannot_swallow_them(seen):
    raised = []

    @phoenix.add_hook
    @contextmanager
    def swallow(call):
        try:
            yield
        except BaseException as error:
            raised.append(type(error))

    async def main():
        with pytest.raises(phoenix.NotSendableError):
            await P_send(1, threading.Lock())
        with trio.move_on_after(0) as scope:
            await P_recv()
        return scope.cancelled_caught

    assert phoenix.run(main)
    assert raised == [phoenix.NotSendableError, trio.Cancelled]


def test_a_hook_that_is_no_context_manager_is_named():
    @phoenix.add_hook
    def forgetful(operation):
        pass

    async def main():
        with pytest.raises(TypeError, match=r"forgetful returned NoneType.*contextmanager"):
            await P_send(7, b"hello")

    try:
        phoenix.run(main)
    finally:
        phoenix.remove_hook(forgetful)


def test_without_hooks_classes_have_their_own_methods():
    own = Comm.send
    hook = phoenix.add_hook(contextmanager(lambda call: (yield)))
    assert Comm.send is not own
    phoenix.remove_hook(hook)
    assert Comm.send is own
    with pytest.raises(ValueError, match="is not a hook"):
        phoenix.remove_hook(hook)
    with pytest.raises(TypeError, match="contextmanager"):
        phoenix.add_hook(lambda call: (yield))


def test_a_batch_is_one_operation_with_the_size_of_its_values(seen):
    async def main():
        for dtype in (np.float64, np.int64):  # batches of one dtype would be received together
            await phoenix.P_send_many([1, 1, 2], np.zeros(3, dtype), combine="sum")
        await phoenix.P_recv_many()
        async for _ in phoenix.messages(batches=True):
            pass

    phoenix.run(main)
    sent, received = [("P_send_many", 24)] * 2, [("P_recv_many", 16), ("messages", 16)]
    assert [(call.name, call.bytes) for call in seen] == [*sent, *received, ("messages", 0)]
    assert {call.site[0] for call in seen} == {__file__}
