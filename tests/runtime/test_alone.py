"""`python prog.py` is a job of one peer."""

import fractions
import subprocess
import sys
import threading

import numpy as np
import pytest
import trio

import phoenix
from phoenix import P_recv, P_send
from phoenix._codec.packed_value import pack, unpack
from phoenix._protocol.messages import Outcome, Signature
from phoenix._storage.result_log import ResultLog


def test_a_message_to_oneself_is_a_copy():
    async def main(size):
        array = np.zeros(size)
        await P_send(np.uint64(7), array)
        array[:] = 1
        dest, received = await P_recv()
        received += 2
        return dest, received.sum(), array.sum()

    assert phoenix.run(main, 5000) == (7, 10_000, 5000)


def test_a_cancelled_receive_takes_nothing():
    async def main():
        await P_send(0, "kept")
        with trio.CancelScope() as scope:
            scope.cancel()
            await P_recv()
        return scope.cancelled_caught, await P_recv()

    assert phoenix.run(main) == (True, (0, "kept"))


def test_a_loop_that_never_blocks_still_times_out():
    async def main():
        with trio.move_on_after(0.01) as scope:
            while True:
                await P_send(0, None)
                await P_recv()
        return scope.cancelled_caught

    assert phoenix.run(main)


def test_mains_own_exception_comes_out_bare():
    async def main():
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        phoenix.run(main)


def test_a_lone_deadlock_is_reported():
    with pytest.raises(phoenix.DeadlockError, match="P_recv"):
        phoenix.run(P_recv)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: P_send(2**64, None), ValueError, "outside the space"),
        (lambda: P_send("word", None), TypeError, "must be an integer.*vp_of"),
        (lambda: P_send(0, [{1: threading.Lock()}]), phoenix.NotSendableError, r"\[0\]\[1\]"),
        (lambda: phoenix.P_broadcast([1], None), TypeError, "takes a VpSet"),
        (lambda: phoenix.P_set_assigned_vps(range(3)), TypeError, "takes a VpSet"),
        (lambda: list(phoenix.messages()), TypeError, "async for"),
        (lambda: phoenix.progress("a", 1), TypeError, "two numbers"),
        (lambda: phoenix.VpSet([1, 2]), TypeError, r"VpSet\.of"),
        (lambda: phoenix.once(3), TypeError, "takes a function"),
        (lambda: phoenix.run(P_recv), phoenix.UsageError, "inside a running job"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        phoenix.run(lambda: call())


def test_calls_outside_a_job_say_so():
    calls = [phoenix.P_get_assigned_vps, phoenix.messages, lambda: len(phoenix.Store("s"))]
    calls += [lambda: trio.run(P_recv), lambda: trio.run(phoenix.once, int)]
    for call in calls:
        with pytest.raises(phoenix.UsageError, match=r"outside phoenix\.run"):
            call()


def test_main_must_be_an_async_function():
    def plain():
        pass

    for main in (plain, P_recv(), 3):
        with pytest.raises(TypeError, match=r"async function|not run\(main\(1\)\)"):
            phoenix.run(main)


def test_a_record_past_its_limit_reads_back_from_disk():
    result_log = ResultLog(memory_bytes=20_000)
    for call in range(10):
        result_log.append(Outcome(Signature("once", b"", ""), [pack(np.full(2000, call))]))
    assert [unpack(result_log[call].values[0])[-1] for call in range(10)] == list(range(10))
    assert 9 * 16_000 < result_log.disk_bytes < 10 * 16_000
    result_log.close()


def test_importing_phoenix_loads_nothing_heavy_and_every_public_name_exists():
    code = "import sys, phoenix; print({'numpy', 'trio', 'scipy', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert all(getattr(phoenix, name) is not phoenix for name in phoenix.__all__)


def test_a_log_line_cannot_drive_the_terminal(capsys):
    async def main():
        phoenix.log("one\x1b[2J\ntwo")

    phoenix.run(main)
    assert capsys.readouterr().err == "one\\x1b[2J\ntwo\n"


@pytest.mark.parametrize("run", [phoenix.run, phoenix.testing.run])
def test_pickle_is_on_without_a_launcher_unless_it_is_turned_off(run):
    async def main():
        return await phoenix.once(fractions.Fraction, 1, 3)

    with pytest.raises(phoenix.NotSendableError, match="Fraction"):
        run(main, allow_pickle=False)
    assert run(main) == fractions.Fraction(1, 3)
