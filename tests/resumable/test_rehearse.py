"""`phoenix rehearse`: what it reports, what it catches, and that it leaves real files alone."""

import re
import textwrap

import pytest

LIBRARY = """
    calls = 0

    def noise():
        global calls
        calls += 1
        return calls % 7
"""
PROGRAM = """
    import logging, shutil, sys, threading, time
    from pathlib import Path
    import numpy as np
    from mpi4py import MPI
    import installed

    comm, lock = MPI.COMM_WORLD, threading.Lock()
    u = np.full(2**17, float(Path("input.txt").read_text()))
    if comm.rank == 0:
        shutil.rmtree("out")
        Path("out").mkdir()
        logging.basicConfig(filename="out/log", format="%(asctime)s %(msecs)f", level="INFO")
    for step in range(1000):
        began = time.perf_counter()
        u += comm.allreduce(step) + (installed.noise() if sys.argv[1] == "variable" else 0)
        logging.info("step")
        if comm.rank == 0 and sys.argv[1] == "file":
            print(installed.noise(), file=open("out/noise.txt", "a"))
        time.sleep(float(sys.argv[2]))
"""


def rehearse(jobs, *arguments, status, source=PROGRAM):
    """Rehearse a program in a folder of its own, so that `installed` counts as a library."""
    for folder in ("source", "site-packages", "out"):
        (jobs.folder / folder).mkdir()
    (jobs.folder / "site-packages/installed.py").write_text(textwrap.dedent(LIBRARY))
    (jobs.folder / "source/solver.py").write_text(textwrap.dedent(source).lstrip())
    (jobs.folder / "input.txt").write_text("3")
    (jobs.folder / "out/results.txt").write_text("a month's work")
    jobs.env["PYTHONPATH"] = str(jobs.folder / "site-packages")
    before = sorted(jobs.folder.rglob("*.*"))
    command = jobs.phoenix("rehearse", "-n", 2, "source/solver.py", *arguments, status=status)
    assert [path for path in sorted(jobs.folder.rglob("*.*")) if path.suffix != ".pyc"] == before
    assert (jobs.folder / "out/results.txt").read_text() == "a month's work"
    assert "is real" in command.stderr.splitlines()[0]
    return command


@pytest.mark.slow
def test_it_says_what_is_saved_and_that_a_restore_is_exact(jobs):
    output = rehearse(jobs, "nothing", 0.01, status=0).stdout
    assert "in the loop at solver.py, line 13" in output
    assert "1 MiB  u (solver.py)" in output
    assert "Rebuilt by running the set-up again: lock." in output
    assert "the same variables and files" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "difference"),
    [("variable", "u (solver.py) on rank 0"), ("file", "the file out/noise.txt")],
)
def test_it_names_the_first_difference_that_a_librarys_state_makes(hidden, difference, jobs):
    source = PROGRAM.replace("installed.noise()", "installed.noise() + installed.calls")
    command = rehearse(jobs, hidden, 0.01, status=1, source=source)
    assert f"the first difference is in {difference}" in command.stderr
    assert all(cause in command.stderr for cause in ("wildcards", "file pointer", "util.sync"))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["MPI.File.Delete('restart.bin')", "u.tofile('restart.bin')"])
def test_set_up_reads_a_large_restart_file_that_the_loop_changes(change, jobs):
    (jobs.folder / "restart.bin").write_bytes(bytes(2 << 20))
    source = f"""
        import time
        import numpy as np
        from mpi4py import MPI

        u = np.ones(2**18)
        file = MPI.File.Open(MPI.COMM_WORLD, "restart.bin")
        file.Read_at_all(0, u)
        file.Close()
        assert not u.any()
        for step in range(1000):
            u += MPI.COMM_WORLD.allreduce(1)
            if step == 0 and MPI.COMM_WORLD.rank == 0:
                {change}
            time.sleep(0.01)
    """
    assert "has changed" not in rehearse(jobs, status=0, source=source).stderr
    assert (jobs.folder / "restart.bin").read_bytes() == bytes(2 << 20)


