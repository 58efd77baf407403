"""What happens to a cluster when its user's process is interrupted, exits or is killed."""

import signal
import sys

import pytest

from tests.support.jobs import is_running, wait_until

pytestmark = pytest.mark.slow

INTERRUPTED = """
    import dataclasses
    signal.signal(signal.SIGINT, signal.default_int_handler)

    @dataclasses.dataclass
    class Entry:
        text: str

    async def store(text):
        await phoenix.once(P_send, 0, (Entry(text), lambda: Entry.__name__))
        async for vp, (entry, name) in phoenix.messages():
            phoenix.Store("s")[vp] = entry, name()

    async def read():
        return (await phoenix.gather(phoenix.Store("s").items))[0]

    def endless(how):
        print("busy", how)
        while how == "computing":
            pass
        time.sleep(300)

    async def endless_run(how):
        await store("lost")
        endless(how)

    with phoenix.Cluster(2) as cluster:
        cluster.run(store, "kept")
        before = cluster.peers
        for how in ("computing", "sleeping"):
            for is_run in (True, False):
                try:
                    if is_run:
                        cluster.run(endless_run, how)
                    list(cluster.map(endless, [how] * 5))
                except KeyboardInterrupt:
                    print(cluster.run(read), cluster.peers == before, flush=True)
        cluster.scale(3)
        os.kill(before[0].pid, signal.SIGKILL)
        print(cluster.run(read) == [(0, (Entry("kept"), "Entry"))])
"""


def test_ctrl_c_ends_the_call_and_not_the_cluster(jobs):
    script = jobs.spawn(sys.executable, jobs.program(INTERRUPTED))
    for count in range(1, 5):
        script.wait_for("^busy", 2 * count)
        script.press_ctrl_c()
        script.wait_for(r"^\[\(0, \(Entry\(text='kept'\), 'Entry'\)\)\] True", count)
    assert script.wait() == 0 and script.stdout.endswith("True\nTrue\n"), script


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_peers_die_with_their_client(jobs, number):
    program = jobs.program("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cluster = phoenix.Cluster(1, job_file="job.json")
        cluster.scale(2)
        if os.fork() == 0:  # a child that outlives its parent must not keep them alive
            os.close(1), os.close(2), time.sleep(300)
        print("started", flush=True)
        def hold_the_gil():
            print("busy", os.getpid())
            return sum(range(10**15))
        futures = [cluster.submit(hold_the_gil) for _ in range(2)]
        futures[0].result()
    """)
    script = jobs.spawn(sys.executable, program)
    pids = script.wait_for(r"^busy (\d+)", 2)
    script.signal(number)
    wait_until(lambda: not any(is_running(int(pid)) for pid in pids), "the peers to die")
    assert script.wait() != 0


def test_stored_objects_follow_their_classes_and_globals_from_run_to_run(jobs):
    program = jobs.program("""
        class Model:
            extra = 1
            def value(self):
                return SCALE * (1 + getattr(self, "extra", 0))

        async def put():
            phoenix.Store("s")[0] = Model()

        async def get():
            return phoenix.Store("s")[0].value()

        SCALE = 1
        with phoenix.Cluster(1) as cluster:
            cluster.run(put)
            SCALE = 10
            print(cluster.run(get))
            del Model.extra
            print(cluster.run(get))
            class Model:
                def value(self):
                    return "new"
            print(cluster.run(get))
    """)
    assert jobs.python(program).stdout.split() == ["20", "10", "new"]


def test_a_peer_that_cannot_be_interrupted_is_named_and_avoided(jobs):
    program = jobs.program("""
        import psutil
        cluster = phoenix.Cluster(2)
        list(cluster.map(abs, range(2)))
        future = cluster.submit(sum, range(10**15))
        peers = [psutil.Process(peer.pid) for peer in cluster.peers]
        before = [peer.cpu_times().user for peer in peers]
        while all(peer.cpu_times().user < time_s + 0.5 for peer, time_s in zip(peers, before)):
            time.sleep(0.01)
        cluster.interrupt()
        print(sum(cluster.map(abs, range(100))), flush=True)
        time.sleep(300)
    """)
    script = jobs.spawn(sys.executable, program)
    script.wait_for("^4950")
    script.wait_for("has not stopped, as it is in a call that holds the GIL")


def test_python_finishes_the_tasks_before_it_exits(jobs):
    program = jobs.program("""
        cluster = phoenix.Cluster(1)
        for n in range(3):
            cluster.submit(lambda n: (time.sleep(0.1), print(n)), n)
    """)
    script = jobs.python(program)
    assert (script.stdout, script.stderr) == ("0\n1\n2\n", "")


def test_a_launchers_peer_is_not_given_peers_of_its_own(jobs):
    program = jobs.program("async def main(): pass\nphoenix.run(main, peers=2)")
    assert "run the program with plain python" in jobs.run("-n", 1, program, status=1).stderr
