"""What phoenix-run gives its peers, and what it passes on from them."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import EXAMPLES, SCRIPTS, is_running, wait_until
from tests.support.programs import finish, start_counter

WAITS = """
async def main():
    print("waiting", os.getpid())
    await trio.sleep_forever()
phoenix.run(main)
"""
HOLDS_THE_GIL = """
import ctypes
async def main():
    print("waiting", os.getpid())
    ctypes.PyDLL(None).sleep(600)
phoenix.run(main)
"""
REPORTS_PROGRESS = """
async def work():
    phoenix.log("half way")
    phoenix.progress(1, 2)
    while not Path("stop").exists():
        await trio.sleep(0.01)
async def main():
    await phoenix.once(work)
phoenix.run(main)
"""


def test_the_program_runs_as_python_would_run_it(jobs, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").write_text("VALUE = 5")
    (tmp_path / "json.py").write_text("raise SystemExit('the working directory was searched')")
    source = "import neighbour, __main__\n"
    source += "print(__name__, __main__.__file__, sys.argv, sys.path[0], neighbour.VALUE)"
    jobs.program(source, "code/program.py")
    command = "code/program.py", "-n", "a b", "$HOME", "é"
    assert jobs.run("-n", 1, *command).stdout == jobs.python(*command).stdout


def test_only_the_first_peer_reads_stdin(jobs):
    program = jobs.program("print(repr(sys.stdin.read()))")
    output = jobs.run("-n", 3, "--tag-output", program, stdin="input").stdout
    assert sorted(output.splitlines()) == ["[0] 'input'", "[1] ''", "[2] ''"]


@pytest.mark.slow
def test_lines_stay_whole_and_on_their_own_streams(jobs):
    program = jobs.program("""
        for _ in range(20):
            for _ in range(30):
                print(f"{os.getpid():10}" * 500, end="")
            print()
        print("complaint", file=sys.stderr)
    """)
    done = jobs.run("-n", 2, program)
    lines = done.stdout.splitlines()
    assert (len(lines), len(set(lines)), done.stderr) == (40, 2, "complaint\n" * 2)
    assert all(line == line[:10] * 15_000 for line in lines)


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_last_unfinished_line_is_not_lost(jobs, ending):
    program = jobs.program(f"print('no newline', end=''); {ending}")
    assert jobs.run("-n", 1, program, status=None).stdout == "no newline"


def test_a_program_starts_with_the_collector_on(jobs):
    assert jobs.run("-n", 1, jobs.program("import gc; print(gc.isenabled())")).stdout == "True\n"


def test_python_m_phoenix_run_is_the_launcher(jobs):
    program = jobs.program("print(*sys.argv[1:])")
    assert jobs.python("-m", "phoenix", "run", "-n", 1, program, "--json").stdout == "--json\n"


def test_an_empty_job_starts_without_modules_that_it_does_not_need(jobs):
    code = "import sys, phoenix._cli.run; print({'logging', 'numpy', 'trio'} & set(sys.modules))"
    assert jobs.python("-c", code).stdout == "set()\n"
    program = jobs.program("from mpi4py import MPI; print('importlib.metadata' in sys.modules)")
    assert jobs.run("-n", 1, "--mpi4py", program).stdout == "False\n"


def test_blas_starts_with_its_share_of_the_cores(jobs):
    jobs.env = {name: value for name, value in jobs.env.items() if "_THREADS" not in name}
    program = jobs.program("print('numpy' in sys.modules, os.environ['OPENBLAS_NUM_THREADS'])")
    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert jobs.run("-n", 2, program).stdout == f"False {share}\n" * 2


@pytest.mark.parametrize(
    ("presses", "source"),
    [(1, WAITS), (2, WAITS), pytest.param(1, HOLDS_THE_GIL, marks=pytest.mark.slow)],
)
def test_ctrl_c_leaves_no_process_behind(jobs, presses, source):
    launcher = jobs.start("-n", 2, jobs.program(source))
    pids = launcher.wait_for(r"waiting (\d+)", 2)
    for _ in range(presses):
        launcher.press_ctrl_c()
    assert launcher.wait() == 130
    assert launcher.stderr == "phoenix-run: interrupted\n"
    assert not any(is_running(int(pid)) for pid in pids)


@pytest.mark.parametrize("source", [WAITS, HOLDS_THE_GIL])
def test_peers_die_with_a_killed_launcher(jobs, source):
    launcher = jobs.start("-n", 2, jobs.program(source))
    pids = launcher.wait_for(r"waiting (\d+)", 2)
    launcher.signal(signal.SIGKILL)
    wait_until(lambda: not any(is_running(int(pid)) for pid in pids), "the peers to die")


@pytest.mark.slow
def test_a_process_that_the_program_started_does_not_hold_the_launcher(jobs):
    program = jobs.program("import subprocess; print(subprocess.Popen(['sleep', '600']).pid)")
    assert is_running(int(jobs.run("-n", 1, program).stdout))


@pytest.mark.slow
def test_a_closed_pipe_ends_the_job_quietly(jobs):
    program = jobs.program("while True: print('y')")
    script = 'set -o pipefail; "$0" -n 2 "$1" | head -n 1'
    shell = jobs.spawn("bash", "-c", script, SCRIPTS / "phoenix-run", program)
    assert (shell.wait(), shell.stdout, shell.stderr) == (128 + signal.SIGPIPE, "y\n", "")


def test_two_jobs_start_at_once_without_colliding(jobs):
    for launcher in [jobs.start("-n", 2, EXAMPLES / "hello.py") for _ in range(2)]:
        assert (launcher.wait(), launcher.stdout.count("owns 50%")) == (0, 2), launcher


def test_a_local_start_needs_no_dns(jobs, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import ipaddress, os, sys
def forbid_look_ups(event, arguments):
    if event.startswith(("socket.gethostby", "socket.getnameinfo")):
        os._exit(99)
    if event == "socket.getaddrinfo":
        try:
            ipaddress.ip_address(arguments[0])
        except ValueError:
            os._exit(99)
sys.addaudithook(forbid_look_ups)
print("watched", flush=True)
""")
    done = jobs.run("-n", 2, EXAMPLES / "hello.py", env={"PYTHONPATH": str(tmp_path)})
    assert (done.stdout.count("watched"), done.stdout.count("hello")) == (3, 2)


