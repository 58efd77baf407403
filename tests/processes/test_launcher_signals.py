"""Signals reach the program, here and over ssh, whatever becomes of the launcher's output."""

import os
import select
import signal
import subprocess

import pytest

from tests.support.jobs import PATIENCE_S, SCRIPTS, wait_until
from tests.support.sshd import Ssh

slow = pytest.mark.slow
# The second peer takes longer to clean up, and must not be cut short when the first has ended.
CLEAN_UP = """
def clean_up():
    try:
        Path("first").touch(exist_ok=False)
    except FileExistsError:
        time.sleep(float(os.environ.get("SLOW", 0.3)))
    print("cleaned")
"""
ASYNC = """
async def main():
    try:
        print("ready")
        {}
    finally:
        clean_up()
try:
    phoenix.run(main)
except (KeyboardInterrupt, SystemExit):
    print("outside")
    raise
"""
MPI = """
from mpi4py import MPI
{}
try:
    print("ready")
    MPI.COMM_WORLD.recv() if MPI.COMM_WORLD.rank else time.sleep(200)
finally:
    clean_up()
    print("outside")
"""
PROGRAMS = {
    "waiting": ASYNC.format("await trio.sleep_forever()"),
    "busy": ASYNC.format("time.sleep(200)"),
    "mpi": MPI.format(""),
    "mpi-sigterm": MPI.format("signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))"),
}


@pytest.fixture(params=["local", pytest.param("ssh", marks=slow)])
def two_peers(request, jobs):
    """The flags that start two peers."""
    if request.param == "local":
        yield "--mpi4py", "-n", 2
        return
    with Ssh(jobs) as ssh:
        ssh.serve("a", "b")
        yield "--mpi4py", "--hosts", "a,b"


def test_user_signals_reach_every_peer(jobs, two_peers):
    program = jobs.program("""
        for number in signal.SIGUSR1, signal.SIGUSR2:
            signal.signal(number, lambda number, _: Path(f"{number}-{os.getpid()}").touch())
        async def main():
            print("ready")
            while len(list(Path().glob("[0-9]*-*"))) < 4:
                await trio.sleep(0.01)
        phoenix.run(main)
    """)
    launcher = jobs.start(*two_peers, program)
    launcher.wait_for("ready", 2)
    launcher.signal(signal.SIGUSR1)
    os.killpg(launcher.pid, signal.SIGUSR2)  # which reaches ssh too
    assert (launcher.wait(), launcher.stderr) == (0, "")


def test_a_user_signal_spares_a_launcher_without_peers(jobs):
    waiting = jobs.start("--join", jobs.job_file)
    waiting.wait_for("waiting for a job")
    waiting.signal(signal.SIGUSR1)
    waiting.signal(signal.SIGTERM)
    assert waiting.wait() == 0


@pytest.mark.parametrize("kind", PROGRAMS)
@pytest.mark.slow
def test_ctrl_c_runs_finally_blocks(jobs, two_peers, kind):
    launcher = jobs.start(*two_peers, jobs.program(CLEAN_UP + PROGRAMS[kind]))
    launcher.wait_for("ready", 2)
    launcher.press_ctrl_c()
    assert (launcher.wait(), launcher.stderr) == (130, "phoenix-run: interrupted\n")
    assert sorted(launcher.stdout.split()) == sorted(["ready", "cleaned", "outside"] * 2)


def test_ctrl_c_does_not_break_into_the_transport(jobs):
    program = jobs.program("""
        from phoenix._cli.signals import UNWIND_SIGNAL
        from phoenix._transport.tcp import sockets

        def interrupted_abort(connection, abort=sockets.abort):
            abort(connection)
            signal.raise_signal(UNWIND_SIGNAL)

        async def main():
            from phoenix._runtime.current import PEER
            await phoenix.once(int)
            if (peer := PEER.get()).me == 1:
                sockets.abort = interrupted_abort
                with peer.lock:
                    peer.transport.drop(0)
                    print("went on")
            await trio.sleep_forever()
        phoenix.run(main)
    """)
    assert "went on" in jobs.run("-n", 2, program, status=None).stdout


@slow
@pytest.mark.parametrize("kind", ["waiting", "busy", "mpi"])
def test_ctrl_c_runs_finally_blocks_under_other_launchers(jobs, kind):
    flags = "--mpi4py", "-n", 1, "--min-peers", 2, "--job-file", jobs.job_file
    program, env = jobs.program(CLEAN_UP + PROGRAMS[kind]), {"SLOW": "1.5"}
    founder = jobs.start(*flags, program, env=env)
    founder.wait_for("the job starts once")
    joiner = jobs.start(*flags, program, env=env)
    for launcher in founder, joiner:
        launcher.wait_for("ready")
    founder.press_ctrl_c()
    for launcher in founder, joiner:
        assert (launcher.wait(), launcher.stdout) == (130, "ready\ncleaned\noutside\n"), launcher
        assert launcher.stderr.endswith("interrupted\n") and "Traceback" not in launcher.stderr


