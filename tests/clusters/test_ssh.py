"""Jobs started through a real sshd."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.hosts import Hosts
from tests.support.jobs import SCRIPTS, is_running, wait_until
from tests.support.oracle import needs_open_mpi
from tests.support.ports import free_port
from tests.support.programs import COUNTER, finish
from tests.support.ring_job import FLAGS, RingJob
from tests.support.sshd import Ssh

SLEEPER = """
import subprocess
async def main():
    print("pids", os.getpid(), os.getppid(), subprocess.Popen(["sleep", "300"]).pid)
    time.sleep(300)
phoenix.run(main)
"""


@pytest.fixture
def ssh(jobs):
    with Ssh(jobs) as ssh:
        ssh.serve("a", "b")
        yield ssh


def pids_of(launcher, peers):
    return [int(pid) for row in launcher.wait_for(r"pids (.*)", peers) for pid in row.split()]


def test_arguments_variables_input_and_output_arrive_unchanged(jobs, ssh):
    (ssh.home / ".bashrc").write_text("echo -n welcome; echo a warning >&2\n")
    words = ["two words", "it's", '"$HOME"', "$(touch x)", "`id`;*", "", "a\nb\\", "-n", "é\udcff"]
    folder = jobs.folder / "a $dir's"
    folder.mkdir()
    token, text = os.urandom(32).hex(), "".join(f"line {n}\n" for n in range(100_000))
    program = jobs.program("""
        import json, psutil
        async def main():
            chain = [psutil.Process(), psutil.Process().parent()]
            seen = [os.environ.get(name) for name in ("KEPT", "GIVEN", "LOCAL", "PHOENIX_TOKEN")]
            print(json.dumps([sys.argv[1:], seen, os.getcwd(), len(sys.stdin.read())]))
            print([process.cmdline() for process in chain], "SSH_CONNECTION" in os.environ)
            for _ in range(300):
                sys.stdout.write("x" * 999)
            print()
            await phoenix.once(phoenix.log, "logged")
        phoenix.run(main)
    """)
    flags = "--hosts", "a:2,b", "-x", "KEPT", "-x", "GIVEN=a, '$b'", "--remote-dir", folder
    env = {"KEPT": " $x\n", "LOCAL": "1", "PHOENIX_TOKEN": token}
    ran = jobs.run(*flags, "--tag-output", program, *words, env=env, stdin=text)
    for peer, read in enumerate([len(text), 0, 0]):
        facts, commands, long = re.findall(rf"^\[{peer}\] (.*)", ran.stdout, re.M)
        assert json.loads(facts) == [words, [" $x\n", "a, '$b'", None, None], str(folder), read]
        assert commands.endswith("True") and token not in commands
        assert long == "x" * 299_700
    assert ran.stderr.count("logged") == 1 and "welcome" not in ran.stdout


@pytest.mark.slow
def test_pure_python_and_the_transport_reach_the_hosts(jobs, ssh):
    env = {"PHOENIX_PURE_PYTHON": "1"}
    flags = "--job-file", jobs.job_file
    first = jobs.start("--hosts", "a", *flags, jobs.program(COUNTER), env=env)
    first.wait_for("began")
    second = jobs.start("--hosts", "b:2", *flags, "program.py", env={"PHOENIX_TRANSPORT": "tcp"})
    assert jobs.wait_for_members(3)[0]["pure_python"] == "turned_off"
    links = json.loads(jobs.phoenix("status", "--json", jobs.job_file).stdout)["links"]
    assert {link["kind"] for link in links} == {"tcp"}
    finish(jobs, first, second)


@pytest.mark.slow
def test_a_job_on_three_hosts_grows_and_shrinks_until_no_founder_is_left(jobs):
    with Hosts(jobs) as hosts, Ssh(jobs) as ssh:
        desk = hosts.add("desk")
        nodes = {name: hosts.add(name) for name in "abc"}
        for name, node in nodes.items():
            ssh.serve(name, host=node)
        (jobs.folder / "hosts").write_text("a slots=2  # the big one\nb:1\n")
        flags = "--hostfile", "hosts", "--map-by", "cyclic", "--job-file", jobs.job_file
        first = desk.start(*flags, jobs.program(COUNTER))
        first.wait_for("began")
        peers = desk.wait_for_members(3)["peers"]
        assert [peer["host"] for peer in peers] == ["a", "b", "a"]
        assert all(peer["address"].startswith(nodes[peer["host"]].address) for peer in peers)

        added = desk.spawn(SCRIPTS / "phoenix", "add", "c:2", "--report-bindings")
        added.wait_for(r"a joiner \(c, pid", 2)
        assert [peer["host"] for peer in desk.wait_for_members(5)["peers"]] == list("abacc")
        assert desk.spawn(SCRIPTS / "phoenix", "leave", 1, jobs.job_file).wait() == 0
        desk.wait_for_members(4)
        first.signal(signal.SIGTERM)
        assert first.wait() == 0
        assert [peer["host"] for peer in desk.wait_for_members(2)["peers"]] == ["c", "c"]
        finish(jobs, first, added)
        assert "counts agree" in added.stdout


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["launcher", "ssh", "ctrl-c"])
def test_no_process_outlives_its_launcher(jobs, ssh, victim):
    launcher = jobs.start("--hosts", "a,b", jobs.program(SLEEPER))
    pids, clients = pids_of(launcher, 2), launcher.peer_pids()
    if victim == "ctrl-c":
        launcher.press_ctrl_c()
    else:
        os.kill(launcher.pid if victim == "launcher" else clients[1], signal.SIGKILL)
    assert launcher.wait() == {"launcher": -signal.SIGKILL, "ssh": 1, "ctrl-c": 130}[victim]
    assert ("the connection to b ended" in launcher.stderr) == (victim == "ssh")
    wait_until(lambda: not any(map(is_running, pids + clients)), "the end of every process")


@pytest.mark.slow
def test_when_the_network_between_them_dies_both_ends_give_up(jobs):
    with Hosts(jobs) as hosts, Ssh(jobs) as ssh:
        desk, node = hosts.add(), hosts.add()
        ssh.serve("a", host=node)
        launcher = desk.start("--hosts", "a", "--dead-after", 10, jobs.program(SLEEPER))
        pids = pids_of(launcher, 1)
        hosts.black_hole(desk)
        unreachable = desk.start("--hosts", "a", "--dead-after", 10, "program.py")
        assert launcher.wait() == 1 and "a was silent for 10 s" in launcher.stderr
        assert unreachable.wait() == 1 and "cannot reach a: " in unreachable.stderr
        wait_until(lambda: not any(map(is_running, pids)), "the end of every process")


@pytest.mark.slow
def test_ctrl_z_is_no_loss(jobs, ssh):
    launcher = jobs.start("--hosts", "a", "--dead-after", 10, jobs.program(COUNTER))
    launcher.wait_for("began")
    os.killpg(launcher.pid, signal.SIGTSTP)
    process = psutil.Process(launcher.pid)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the stop")
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.process.wait(12)
    os.killpg(launcher.pid, signal.SIGCONT)
    finish(jobs, launcher)


@pytest.mark.slow
def test_hosts_that_cannot_serve_are_named_and_nothing_runs(jobs, ssh):
    ssh.alias("down", "127.0.0.1", free_port())
    ssh.alias("off", "127.0.0.1", free_port())
    bare = jobs.folder / "bare env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    program = jobs.program("print('ran')")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, status, complaints in [
            (["a,down,off"], 1, ["cannot reach down: ", "cannot reach off: ", "refused"]),
            (["b", "--remote-python", bare / "bin/python"], 1, ["on b lacks the package"]),
            (["b", "--remote-python", "~/no python"], 1, ["cannot start Python on b"]),
            (["b", "--remote-dir", "missing"], 1, ["b has no directory missing"]),
            (["b", "--ssh", "./no-ssh"], 2, ["cannot run ./no-ssh to reach b"]),
            (["b", "--listen", "{}:{}".format(*taken.getsockname())], 2, ["on b: cannot listen"]),
        ]:
            ran = jobs.run("--hosts", *flags, program, status=status)
            assert all(text in ran.stderr for text in complaints) and not ran.stdout, ran


@pytest.mark.slow
def test_a_host_that_cannot_reach_a_job_on_loopback_is_told_why(jobs):
    with Hosts(jobs) as hosts, Ssh(jobs) as ssh:
        desk = hosts.add()
        ssh.serve("a", host=hosts.add())
        first = desk.start("-n", 1, jobs.program(COUNTER))
        first.wait_for("began")
        added = desk.spawn(SCRIPTS / "phoenix", "add", "a")
        assert added.wait() == 1 and "a cannot reach the job" in added.stderr
        assert "--listen 0.0.0.0" in added.stderr
        finish(jobs, first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "status", "cause"),
    [
        ("sys.exit(7)", 7, "exited with status 7"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", 137, "(a, pid"),
    ],
)
def test_a_remote_failure_gives_its_cause_and_status(jobs, ssh, mishap, status, cause):
    program = jobs.program(f"""
        async def main():
            await phoenix.once(lambda: {mishap})
        phoenix.run(main)
    """)
    assert cause in jobs.run("--hosts", "a,b", program, status=status).stderr


@pytest.mark.slow
def test_mpi_ranks_follow_the_mapping(jobs):
    with Hosts(jobs) as hosts, Ssh(jobs) as ssh:
        desk = hosts.add("desk")
        ssh.serve("b", host=hosts.add("b"))
        ssh.serve("desk", host=desk, address="127.0.0.1")  # which b must not be told
        program = jobs.program("""
            from mpi4py import MPI
            names = MPI.COMM_WORLD.gather(MPI.Get_processor_name())
            if MPI.COMM_WORLD.rank == 0:
                print(*names)
        """)
        for mapping, names in [("block", "b b desk\n"), ("cyclic", "b desk b\n")]:
            ran = desk.start("--mpi4py", "--hosts", "b:2,desk", "--map-by", mapping, program)
            assert (ran.wait(), ran.stdout) == (0, names), ran


@pytest.mark.slow
def test_a_job_recovers_from_a_lost_connection_and_its_trace_comes_home(jobs, ssh):
    flags = "--hosts", "a:2,b", "--remote-dir", jobs.folder, "--job-file", jobs.job_file
    launcher = jobs.start(*flags, "--recover", "--trace", "t.json", jobs.program(COUNTER))
    jobs.wait_for_members(3)
    [client] = [pid for pid in launcher.peer_pids() if "b" in psutil.Process(pid).cmdline()]
    os.kill(client, signal.SIGKILL)
    jobs.wait_for_members(2)
    (jobs.folder / "stop").touch()
    assert launcher.wait() == 0 and "counts agree" in launcher.stdout, launcher
    assert "the connection to b ended" in launcher.stderr
    assert "gather" in (jobs.folder / "t.json").read_text()


@pytest.mark.slow
@needs_open_mpi
def test_a_resumable_job_keeps_its_input_through_a_killed_rank_and_a_killed_first_peer(jobs):
    with Hosts(jobs) as hosts, Ssh(jobs) as ssh:
        desk, title = hosts.add("desk"), "typed at the desk\n"
        for name in "ab":
            ssh.serve(name, host=hosts.add(name))
        ring = RingJob(jobs.folder, 3, desk.status)
        flags = *FLAGS, "--hosts", "a,b:2", "--job-file", jobs.job_file
        launcher = desk.start(*flags, *ring.command, stdin=title)
        ring.wait_for_hosts("a", "b")
        ring.kill_rank(2)
        first_rank = ring.pids()[0]
        os.kill(desk.status()["peers"][0]["pid"], signal.SIGKILL)
        ring.wait_for_hosts("b")
        assert not is_running(first_rank)
        ring.hurry()
        assert launcher.wait() == 0 and "warning" not in launcher.stderr, launcher
        ring.assert_as_under_open_mpi(launcher.stdout, title)