def test_peers_listen_on_loopback_and_the_token_stays_in_the_job_file(jobs):
    launcher = start_counter(jobs, 2)
    token = json.loads(jobs.job_file.read_text())["token"]
    assert len(token) >= 32
    assert jobs.job_file.stat().st_mode & 0o777 == 0o600
    for peer in map(psutil.Process, launcher.peer_pids()):
        listening = [c.laddr.ip for c in peer.net_connections() if c.status == psutil.CONN_LISTEN]
        assert listening == ["127.0.0.1"]
        assert token not in f"{peer.cmdline()} {peer.environ()}"
    finish(jobs, launcher)
    assert token not in launcher.stdout + launcher.stderr + jobs.job_file.read_text()


def test_a_port_in_use_is_named(jobs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        failed = jobs.run("-n", 1, "--listen", address, EXAMPLES / "hello.py", status=2)
    assert f"cannot listen on {address}: Address already in use" in failed.stderr


def test_a_missing_program_is_named(jobs):
    failed = jobs.run("absent.py", status=2)
    assert "cannot read the program absent.py: No such file" in failed.stderr


@pytest.mark.slow
def test_pickle_is_used_unless_refused(jobs):
    program = jobs.program("""
        from fractions import Fraction
        async def main():
            await phoenix.once(print, sum(await phoenix.gather(lambda vps: Fraction(1, 3))))
        phoenix.run(main)
    """)
    assert "Fraction" in jobs.run("-n", 2, "--no-pickle", program, status=1).stderr.splitlines()[0]
    assert jobs.run("-n", 2, program).stdout == "2/3\n"
    assert jobs.run("-n", 2, "--allow-pickle", program).stdout == "2/3\n"


def test_a_log_is_shown_once_and_a_pipe_gets_no_progress_bar(jobs):
    launcher = jobs.start("-n", 2, jobs.program(REPORTS_PROGRESS))
    launcher.wait_for("half way")
    (jobs.folder / "stop").touch()
    assert (launcher.wait(), launcher.stdout, launcher.stderr) == (0, "", "half way\n")


@pytest.fixture
def in_terminal(jobs):
    """Starts phoenix-run on a terminal, and gives the user's end of it."""
    near, far = pty.openpty()
    launchers = []

    def start(*arguments):
        argv = [sys.executable, SCRIPTS / "phoenix-run", *map(str, arguments)]
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], far)
        env = jobs.env | {"TERM": "xterm"}
        launchers.append(subprocess.Popen(argv, env=env, cwd=jobs.folder, **streams))
        return launchers[0], near

    yield start
    for launcher in launchers:
        launcher.kill()
        launcher.wait()
    os.close(near)
    os.close(far)


def read_until(terminal, text):
    seen = b""
    while text not in seen:
        seen += os.read(terminal, 4096)
    return seen


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_that_is_erased_at_the_end(jobs, in_terminal):
    launcher, terminal = in_terminal("-n", 2, jobs.program(REPORTS_PROGRESS + "print('end')"))
    assert b"half way" in read_until(terminal, b"50%")
    Path(jobs.folder, "stop").touch()
    assert b"\r\x1b[Kend" in read_until(terminal, b"end")
    assert launcher.wait() == 0


@pytest.mark.slow
def test_a_prompt_is_shown_on_a_terminal(jobs, in_terminal):
    launcher, terminal = in_terminal("-n", 1, jobs.program("print('hello', input('name? '))"))
    read_until(terminal, b"name? ")
    os.write(terminal, b"Ada\n")
    read_until(terminal, b"hello Ada")
    assert launcher.wait() == 0
