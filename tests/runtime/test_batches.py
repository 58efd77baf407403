"""`P_send_many`, `P_recv_many` and `messages(batches=True)`, on the simulated network."""

import numpy as np
import pytest
import trio

import phoenix
import phoenix.testing
from phoenix import P_recv, P_recv_many, P_send, P_send_many, VpSet, _limits, vp_of
from phoenix._storage import checkpoint_io, state_blocks
from phoenix._transport import batch_frame
from phoenix._transport.frame import USER, Frame
from phoenix._transport.frame_queue import FrameQueue
from phoenix.errors import DeadlockError, JobError, NotSendableError
from phoenix.testing._simulation import Simulation
from tests.support.simulated import LAST_VP, eventually, me, results, simulate, with_faults

VPS = vp_of(np.arange(40))
PAIR = np.array([0, LAST_VP], np.uint64)


def alone(main):
    return phoenix.testing.run(main, peers=1)


async def send_numbered():
    """Send each vp the numbers 0 to 11, by batches and single messages in turn."""
    for number in range(0, 12, 3):
        await P_send_many(np.tile(VPS, 2), np.repeat([number, number + 1], len(VPS)))
        await trio.sleep(2e-4)
        for vp in VPS[:5]:
            await P_send(vp, number + 2)
        await P_send_many(VPS[5:], np.full(len(VPS) - 5, number + 2), "max")


async def numbered(batches, turns=None):
    seen = phoenix.Store("seen")
    await phoenix.once(send_numbered)
    async for dest, message in phoenix.messages(batches=batches):
        for vp, number in zip(np.atleast_1d(dest), np.atleast_1d(message), strict=True):
            seen.setdefault(vp, []).append(int(number))
        if turns is not None:
            turns.append(dest)
        await trio.sleep(5e-4 if batches else 1e-4)
    return dict(pair for part in await phoenix.gather(seen.items) for pair in part)


IN_ORDER = {vp: list(range(12)) for vp in VPS.tolist()}


@pytest.mark.parametrize("batches", [False, True])
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.slow)])
def test_messages_arrive_once_and_in_order_through_moves_and_crashes(monkeypatch, batches, seeds):
    monkeypatch.setattr(_limits, "PIECE_BYTES", 500)
    jobs = [Simulation(3, True, seed, crashes=True, limit_s=60) for seed in seeds]
    for job in jobs:
        assert job.run(numbered, batches) == IN_ORDER
    assert sum(job.moves for job in jobs) and sum(job.recoveries for job in jobs)


def test_batches_that_spill_to_disk_move_and_keep_their_order(monkeypatch):
    monkeypatch.setattr(FrameQueue.__init__, "__defaults__", (0,))
    job = Simulation(3, churn=True, limit_s=60)
    assert job.run(numbered, False) == IN_ORDER
    assert job.moves


def test_a_checkpoint_in_the_middle_of_a_batch_resumes_on_other_peers(tmp_path):
    async def script(job):
        await eventually(lambda: len(turns) > 20)
        for peer in job.everyone:
            job.leave(peer)

    turns = []
    job = with_faults(script, recover=False, checkpoint_every_s=30, checkpoint_dir=tmp_path)
    with pytest.raises(JobError, match="a checkpoint was written"):
        job.run(numbered, False, turns)
    assert len(turns) < 12 * len(VPS)
    job = Simulation(2, checkpoint_dir=tmp_path, resume=True, limit_s=60)
    assert job.run(numbered, False, turns) == IN_ORDER
    assert len(turns) == 12 * len(VPS)


def test_only_a_checkpoint_with_a_batch_has_the_new_kind_of_block():
    queue = FrameQueue()
    queue.append(Frame(USER, 0, 7, b"\x01"))
    queue.append(*batch_frame.frames_of(0, PAIR, np.ones(2)))
    kinds = map(checkpoint_io.kind_of, state_blocks.save_messages(queue))
    assert list(kinds) == ["messages", "messages and batches"]