@pytest.mark.parametrize("last_call", ["MPI.COMM_WORLD.recv()", "pass"])
@pytest.mark.slow
def test_a_rank_that_hears_of_ctrl_c_before_its_launcher_does_ends_quietly(jobs, last_call):
    """The rank waits in a receive, or else in the Finalize at its exit."""
    flags = "--mpi4py", "-n", 1, "--min-peers", 2, "--job-file", jobs.job_file
    program = jobs.program(f"""
        import atexit
        atexit.register(lambda: Path(f"exited-{{MPI.COMM_WORLD.rank}}").touch())
        from mpi4py import MPI
        print("ready")
        if MPI.COMM_WORLD.rank == 0:
            time.sleep(200)
        {last_call}
    """)
    founder = jobs.start(*flags, program)
    founder.wait_for("the job starts once")
    joiner = jobs.start(*flags, program)
    for launcher in founder, joiner:
        launcher.wait_for("ready")
    joiner.signal(signal.SIGSTOP)
    try:
        founder.press_ctrl_c()
        wait_until((program.parent / "exited-1").exists, "the rank's exit functions")
    finally:
        joiner.signal(signal.SIGCONT)
    assert founder.wait() == 130, founder
    said = "phoenix-run: the job's first launcher was interrupted\n"
    assert (joiner.wait(), joiner.stderr) == (130, said)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.slow
def test_the_programs_sigint_handler_runs_once_and_may_still_communicate(jobs, two_peers, send):
    program = jobs.program("""
        from mpi4py import MPI
        calls = []
        signal.signal(signal.SIGINT, lambda *_: calls.append(1))
        print("ready")
        while not calls:
            time.sleep(0.01)
        time.sleep(0.2)  # a second signal would arrive in this time
        print("calls", MPI.COMM_WORLD.allreduce(len(calls)))
    """)
    launcher = jobs.start(*two_peers, program)
    launcher.wait_for("ready", 2)
    send(launcher.pid, signal.SIGINT)
    assert (launcher.wait(), launcher.stdout.count("calls 2")) == (130, 2), launcher


def test_ctrl_c_may_end_the_reader_of_the_output(jobs):
    program = jobs.program("""
        try:
            print("ready")
            time.sleep(200)
        finally:
            for _ in range(10):
                print("cleaning")
                time.sleep(0.03)
            Path("cleaned").touch()
    """)
    shell = jobs.spawn("bash", "-c", '"$0" -n 1 "$1" | cat', SCRIPTS / "phoenix-run", program)
    shell.wait_for("ready")
    shell.press_ctrl_c()
    shell.wait()
    assert (jobs.folder / "cleaned").exists()


STUBBORN = """
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
try:
    print("ready")
    time.sleep(200)
finally:
    print("unwinding")
    time.sleep(200)
"""


@pytest.mark.parametrize("presses", [pytest.param(1, marks=slow), 2])
def test_the_time_to_clean_up_is_bounded(jobs, presses):
    launcher = jobs.start("-n", 1, jobs.program(STUBBORN))
    launcher.wait_for("ready")
    launcher.press_ctrl_c()
    launcher.wait_for("handled")
    if presses == 2:
        launcher.press_ctrl_c()
    assert (launcher.wait(), "unwinding" in launcher.stdout) == (130, presses == 1)


@slow
@pytest.mark.parametrize(
    ("stream", "number", "status"),
    [("stdout", signal.SIGTERM, 75), ("stdout", signal.SIGINT, 130), ("stderr", signal.SIGHUP, 75)],
)
def test_a_stalled_reader_does_not_block_signals(jobs, two_peers, stream, number, status):
    program = jobs.program(f"""
        async def main():
            while True:
                await phoenix.gather(lambda vps: print("x" * 50_000, file=sys.{stream}))
        phoenix.run(main)
    """)
    read_end, write_end = os.pipe()
    argv = [SCRIPTS / "phoenix-run", *map(str, two_peers), program]
    with open(jobs.folder / "other", "w") as other, open(read_end), open(write_end, "w"):
        streams = {"stdin": subprocess.DEVNULL, "stdout": other, "stderr": other, stream: write_end}
        launcher = subprocess.Popen(argv, env=jobs.env, cwd=jobs.folder, **streams)
        try:
            wait_until(lambda: not select.select([], [write_end], [], 0)[1], "a full pipe")
            launcher.send_signal(number)
            assert launcher.wait(PATIENCE_S) == status
        finally:
            launcher.kill()
    said = (jobs.folder / "other").read_text()
    assert ("of stdout, which was not being read" in said) == (stream == "stdout"), said


@pytest.mark.parametrize("closing", [">&-", "<&- >&- 2>&-"])
def test_closed_streams_are_like_dev_null(jobs, closing):
    program = jobs.program("""
        async def main():
            print(sys.stdin.read(), "lost")
            await phoenix.once(phoenix.log, "logged")
            await phoenix.once(Path("done").touch)
        phoenix.run(main)
    """)
    script = f'exec "$0" -n 2 "$1" {closing}'
    shell = jobs.spawn("sh", "-c", script, SCRIPTS / "phoenix-run", program)
    assert (shell.wait(), (jobs.folder / "done").exists()) == (0, True), shell
