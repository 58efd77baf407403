"""`mpi4py.run` and `mpi4py.bench`, as commands and as modules."""

import re
import signal
import sys
import zipfile

import pytest

from phoenix._cli.launcher.script import decode_script, read_script
from phoenix.mpi import run
from tests.support import oracle

slow = pytest.mark.slow
SHOW = """\
import os, pickle, sys
import mpi4py
from mpi4py import MPI
class Own: pass
assert type(pickle.loads(pickle.dumps(Own()))) is Own
if MPI.COMM_WORLD.rank == 0:
    print(__name__, os.path.basename(sys.argv[0]), sys.argv[1:], MPI.COMM_WORLD.size)
    print(mpi4py.rc.irecv_bufsz + 1, mpi4py.rc.thread_level, MPI.Query_thread())
"""
LOOP = """\
import os, signal
from mpi4py import MPI
signal.alarm(300)
total = 0
for step in range(10**9):
    total += MPI.COMM_WORLD.allreduce(step)
    if step == 100:
        print("under way")
    if step > 50 and MPI.COMM_WORLD.bcast(os.path.isfile("stop")):
        break
print(step >= 100, total == step * (step + 1), MPI.Query_thread())
"""


def open_mpi(jobs, *words, size=2):
    launcher = oracle.MPIEXEC, *oracle.MPIEXEC_FLAGS, "-n", size, sys.executable
    job = jobs.spawn(*launcher, *words)
    job.wait()
    return job


@pytest.fixture
def programs(jobs):
    (jobs.folder / "folder").mkdir()
    (jobs.folder / "folder/__main__.py").write_text(SHOW)
    (jobs.folder / "show.py").write_text(SHOW)
    with zipfile.ZipFile(jobs.folder / "archive.zip", "w") as archive:
        archive.writestr("__main__.py", SHOW)


def test_options_are_set_before_the_script_runs(jobs, programs):
    words = "-m mpi4py -rc thread_level=funneled,irecv_bufsz=9 show.py -rc"
    job = jobs.run("--mpi4py", "-n", 2, *words.split())
    assert job.stdout == "__main__ show.py ['-rc'] 2\n10 funneled 1\n"


@slow
@oracle.needs_open_mpi
@pytest.mark.parametrize(
    "words",
    [
        ["mpi4py.run", "show.py", "a", "--version"],
        ["mpi4py", "--rc=threads=False", "-rc", "irecv_bufsz=3", "-m", "show", "a"],
        ["mpi4py", "-c", SHOW, "a"],
        ["mpi4py", "folder", "a"],
        ["mpi4py", "archive.zip"],
    ],
    ids=["script", "module", "command", "folder", "zip"],
)
def test_each_kind_of_program_runs_as_under_mpi4py(jobs, programs, words):
    theirs, ours = open_mpi(jobs, "-m", *words), jobs.run("--mpi4py", "-n", 2, "-m", *words)
    assert theirs.status == 0 and ours.stdout == theirs.stdout != "", theirs


@slow
def test_a_program_may_come_on_stdin(jobs):
    job = jobs.run("--mpi4py", "-n", 1, "-m", "mpi4py", "-", "a", stdin=SHOW)
    assert job.stdout.startswith("__main__ - ['a'] 1\n")


@slow
@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ("--version", 0, "mpi4py 4."),
        ("--prefix", 0, "phoenix/mpi"),
        ("--mpi-library", 0, "MPI.py"),
        ("--mpi-std-version", 0, "MPI "),
        ("--mpi-lib-version", 0, "Phoenix "),
        ("-h", 0, "-rc <key=value,...>"),
        ("", 1, "give a script"),
        ("-x", 1, "unknown option -x"),
        ("-c", 1, "-c needs an argument"),
        ("-rc", 1, "-rc needs an argument"),
        ("-rc threads show.py", 1, "-rc takes key=value"),
        ("-rc colour=red show.py", 1, "no option 'colour'"),
        ("-rc threads=0 missing.py", 2, "cannot read the program missing.py"),
    ],
)
def test_inquiries_and_mistakes(jobs, programs, words, status, text):
    job = jobs.run("--mpi4py", "-n", 1, "-m", "mpi4py", *words.split(), status=status)
    assert text in (job.stderr if status else job.stdout)


def test_a_command_line_without_a_program_is_an_error():
    with pytest.raises(ValueError, match="give a script"):
        run.run_command_line([])