@pytest.mark.parametrize(
    "values",
    [
        np.array([2**64 - 1, 2**53 + 1], np.uint64),
        np.arange(24.0).reshape(2, 3, 4).transpose(0, 2, 1),
        np.asfortranarray(np.arange(4000, dtype=">i2").reshape(2, 2000)),
        np.broadcast_to(np.float32(3), 2),
        np.array([(1, 2.5), (3, 4.5)], [("a", "u1"), ("b", "f8")]),
        np.array(["one", "three"]),
        np.array(["2001-02-03", "NaT"], "M8[D]"),
        np.empty((2, 0)),
    ],
    ids=lambda values: f"{values.dtype} {values.shape}",
)
@pytest.mark.parametrize("count", [1, 2])  # of the batches that are received as one
def test_rows_arrive_with_their_dtype_and_shape_and_may_be_changed(values, count):
    async def main():
        for _ in range(1 + count):
            await phoenix.once(P_send_many, PAIR, values)
        await trio.sleep(1)  # of simulated time, in which all have arrived
        return await P_recv(), await P_recv_many()

    for peer, ((vp, row), (vps, rows)) in results(main).items():
        assert (vps.dtype, vps.tolist()) == (np.uint64, [vp] * count)
        assert (vp, type(vp)) == (int(PAIR[peer]), int)
        assert rows.dtype == values.dtype and rows.flags.writeable and vps.flags.writeable
        assert type(row) is type(values[peer])
        np.testing.assert_array_equal(rows, values[[peer] * count], strict=True)
        np.testing.assert_array_equal(row, values[peer])


@pytest.mark.parametrize("combine", [None, "sum"])
@pytest.mark.parametrize("dests", [[0, 1], [LAST_VP - 1, LAST_VP], [0, LAST_VP]])
def test_the_sender_may_change_both_arrays_at_once(dests, combine):
    async def send():
        vps, values = np.array(dests, np.uint64), np.array([1, 2])
        await P_send_many(vps, values, combine)
        vps[:], values[:] = 5, 0

    async def main():
        await phoenix.once(send)
        return [pair async for pair in phoenix.messages()]

    received = sorted(pair for part in results(main).values() for pair in part)
    assert received == [(dests[0], 1), (dests[1], 2)]


def test_lists_are_converted_exactly_and_an_empty_batch_sends_nothing():
    async def main():
        await P_send_many([], [], "sum")
        await P_send_many(np.array([]), np.array([]))
        await P_send_many([1, LAST_VP, np.int8(1)], [2, 0.5, 3], "sum")
        return [pair async for pair in phoenix.messages()]

    assert alone(main) == [(1, 5.0), (LAST_VP, 0.5)]


@pytest.mark.parametrize(
    ("message", "dtype", "shape"),
    [
        *[(3, np.int64, (1,)), (2.5, float, (1,)), (True, bool, (1,)), (np.int8(3), np.int8, (1,))],
        (np.ones((2, 3), np.float32), np.float32, (1, 2, 3)),
        *[(each, object, (1,)) for each in (2**63, "a\0", (1, 2.5), [1, 2], None)],
    ],
    ids=repr,
)
def test_a_single_message_is_a_batch_of_one(message, dtype, shape):
    async def main():
        await P_send(LAST_VP, message)
        return await P_recv_many()

    vps, values = alone(main)
    assert (vps.dtype, vps.tolist()) == (np.uint64, [LAST_VP])
    assert (values.dtype, values.shape) == (dtype, shape)
    assert np.all(values[0] == message)


def test_a_broadcast_comes_as_it_does_from_p_recv():
    async def main():
        await phoenix.P_broadcast(VpSet.range(3, 9), "all")
        return [pair async for pair in phoenix.messages(batches=True)]

    assert alone(main) == [(VpSet.range(3, 9), "all")]


def test_the_rest_of_a_batch_waits_for_whoever_owns_its_vps():
    async def main():
        await P_send_many([1, 2, 3, 2], [10, 20, 30, 40])
        received = [await P_recv()]
        for vp in 2, 3:
            await phoenix.P_set_assigned_vps(VpSet.of([vp]))
            received.append([array.tolist() for array in await P_recv_many()])
        return received

    assert alone(main) == [(1, 10), [[2, 2], [20, 40]], [[3], [30]]]


