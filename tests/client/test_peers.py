"""A cluster's tasks while its peers are killed, leave and join."""

import json
import os
import signal
import time
from collections import Counter

import pytest

import phoenix
from tests.support.jobs import is_running, wait_until
from tests.support.sshd import Ssh

pytestmark = pytest.mark.slow


def test_a_killed_peers_task_runs_again_and_a_survivors_does_not(cluster, gate, await_arrival):
    def block(name):
        return gate.wait(name)

    doomed, safe = cluster.submit(block, "doomed"), cluster.submit(block, "safe")
    [victim], [survivor] = await_arrival("doomed"), await_arrival("safe")
    os.kill(victim, signal.SIGKILL)
    cluster.scale(2)
    [joiner] = await_arrival("doomed", 2) - {victim}  # while the survivor is still in its task
    gate.open()
    assert (doomed.result(), safe.result(), gate.arrived("safe")) == (joiner, survivor, {survivor})


def test_a_task_that_keeps_killing_peers_fails_by_name_and_the_rest_end(cluster):
    def fragile(n):
        return os._exit(1) if n == 77 else n

    futures = [cluster.submit(fragile, n) for n in range(200)]
    with pytest.raises(phoenix.JobError, match=r"fragile\(77\) is given up, as 3 peers have died"):
        futures.pop(77).result()
    assert sum(future.result() for future in futures) == sum(range(200)) - 77
    wait_until(lambda: len(cluster.peers) == 2, "the peers to be replaced")


def test_such_a_task_does_not_take_the_stores_with_it(cluster):
    async def remember():
        await phoenix.gather(lambda vps: phoenix.Store("s").update({0: "kept"} if 0 in vps else {}))

    async def recall():
        return (await phoenix.gather(phoenix.Store("s").items))[0]

    cluster.run(remember)
    assert isinstance(cluster.submit(os._exit, 1).exception(), phoenix.JobError)
    assert cluster.run(recall) == [(0, "kept")]


def test_leavers_lose_no_task_and_repeat_none(cluster, tmp_path):
    def note(n):
        with open(tmp_path / "ran", "a") as file:
            file.write(f"{n}\n")
        time.sleep(0.02 if n % 50 == 0 else 0)
        return n

    sent = 0
    for size in (3, 1, 3, 2):
        futures = [cluster.submit(note, n) for n in range(sent, sent + 3000)]
        if size == 2:
            os.kill(cluster.peers[0].pid, signal.SIGTERM)  # which is the leader
        else:
            cluster.scale(size)
            assert len(cluster.peers) == size
        assert [future.result() for future in futures] == list(range(sent, sent + 3000))
        sent += 3000
    assert Counter((tmp_path / "ran").read_text().split()) == Counter(map(str, range(sent)))


def test_scale_replaces_a_joiner_that_dies_before_it_arrives(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, contextlib\n"
        "if os.environ.get('_PHOENIX_CLUSTER_LAUNCHER') == '1':\n"
        "    with contextlib.suppress(FileExistsError):\n"
        f"        os.mkdir({str(tmp_path / 'died')!r}), os._exit(1)\n"
    )
    with phoenix.Cluster(1, export={"PYTHONPATH": tmp_path}) as cluster:
        cluster.scale(3)
        assert len(cluster.peers) == 3 and (tmp_path / "died").exists()


def test_others_can_join_and_watch_by_the_job_file(jobs, gate, await_arrival):
    with phoenix.Cluster(peers=1, job_file=jobs.job_file) as cluster:
        futures = [cluster.submit(gate.wait, "task") for _ in range(2)]
        lender = jobs.start("--join", cluster.job_file)
        pids = await_arrival("task", 2)
        status = json.loads(jobs.phoenix("status", "--json", cluster.job_file).stdout)
        assert {peer["pid"] for peer in status["peers"]} == pids
        with pytest.raises(phoenix.UsageError, match="another job is running in"):
            phoenix.Cluster(peers=1, job_file=jobs.job_file)
        gate.open()
    assert {future.result() for future in futures} == pids
    assert lender.wait() == 0 and not any(map(is_running, pids))
    with pytest.raises(RuntimeError, match="after the cluster was shut down"):
        cluster.submit(abs, 1)


def test_peers_start_and_are_replaced_on_hosts(jobs):
    with Ssh(jobs) as ssh:
        ssh.serve("a", "b")
        options = {"ssh": jobs.env["PHOENIX_SSH"], "listen": "127.0.0.1", "export": {"X": "1"}}
        with phoenix.Cluster(hosts="a:1,b:1", **options) as cluster:
            for peer in cluster.peers:
                os.kill(peer.pid, signal.SIGKILL)
                cluster.scale(2)
            seen = cluster.submit(lambda: ("SSH_CONNECTION" in os.environ, os.environ["X"]))
            assert (seen.result(), [peer.id for peer in cluster.peers]) == ((True, "1"), [2, 3])
        with pytest.raises(phoenix.PhoenixError, match="no peers could be started"):
            phoenix.Cluster(hosts="a:1", **options, remote_python="/no/python")