@pytest.mark.slow
def test_it_warns_of_each_command_in_a_loop_even_if_that_fails(jobs):
    source = """
        import os, subprocess
        from mpi4py import MPI

        os.system("true")
        for step in range(1000):
            if MPI.COMM_WORLD.rank == 0:
                open("frame.txt", "w").close()
                for _ in range(2): os.system("true")
                subprocess.Popen(["true"]).wait()
                subprocess.run(["test", "-e", "frame.txt"], check=True)
            MPI.COMM_WORLD.Barrier()
    """
    errors = rehearse(jobs, status=1, source=source).stderr
    warning = r"line (\d+), runs a command, which cannot see .* scratch folder.* not undo it"
    assert re.findall(warning, errors) == ["8", "9", "10"]


@pytest.mark.slow
def test_it_tries_the_longest_loop_if_none_is_long(jobs):
    source = PROGRAM.replace("range(1000)", "range(12)")
    command = rehearse(jobs, "variable", 0, status=1, source=source)
    assert "so the longest is tried" in command.stdout
    assert "the first difference is in u " in command.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("comment", "line"), [("", 3), ("  # phoenix: checkpoint", 4)])
def test_a_comment_picks_a_loop_that_phoenix_would_not(comment, line, jobs):
    source = f"""
        import time
        from mpi4py import MPI
        for step in range(1000):
            for part in range(10):{comment}
                time.sleep(0.001)
    """
    output = rehearse(jobs, status=0, source=source).stdout
    assert f"in the loop at solver.py, line {line}." in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        ("for step in (n for n in range(1000)): time.sleep(0.01)", "it runs over the generator"),
        ("time.sleep(0.01)", "has no loop in which a checkpoint can be taken"),
    ],
)
def test_it_fails_if_there_can_be_no_checkpoint(loop, cause, jobs):
    source = f"import time\nfrom mpi4py import MPI\n{loop}\n"
    assert cause in rehearse(jobs, status=1, source=source).stderr


@pytest.mark.slow
def test_it_finds_what_only_pyplot_holds_and_trusts_a_distribution_of_scipy(jobs):
    pytest.importorskip("matplotlib")
    source = """
        import time
        import matplotlib.pyplot as plt
        from mpi4py import MPI
        from scipy import stats

        target = stats.t(4)
        for step in range(1000):
            if step == 0:
                plt.plot([target.rvs()])
            time.sleep(0.01)
    """
    jobs.env["MPLCONFIGDIR"] = str(jobs.folder.parent / "matplotlib")
    differences = rehearse(jobs, status=1, source=source).stdout.partition("differs:")[2]
    assert "the figures of pyplot on rank 0" in differences and "target" not in differences


@pytest.mark.slow
@pytest.mark.parametrize("is_there", ["comm.Iprobe(0)", "os.path.exists('out/ready')"])
def test_a_set_up_that_polls_for_another_ranks_first_iteration_is_replayed(is_there, jobs):
    source = f"""
        import os, time
        from mpi4py import MPI

        comm = MPI.COMM_WORLD

        def is_there():
            time.sleep(0.01)
            return {is_there}

        if comm.rank == 1:
            any(iter(is_there, None))  # a `while` here could be picked for the checkpoint
            comm.recv(source=0)
        for step in range(1000):
            if comm.rank == step == 0:
                comm.send("ready", 1)
                open("out/ready", "w").close()
            time.sleep(0.01)
    """
    assert "the same variables and files" in rehearse(jobs, status=0, source=source).stdout


@pytest.mark.slow
def test_a_slow_set_up_that_has_looked_at_files_keeps_the_other_rank_at_its_first_top(jobs):
    source = """
        import os, time
        from mpi4py import MPI
        import installed

        if MPI.COMM_WORLD.rank == 1:
            assert os.path.exists("input.txt") and os.path.isdir("out")
            time.sleep(2)
        for step in range(1000):
            if step == 0:
                installed.noise()
            calls = installed.calls
            time.sleep(0.01)
    """
    output = rehearse(jobs, status=1, source=source).stdout
    assert "calls (solver.py) on rank 0" in output and "calls (solver.py) on rank 1" in output