def test_a_cancelled_send_sends_nothing_and_a_cancelled_receive_takes_nothing():
    async def main():
        await P_send_many([1], [1])
        for call in lambda: P_send_many([2], [2]), P_recv_many:
            with trio.CancelScope() as scope:
                scope.cancel()
                await call()
            assert scope.cancelled_caught
        return [pair async for pair in phoenix.messages()]

    assert alone(main) == [(1, 1)]


def test_the_warning_counts_each_message_that_was_never_received():
    async def main():
        await phoenix.once(P_send_many, np.repeat(PAIR, 5), np.arange(10))
        if me() == 0:
            await P_recv()

    job, _ = simulate(main)
    assert any("9 messages were never received" in line for line in job.logs), job.logs


def test_a_deadlock_names_the_call():
    with pytest.raises(DeadlockError, match=r"waits in P_recv_many, owning .*test_batches\.py"):
        simulate(wait_for_a_batch)


async def wait_for_a_batch():
    await P_recv_many()


@pytest.mark.parametrize(
    ("vps", "values", "combine", "error", "words"),
    [
        (np.array([1, 2]), [1, 2], None, TypeError, r"not int64; use vp_of\(keys\)"),
        (np.array([1, 2], np.uint32), [1, 2], None, TypeError, "not uint32"),
        (np.array([1, -2]), [1, 2], None, ValueError, "-2 is outside the space"),
        (PAIR + np.array([0, 0]), [1, 2], None, TypeError, "mixes uint64 with signed"),
        (np.array(["a", "b"]), [1, 2], None, TypeError, "vp_of"),
        ([1, -2], [1, 2], None, ValueError, "-2 is outside the space"),
        ([1, 2.0], [1, 2], None, TypeError, "not float"),
        (7, [1], None, TypeError, "P_send takes one vp"),
        (VpSet.of([1]), [1], None, TypeError, "P_broadcast"),
        (PAIR.reshape(1, 2), [1], None, ValueError, r"shape \(1, 2\)"),
        (np.ma.array(PAIR, mask=[0, 1]), [1, 2], None, ValueError, "masked vps"),
        (PAIR, np.ma.array([1, 2], mask=[0, 1]), None, ValueError, "masked values"),
        (PAIR, [1, 2, 3], None, ValueError, "2 vps and 3 rows"),
        (PAIR, 1, None, TypeError, "not a single int"),
        (PAIR, "ab", None, TypeError, "not a single str"),
        (PAIR, [None, 1], None, NotSendableError, "dtype object"),
        (PAIR, [[1], [1, 2]], None, ValueError, "same shape"),
        (PAIR, [1, "a"], None, ValueError, "change the value 1 to '1'"),
        (PAIR, [np.nan, "a"], None, ValueError, "change the value nan to 'nan'"),
        (PAIR, [-1, 2**63 + 1], None, ValueError, "change the value 9223372036854775809"),
        (PAIR, [1, 2], "mean", ValueError, "not 'mean'"),
        (PAIR, [1, 2], np.add, ValueError, "combine must be"),
        (PAIR, ["a", "b"], "sum", TypeError, "dtype <U1"),
        (PAIR, [1j, 2j], "min", TypeError, "dtype complex128"),
        ([0, 5, 5], np.array([1, 200, 56], np.uint8), "sum", OverflowError, "vp 5"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_sent(vps, values, combine, error, words):
    async def main():
        with pytest.raises(error, match=words):
            await P_send_many(vps, values, combine)
        return [pair async for pair in phoenix.messages()]

    assert alone(main) == []


def test_small_batches_that_wait_together_are_received_together(monkeypatch):
    async def main():
        for number in range(100):
            await P_send_many(PAIR, np.full(2, number))
        await P_send_many(PAIR, np.zeros(2))
        await P_send(0, 7)
        first = await P_recv_many()
        return [first, *[batch async for batch in phoenix.messages(batches=True)]]

    monkeypatch.setattr(_limits, "PIECE_BYTES", 4000)
    *numbers, (_, floats), (_, single) = alone(main)
    assert len(numbers) == 2 and (floats.tolist(), single.tolist()) == ([0.0, 0.0], [7])
    vps, values = map(np.concatenate, zip(*numbers, strict=True))
    assert (vps.tolist(), values.tolist()) == (PAIR.tolist() * 100, sorted([*range(100)] * 2))
