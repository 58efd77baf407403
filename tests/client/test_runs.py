"""Whole programs on a cluster, and `phoenix.run` with peers of its own."""

import contextlib
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import phoenix
from phoenix import linalg
from tests.support.jobs import PATIENCE_S, wait_until

pytestmark = pytest.mark.slow

VPS = [1, 2**62, 2**63, 2**64 - 1]


def counters(name):
    """Programs that add 1 to some entries of a store, and that read them."""
    store = phoenix.Store(name)

    def add_to(vps):
        store.update({vp: store.get(vp, 0) + 1 for vp in VPS if vp in vps})

    async def add():
        await phoenix.gather(add_to)

    async def read():
        return [count for part in await phoenix.gather(store.items) for _, count in part]

    return add, read


def test_stores_and_matrices_last_while_every_peer_is_replaced(cluster, capsys):
    async def factor(values):
        await phoenix.once(print, "factoring")
        return {"factors": await linalg.lu_factor(await linalg.Matrix.from_numpy(values))}

    add, read = counters("kept")
    values = np.random.default_rng(0).random((200, 200))
    factors, first = cluster.run(factor, values)["factors"], cluster.peers
    cluster.run(add)
    os.kill(first[0].pid, signal.SIGKILL)
    cluster.scale(3)
    cluster.run(add)
    os.kill(first[1].pid, signal.SIGTERM)
    assert cluster.run(read) == [2] * 4
    assert np.allclose(values @ cluster.run(linalg.lu_solve, factors, np.ones(200)), 1)
    assert capsys.readouterr().out == "factoring\n"


def test_a_handle_keeps_its_matrix_and_follows_its_fate(shared):
    async def count_matrices():
        from phoenix._api.store import store_names

        await linalg.Matrix.random((1, 1))  # which frees those that nothing refers to
        return sum("matrix" in name for name in store_names()) - 1

    a = shared.run(linalg.Matrix.from_numpy, np.eye(3))
    assert (a.shape, shared.run(count_matrices)) == ((3, 3), 1)
    assert (shared.run(linalg.Matrix.to_numpy, a) == np.eye(3)).all()
    with pytest.raises(phoenix.UsageError, match=r"only by cluster\.run"):
        shared.submit(repr, a).result()
    factors = shared.run(linalg.lu_factor, a, True)
    with pytest.raises(phoenix.UsageError, match="overwritten by its LU factors"):
        shared.run(linalg.Matrix.to_numpy, a)
    shared.run(count_matrices)  # the failed run is over by now, and no longer refers to `a`
    del a, factors
    gc.collect()  # the errors' tracebacks refer to `a`
    assert shared.run(count_matrices) == 0


@pytest.mark.parametrize("peers", [1, 2])
def test_a_run_that_fails_in_any_way_is_undone(peers):
    add, read = counters("undone")

    async def fail(how):
        await add()
        is_first = 0 in phoenix.P_get_assigned_vps()
        if how == "raise" and is_first:
            raise KeyError("only here")
        if how == "call":
            await phoenix.map(lambda n: 1 / n, [1, 0])
        if how == "mismatch":
            await phoenix.once(abs, is_first)
        if how == "unsendable" and is_first:
            phoenix.Store("other")[0] = threading.Lock()
        await (phoenix.P_recv() if how == "deadlock" else add())

    errors = {"raise": KeyError, "call": ZeroDivisionError, "deadlock": phoenix.DeadlockError}
    errors |= {"unsendable": phoenix.CheckpointError}
    errors |= {"mismatch": phoenix.MismatchError} if peers > 1 else {}
    with phoenix.Cluster(peers) as cluster:
        before = cluster.peers
        for count, (how, error) in enumerate(errors.items()):
            with pytest.raises(error):
                cluster.run(fail, how)
            cluster.run(add)
            assert cluster.run(read) == [count + 1] * 4
        assert cluster.peers == before


def test_a_failed_runs_file_is_undone_before_the_error_is_raised(shared, tmp_path):
    def write(path):
        with phoenix.open(path, "a") as file:
            file.write("line\n")

    async def main(*, fails):
        await phoenix.once(write, str(tmp_path / "log"))
        if fails:
            raise KeyError

    shared.run(main, fails=False)
    with pytest.raises(KeyError):
        shared.run(main, fails=True)
    assert (tmp_path / "log").read_text() == "line\n"