@pytest.mark.parametrize("runner", ["mpi4py.run -rc threads=0", "mpi4py.futures"])
def test_the_launcher_holds_the_program_that_a_runner_names(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.py").write_text("import own")
    (tmp_path / "own.py").write_text("")
    script = read_script(["-m", *runner.split(), "p.py", "a"])
    assert (script.files.keys(), script.command) == ({"p.py", "own.py"}, ["p.py", "a"])
    assert script.label == f"-m {runner} p.py"
    assert decode_script(script.to_json()) == script
    assert not script.program.matches(read_script(["p.py", "a"]).program)


@slow
def test_a_script_that_follows_options_is_resumable(jobs):
    (jobs.folder / "loop.py").write_text(LOOP)
    flags = "--mpi4py", "-n", 2, "--checkpoint-dir", "saved"
    command = "-m", "mpi4py", "-rc", "threads=False", "loop.py"
    first = jobs.start(*flags, *command)
    first.wait_for("under way", 2)
    first.signal(signal.SIGTERM)
    assert first.wait() == 75, first
    (jobs.folder / "stop").touch()
    # A run that began again would stop at step 51.
    assert jobs.run(*flags, "--resume", *command).stdout == "True True 0\n" * 2


@slow
@pytest.mark.parametrize(
    ("argument", "then", "status"),
    [
        ("5", "pass", 5),
        ("5", "raise ValueError('no good')", 5),
        ("SystemExit(4)", "pass", 4),
        ("KeyboardInterrupt()", "pass", 130),
        ("ValueError()", "pass", 1),
        ("5", "set_abort_status(None); comm.send(0, 0)", 0),
        ("5", "comm.send(0, 0); MPI.Finalize()", 0),
    ],
)
def test_an_abort_status_ends_the_ranks_that_still_wait(jobs, argument, then, status):
    program = jobs.program(f"""
        from mpi4py import MPI
        from mpi4py.run import set_abort_status
        comm = MPI.COMM_WORLD
        if comm.rank == 0:
            comm.recv()
        else:
            set_abort_status({argument})
            {then}
    """)
    job = jobs.run("--mpi4py", "-n", 2, program, status=status)
    assert ("set_abort_status" in job.stderr) == bool(status)
    assert ("ValueError: no good" in job.stderr) == ("raise" in then)


@slow
def test_a_module_that_mpi4py_lacks_is_not_found(jobs):
    job = jobs.run("--mpi4py", "-n", 1, "-m", "mpi4py.missing", status=1)
    assert "No module named mpi4py.missing" in job.stderr


BENCHMARKS = """\
from mpi4py import MPI, bench
comm = MPI.COMM_WORLD
def run(name, words):
    result = getattr(bench, name)(comm, words.split())
    if comm.rank == 0:
        sizes = [row[0] for row in result if row[1] > 0] if type(result) is list else type(result)
        print(name, sizes, flush=True)
run("ringtest", "-n 100 -s 1 -l 3")
run("ringtest", "-q")
run("pingpong", "-m 3 -n 40 -l 7 --large-size 8 --loop-large 5 --huge-size 16 --loop-huge 2")
run("pingpong", "-n 2 -l 3 -p -a none --protocol 4 --no-stats")
run("pingpong", "-m 1024 -n 1024 -l 3 -o --threshold 16 --no-header")
run("futures", "-e thread -w 2 -t 3 -n 2 -l 2 -a array")
"""


def without_times(output):
    """Replace the figures that were measured, and keep those that were counted."""
    output = re.sub(r"(?m)^( +\d+) +[\d.]+", r"\1 RATE", output)
    return re.sub(r"\d\.\d+e[-+]\d+(?= ±| +\d+\n)|(?<== )\S+(?= seconds)", "TIME", output)


@slow
@oracle.needs_open_mpi
@pytest.mark.parametrize("size", [1, 3])
def test_benchmarks_print_and_return_what_mpi4pys_do(jobs, size):
    (jobs.folder / "benchmarks.py").write_text(BENCHMARKS)
    theirs = open_mpi(jobs, "benchmarks.py", size=size)
    ours = jobs.run("--mpi4py", "-n", size, "benchmarks.py")
    assert theirs.status == 0 and without_times(ours.stdout) == without_times(theirs.stdout), theirs


@slow
def test_each_rank_says_hello_in_turn(jobs):
    job = jobs.run("--mpi4py", "-n", 3, "-m", "mpi4py.bench", "--no-threads", "helloworld")
    assert re.findall(r"Hello, World! I am process (\d) of 3 on \S+\.\n", job.stdout) == list("012")


@slow
@pytest.mark.parametrize(
    ("words", "text"),
    [("jog", "invalid choice"), ("pingpong -l 0", "at least 1"), ("pingpong -a cupy", "GPU")],
)
def test_a_benchmark_refuses_bad_options(jobs, words, text):
    job = jobs.run("--mpi4py", "-n", 1, "-m", "mpi4py.bench", *words.split(), status=2)
    assert text in job.stderr


@slow
def test_the_benchmark_of_futures_runs_on_the_other_ranks(jobs):
    words = "-m mpi4py.futures -m mpi4py.bench futures -n 2 -t 3 -l 2 --no-stats"
    job = jobs.run("--mpi4py", "-n", 3, *words.split())
    assert without_times(job.stdout).splitlines() == [
        "# MPIPoolExecutor - 2 workers, 3 tasks/worker",
        "# Size [B]  Tasks/s",
        "         1 RATE",
        "         2 RATE",
    ]
