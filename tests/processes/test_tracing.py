"""`--trace` and `--profile`, on real jobs."""

import json
import os
import re
import signal
import subprocess

import pytest

from tests.support import perfetto
from tests.support.jobs import SCRIPTS, wait_until
from tests.support.programs import finish, join, start_counter
from tests.support.sshd import Ssh

# Ranks pass 8000 bytes round a ring until the file `stop` appears.
RING = """
    import numpy as np

    class Ring(phoenix.Rank):
        async def setup(self):
            self.steps = 0
        async def step(self):
            comm = self.comm
            await trio.sleep(0.005)
            await comm.sendrecv(np.zeros(1000), (comm.rank + 1) % 6, (comm.rank - 1) % 6)
            self.steps += 1
            if self.steps % 20 == 0:
                print("stepping on", os.getpid())
            return not await comm.allreduce(Path("stop").exists(), "max")
        async def finish(self):
            return self.steps

    async def main():
        await phoenix.once(print, "steps:", (await phoenix.run_ranks(Ring, size=6))[0])
    phoenix.run(main)
"""
FLAGS = "--profile", "--trace", "out/trace.json"


def events_in(jobs):
    return json.loads((jobs.folder / "out/trace.json").read_text())["traceEvents"]


def marks(events):
    return [(each["pid"] - 1000, each["name"]) for each in events if each["ph"] == "i"]


def flights_us(events):
    """From each send to its arrival."""
    sent = {each["id"]: each["ts"] for each in events if each["ph"] == "s"}
    return [each["ts"] - sent[each["id"]] for each in events if each["ph"] == "f"]


def come_and_go(jobs, start_joiner):
    """Peer 2 joins and leaves, 3 joins, and the lead leaves. Gives the founders' launcher."""
    (jobs.folder / "out").mkdir()
    founder = jobs.start("-n", 2, "--job-file", jobs.job_file, *FLAGS, jobs.program(RING))
    founder.wait_for("stepping")
    leaver = start_joiner()
    leaver.wait_for("stepping")
    jobs.phoenix("leave", 2)
    assert leaver.wait() == 0
    stayer = start_joiner()
    stayer.wait_for("stepping")
    jobs.phoenix("leave", 0)
    jobs.wait_for_members(2)
    (jobs.folder / "stop").touch()
    assert (founder.wait(), stayer.wait()) == (0, 0)
    return founder


def check_everybody_is_there(jobs, founder):
    steps = int(re.search(r"steps: (\d+)", founder.stdout)[1])
    assert re.search(
        rf"^Comm.sendrecv +program.py:\d+ +{6 * steps} .* rank \d$", founder.stderr, re.M
    )
    matrix = founder.stderr.partition("(column)")[2].splitlines()[1:]
    assert matrix[0].split() == [row.split()[0] for row in matrix[1:]] == ["0", "1", "2", "3"]
    assert all(re.search(r"\d [kM]B", row) for row in matrix[1:])

    events = events_in(jobs)
    assert {(2, "joined"), (2, "left"), (3, "joined"), (0, "left")} <= set(marks(events))
    for kind in ("compute", "wait", "message", "move", "call"):
        assert {each["pid"] - 1000 for each in events if each.get("cat") == kind} == {0, 1, 2, 3}
    calls = [each for each in events if each["name"] == "Comm.sendrecv"]
    assert len(calls) == 6 * steps and {each["args"]["bytes"] for each in calls} == {8000}
    assert len(flights_us(events)) == sum(each["ph"] == "s" for each in events)
    return events


@pytest.mark.slow
def test_joiners_and_leavers_are_in_the_profile_and_in_a_trace_that_perfetto_reads(jobs):
    events = check_everybody_is_there(jobs, come_and_go(jobs, lambda: join(jobs)))
    assert min(flights_us(events)) > 0
    troubles, [(slices,)], [(arrows,)], names = perfetto.query(
        jobs.folder / "out/trace.json",
        "select name, value from stats where value > 0 and severity != 'info'",
        "select count(*) from slice",
        "select count(*) from flow",
        "select name from process where name is not null order by pid",
    )
    assert troubles == []
    assert slices == sum(each["ph"] in "Xi" for each in events)
    assert arrows == len(flights_us(events))
    assert [name.partition(" (")[0] for (name,) in names] == [f"peer {n}" for n in range(4)]