def test_messages_that_a_run_leaves_do_not_reach_the_next(shared):
    async def send():
        await phoenix.P_send(5, "stale")

    async def receive():
        got = [message async for _, message in phoenix.messages()]
        return sum(await phoenix.gather(lambda vps: len(got)))

    shared.run(send)
    assert shared.run(receive) == 0


def test_a_run_starts_again_after_a_crash_and_takes_in_a_joiner(cluster, gate, await_arrival):
    add, read = counters("crash")

    async def main():
        await add()
        await phoenix.once(gate.wait, "run")
        await add()

    def disturb():
        [pid] = await_arrival("run")
        os.kill(pid, signal.SIGKILL)
        await_arrival("run", 2)
        cluster.scale(2)
        gate.open()

    cluster.run(add)
    (thread := threading.Thread(target=disturb)).start()
    cluster.run(main)
    thread.join()
    assert (cluster.run(read), len(cluster.peers)) == ([3] * 4, 2)


def test_a_peer_that_is_dismissed_during_a_recovery_leaves(cluster, gate, await_arrival):
    async def main():
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # so that the recovery waits for the gate
        with contextlib.suppress(trio.Cancelled):
            await phoenix.once(abs, 0)
            if 0 in phoenix.P_get_assigned_vps():
                raise KeyError
            await trio.sleep_forever()
        gate.wait("unwinding")

    def fail():
        with contextlib.suppress(KeyError):
            cluster.run(main)

    threads = ThreadPoolExecutor()
    try:
        threads.submit(fail)
        await_arrival("unwinding")
        scaling = threads.submit(cluster.scale, 1)
        wait_until(lambda: cluster._sender.manager._dismissed, "a peer to be dismissed")
        gate.open()
        scaling.result(PATIENCE_S)
    finally:
        gate.open()
        threads.shutdown(wait=False)
    assert len(cluster.peers) == 1


def test_the_loss_of_all_peers_is_reported_once(cluster):
    add, read = counters("lost")
    cluster.run(add)
    for peer in cluster.peers:
        os.kill(peer.pid, signal.SIGSTOP)
    for peer in cluster.peers:
        os.kill(peer.pid, signal.SIGKILL)
    with pytest.raises(phoenix.JobError, match="stores and matrices"):
        cluster.run(read)
    assert cluster.run(read) == []
    wait_until(lambda: len(cluster.peers) == 2, "new peers")


def test_runs_and_tasks_take_turns_in_order(shared, tmp_path):
    def write():
        time.sleep(0.05)
        (tmp_path / "file").write_text("written")

    async def read():
        return await phoenix.once((tmp_path / "file").read_text)

    shared.submit(write)
    assert shared.run(read) == "written"


def test_phoenix_run_starts_peers_and_raises_what_they_raise():
    async def main(scale):
        return (
            scale * len(set(await phoenix.gather(lambda vps: os.getpid())) - {os.getppid()}) / scale
        )

    assert phoenix.run(main, 2, peers=3) == 3
    with pytest.raises(ZeroDivisionError):
        phoenix.run(main, 0, peers=2)
    with pytest.raises(phoenix.UsageError, match="returned a matrix"):
        phoenix.run(linalg.Matrix.random, (2, 2), peers=1)


@pytest.mark.parametrize("recover", [False, True])
def test_phoenix_run_survives_a_crash_only_if_asked(recover, tmp_path):
    def item(n):
        if n == 3 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    async def main():
        return sum(await phoenix.map(item, range(10)))

    if recover:
        assert phoenix.run(main, peers=2, recover=True) == 45
    else:
        with pytest.raises(phoenix.JobError, match="killed by SIGKILL"):
            phoenix.run(main, peers=2)


def test_each_run_shows_its_own_warnings(cluster, capsys):
    matrix = cluster.run(linalg.Matrix.from_numpy, 1 / (np.arange(1, 15) + np.arange(14)[:, None]))
    for _ in range(2):
        cluster.run(linalg.solve, matrix, np.ones(14))
        assert "LinAlgWarning: Ill-conditioned" in capsys.readouterr().err