@pytest.mark.slow
def test_peers_with_another_clock_and_no_sight_of_the_file_are_merged(jobs):
    apart = "unshare", "--mount", "--time", "--monotonic", "86400", "--fork"
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make mount and time namespaces")

    def start_joiner():
        script = 'mount -t tmpfs none out && exec "$0" --join job.json'
        return jobs.spawn(*apart, "sh", "-c", script, SCRIPTS / "phoenix-run")

    events = check_everybody_is_there(jobs, come_and_go(jobs, start_joiner))
    # The clocks are a day apart. On a loaded machine their alignment is only as good as a delay.
    assert max(map(abs, flights_us(events))) < 60e6
    flights = sorted(flights_us(events))
    assert flights[len(flights) // 2] > 0


@pytest.mark.slow
def test_a_failed_job_leaves_its_trace_and_shows_the_cause_before_the_profile(jobs):
    (jobs.folder / "out").mkdir()
    program = jobs.program("""
        async def main():
            await phoenix.gather(lambda vps: 0)
            if 0 not in P_get_assigned_vps():
                raise ValueError('a "bad" value')
            await P_recv()
        phoenix.run(main)
    """)
    failed = jobs.run("-n", 2, *FLAGS, program, status=1)
    assert failed.stderr.index("ValueError") < failed.stderr.index("Profile")
    events = events_in(jobs)
    assert any(peer == 1 and 'a "bad" value' in name for peer, name in marks(events))
    assert any(each["name"] == "gather" for each in events)


def test_the_cause_comes_before_the_profile_even_if_the_launcher_hears_of_it_last(jobs):
    program = jobs.program("""
        import socket
        sendall = socket.socket.sendall

        def culprit_last(self, data):
            for _ in range(300):  # the leader may be waiting for this peer
                if b'"ended"' in data and is_culprit and not Path("profiled").exists():
                    time.sleep(0.01)
            sendall(self, data)
            if b"Profile:" in data:
                Path("profiled").touch()

        socket.socket.sendall = culprit_last

        async def main():
            global is_culprit
            is_culprit = 0 not in P_get_assigned_vps()
            await phoenix.gather(lambda vps: 0)
            if is_culprit:
                raise ValueError("bad")
            await P_recv()
        phoenix.run(main)
    """)
    failed = jobs.run("-n", 2, "--profile", program, status=1)
    assert failed.stderr.index("ValueError") < failed.stderr.index("Profile")


@pytest.mark.slow
def test_checkpoints_a_crash_of_the_lead_and_the_recovery_are_in_the_trace(jobs):
    (jobs.folder / "out").mkdir()
    launcher = start_counter(jobs, 3, "--recover", "--checkpoint-every", 0.3, *FLAGS)
    path = jobs.folder / "out/trace.json"

    def is_traced(pattern):
        return path.exists() and re.search(pattern, path.read_text())

    wait_until(lambda: is_traced(r'checkpoint 5: save".*"pid":1000'), "checkpoints")
    os.kill(jobs.wait_for_members(3)[0]["pid"], signal.SIGKILL)
    wait_until(lambda: is_traced("recovered"), "the recovery")
    finish(jobs, launcher)
    assert {(0, "lost"), (1, "recovered"), (2, "recovered")} <= set(marks(events_in(jobs)))
    assert len(re.findall(r"^ +[012] +\S+ m?s +\d+%", launcher.stderr, re.MULTILINE)) == 3
    troubles = "select name from stats where value > 0 and severity != 'info'"
    assert perfetto.query(path, troubles) == [[]]


@pytest.mark.slow
def test_the_mpi_face_is_profiled_traced_and_hooked_and_its_threads_have_stacks(jobs):
    (jobs.folder / "out").mkdir()
    program = jobs.program("""
        import contextlib, threading
        import numpy as np
        from mpi4py import MPI
        comm = MPI.COMM_WORLD.Dup()
        comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)

        @phoenix.add_hook
        @contextlib.contextmanager
        def line_up(call):
            if call.name == "MPI.Comm.Allreduce":
                call.owner.Barrier()
                print("hooked", call.rank)
            yield

        comm.Allreduce(MPI.IN_PLACE, np.ones(1000))
        comm.Sendrecv([np.ones(9), 5, MPI.DOUBLE], 1 - comm.rank, recvbuf=np.ones(5))
        if comm.rank:
            helper = threading.Thread(target=lambda: comm.recv(source=0, tag=3), name="helper")
            helper.start()
            helper.join()
        else:
            while not Path("stop").exists():
                time.sleep(0.01)
            comm.send(b"x" * 5000, 1, 3)
    """)
    launcher = jobs.start("-n", 2, "--mpi4py", *FLAGS, program)
    assert sorted(launcher.wait_for(r"hooked (\d)", 2)) == ["0", "1"]
    waiting = r"thread helper: .* in recv.*tag 3.*\n +File .*program.py"
    wait_until(lambda: re.search(waiting, jobs.phoenix("stacks").stdout), "the thread's wait")
    (jobs.folder / "stop").touch()
    assert launcher.wait() == 0
    rows = re.findall(r"^MPI.Comm.(\w+) +program.py:\d+ +(\d) +(-|\S+ k?B)", launcher.stderr, re.M)
    assert sorted(rows) == [
        ("Allreduce", "2", "16 kB"),
        ("Dup", "2", "-"),
        ("Sendrecv", "2", "80 B"),
        ("recv", "1", "5.02 kB"),
        ("send", "1", "5.02 kB"),
    ]
    assert min(flights_us(events_in(jobs))) > 0


@pytest.mark.slow
def test_over_ssh_the_trace_is_written_where_the_command_was_typed(jobs):
    (jobs.folder / "out").mkdir()
    (jobs.folder / "far").mkdir()
    program = jobs.program(RING)
    (jobs.folder / "far/stop").touch()
    with Ssh(jobs) as ssh:
        ssh.serve("a", "b")
        ran = jobs.run("--hosts", "a:1,b:1", "--remote-dir", jobs.folder / "far", *FLAGS, program)
    assert "Comm.sendrecv" in ran.stderr
    assert sum(each["name"] == "Comm.sendrecv" for each in events_in(jobs)) == 6
