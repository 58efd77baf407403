"""A resumable job from the outside: how it ends, and what the commands show of it."""

import json
import os
import re
import shutil
import signal
import time

import pytest

from tests.support.jobs import is_running, wait_until

pytestmark = pytest.mark.slow

HEAD = "import os, signal, sys, time\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\n"
ENDLESS = HEAD + (
    "signal.signal(signal.SIGUSR1, lambda *_: print('signalled', comm.rank))\n"
    "print('begun')\n"
    "while True:\n"
    "    comm.Barrier()\n"
    "    time.sleep(0.01)\n"
)
RESUMABLE = "--mpi4py", "--recover", "--checkpoint-every", 0.2


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (
            "if comm.rank: 1 / 0\ncomm.Barrier()",
            1,
            r"rank 1 raised ZeroDivisionError.*program.py\", line",
        ),
        ("if comm.rank: sys.exit(7)\ncomm.Barrier()", 7, "rank 1 exited with status 7"),
        ("if comm.rank: comm.Abort(5)\ncomm.Barrier()", 5, "rank 1 called Abort with code 5"),
        ("MPI.Finalize()\nsys.exit(3)", 3, "exited with status 3"),
        ("if comm.rank: os._exit(0)\ncomm.Barrier()", 1, "rank 1 exited without"),
        ("if comm.rank: os._exit(0)", 1, "rank 1 exited without"),
        ("comm.recv()", 1, r"deadlock.*rank 0 waits in recv.*rank 1 waits in recv"),
        ("if comm.rank: comm.recv()", 1, r"deadlock.*rank 0 waits in Finalize"),
    ],
)
def test_a_program_that_fails_ends_the_job(body, status, said, jobs):
    command = jobs.run(*RESUMABLE, "-n", 2, jobs.program(HEAD + body), status=status)
    assert re.search(said, command.stderr, re.DOTALL), command


def test_a_script_that_exits_before_it_uses_mpi_succeeds(jobs):
    assert jobs.run(*RESUMABLE, "-n", 2, jobs.program("print('usage')")).stdout == "usage\n" * 2


def status_with_checkpoint(jobs):
    def ask():
        status = json.loads(jobs.phoenix("status", "--json").stdout)
        return status["checkpoint"] and status

    return wait_until(ask, "a checkpoint")


def test_the_commands_show_the_ranks_and_signals_reach_them(jobs):
    launcher = jobs.start(*RESUMABLE, "-n", 2, "--ranks", 3, jobs.program(ENDLESS))
    launcher.wait_for("begun", 3)
    status = status_with_checkpoint(jobs)
    assert type(status["checkpoint"]) is int
    assert [each["rank"] for each in status["ranks"]] == [0, 1, 2]
    assert {each["peer"] for each in status["ranks"]} == {0, 1}
    assert all(each.keys() == {"rank", "pid", "peer"} for each in status["ranks"])
    pids = [each["pid"] for each in status["ranks"]]
    assert f"rank 2 (pid {pids[2]})" in jobs.phoenix("status").stdout
    assert f"rank 2 (pid {pids[2]})" in jobs.phoenix("top", "--once").stdout
    assert re.search(r"rank 2: .*program.py\", line", jobs.phoenix("stacks").stdout, re.DOTALL)
    launcher.signal(signal.SIGUSR1)
    launcher.wait_for("signalled", 3)
    launcher.press_ctrl_c()
    assert launcher.wait() == 130
    wait_until(lambda: not any(map(is_running, pids)), "the ranks to end")


def test_without_recover_a_killed_rank_fails_the_job_and_the_world_cannot_change(jobs):
    flags = "--mpi4py", "--checkpoint-dir", "saved", "--checkpoint-every", 0.2, "-n", 1
    program = jobs.program(ENDLESS)
    launcher = jobs.start(*flags, "--ranks", 2, program)
    launcher.wait_for("begun", 2)
    os.kill(status_with_checkpoint(jobs)["ranks"][1]["pid"], signal.SIGKILL)
    assert launcher.wait() == 1
    assert "was killed by SIGKILL; with --recover" in launcher.stderr
    refused = jobs.run(*flags, "--ranks", 3, "--resume", program, status=1)
    assert "the job has 2 ranks, which cannot change" in refused.stderr


def test_a_suspended_rank_counts_as_crashed_under_evict_after(jobs):
    launcher = jobs.start(*RESUMABLE, "-n", 2, "--evict-after", 2, jobs.program(ENDLESS))
    launcher.wait_for("begun", 2)
    os.kill(status_with_checkpoint(jobs)["ranks"][1]["pid"], signal.SIGSTOP)
    wait_until(lambda: "start again from checkpoint" in launcher.stderr, "the restart")
    assert "rank 1" in launcher.stderr and "unresponsive for 2 s" in launcher.stderr


def test_the_status_counts_a_killed_rank_as_a_recovery(jobs):
    launcher = jobs.start(*RESUMABLE, "-n", 2, jobs.program(ENDLESS))
    launcher.wait_for("begun", 2)
    os.kill(status_with_checkpoint(jobs)["ranks"][1]["pid"], signal.SIGKILL)

    def recovered():
        status = json.loads(jobs.phoenix("status", "--json").stdout)
        return status["recoveries"] and status

    status = wait_until(recovered, "the recovery")
    assert status["recoveries"] == 1
    assert "SIGKILL; the ranks start again from checkpoint" in status["events"][-1]["text"]


def test_a_joiner_that_names_the_program_but_no_flag_takes_a_rank(jobs):
    program = jobs.program(ENDLESS)
    launcher = jobs.start(*RESUMABLE, "-n", 2, "--job-file", "job.json", program)
    launcher.wait_for("begun", 2)
    jobs.start("--join", "job.json", program)

    def has_joined():
        ranks = json.loads(jobs.phoenix("status", "--json", "job.json").stdout)["ranks"]
        return len(ranks) == 2 and 2 in {each["peer"] for each in ranks}

    wait_until(has_joined, "the joiner to run a rank")
    assert launcher.stdout.count("begun") == 2


def test_files_written_after_a_refused_snapshot_survive_a_restore(jobs, tmp_path):
    program = HEAD + (
        "import threading\n"
        "over = threading.Event()\n"
        "for step in range(10_000):\n"
        "    if step == 0:\n"
        "        threading.Thread(target=over.wait).start()\n"
        "    if step == 20:\n"
        "        over.set()\n"
        "        over = None\n"
        "    if step >= 60 and os.path.exists('enough'):\n"
        "        break\n"
        "    open(f'out.{step}', 'w').close()\n"
        "    print('step', step)\n"
        "    time.sleep(0.1)\n"
    )
    launcher = jobs.start(*RESUMABLE[:-1], 1, "-n", 1, jobs.program(program))
    launcher.wait_for("step 20")
    status = status_with_checkpoint(jobs)
    os.kill(status["ranks"][0]["pid"], signal.SIGKILL)
    (tmp_path / "enough").touch()
    assert launcher.wait() == 0
    assert "no checkpoint is taken" in launcher.stderr and "from checkpoint" in launcher.stderr
    assert all((tmp_path / f"out.{step}").exists() for step in range(60))


def test_a_deadlock_is_reported_while_another_rank_is_held_at_its_end(jobs):
    program = jobs.program(HEAD + "if comm.rank < 2: comm.recv(source=1 - comm.rank)")
    command = jobs.run(*RESUMABLE, "-n", 1, "--ranks", 3, program, status=1, timeout_s=15)
    assert "deadlock" in command.stderr


def test_a_crash_that_always_follows_the_loop_ends_the_job(jobs):
    body = "for step in range(10):\n    time.sleep(0.1)\ntime.sleep(1)\nos.kill(os.getpid(), 9)"
    command = jobs.run(*RESUMABLE, "-n", 1, jobs.program(HEAD + body), status=1, timeout_s=20)
    assert "crashed 3 times" in command.stderr


def test_the_status_of_a_resumed_job_names_the_checkpoint_that_it_came_from(jobs):
    flags = "--mpi4py", "--checkpoint-dir", "saved", "--checkpoint-every", 600, "-n", 1
    program = jobs.program(ENDLESS)
    launcher = jobs.start(*flags, program)
    launcher.wait_for("begun")
    launcher.signal(signal.SIGTERM)
    assert launcher.wait() == 75
    resumed = jobs.start(*flags, "--resume", program)
    wait_until(lambda: "resumed on" in resumed.stderr, "the job to resume")
    assert json.loads(jobs.phoenix("status", "--json").stdout)["checkpoint"] == 1


def test_a_rank_that_is_suspended_while_it_saves_is_evicted_too(jobs):
    body = (
        "class Trap:\n"
        "    def __del__(self):\n"  # or it is saved as its attributes, without `__reduce__`
        "        pass\n"
        "    def __reduce__(self):\n"
        "        os.kill(os.getpid(), signal.SIGSTOP)\n"
        "for step in range(1000):\n"
        "    trap = [Trap()] if step else []\n"
        "    time.sleep(0.01)\n"
    )
    launcher = jobs.start(*RESUMABLE, "-n", 1, "--evict-after", 2, jobs.program(HEAD + body))
    wait_until(lambda: "unresponsive for 2 s" in launcher.stderr, "the eviction")


def test_editing_an_input_does_not_keep_a_rank_from_restarting_where_it_ran(jobs, tmp_path):
    (tmp_path / "input").write_text("old")
    body = (
        "with open('input') as file:\n"
        "    text = file.read()\n"
        "for step in range(200):\n"
        "    if step == 150 and text == 'old' and os.system('grep -q old input') == 0:\n"
        "        os.system('echo newer > input; kill -9 $PPID')\n"
        "    time.sleep(0.01)\n"
        "print(text)"
    )
    command = jobs.run(*RESUMABLE, "-n", 1, jobs.program(HEAD + body))
    assert command.stdout == "old\n" and "start again from checkpoint" in command.stderr


def test_a_spare_peer_can_restart_the_only_rank_with_its_input(jobs):
    body = "text = input()\nprint('read', text, os.getppid())\ntime.sleep(2)\nprint('got', text)"
    program = jobs.program(HEAD + body)
    launcher = jobs.start(*RESUMABLE, "-n", 3, "--ranks", 1, program, stdin="seven\n")
    launcher.wait_for("read seven")
    time.sleep(0.5)  # for the note to reach the other peers
    os.kill(int(launcher.stdout.split()[2]), signal.SIGKILL)
    assert launcher.wait() == 0, launcher
    assert "got seven" in launcher.stdout


ON_DISK = "--mpi4py", "--checkpoint-dir", "saved", "--checkpoint-every", 0.2, "-n", 1
COUNTING = "for step in range(300):\n    print('step', step)\n    time.sleep(0.01)\n"


def stop_after_a_checkpoint(jobs, *arguments):
    launcher = jobs.start(*ON_DISK, *arguments)
    launcher.wait_for("step 50")
    launcher.signal(signal.SIGTERM)
    assert launcher.wait() == 75


def run_in(jobs, folder):
    (jobs.folder / folder).mkdir()
    jobs.folder /= folder


def test_a_copy_of_the_directory_is_not_resumed_while_the_first_exists(jobs, tmp_path):
    program = jobs.program(HEAD + COUNTING + "open('result', 'w').close()")
    run_in(jobs, "first")
    stop_after_a_checkpoint(jobs, program)
    jobs.folder = shutil.copytree(jobs.folder, tmp_path / "copy")
    refused = jobs.run(*ON_DISK, "--resume", program, status=1)
    assert f"the job began in {tmp_path / 'first'}" in refused.stderr
    shutil.rmtree(tmp_path / "first")
    assert "step 0\n" not in jobs.run(*ON_DISK, "--resume", program).stdout
    assert [*tmp_path.glob("*/result")] == [tmp_path / "copy/result"]


def test_resuming_a_job_that_has_finished_says_so(jobs, tmp_path):
    program = jobs.program(HEAD + "print('row', file=open('rows', 'a'))\n" + COUNTING)
    jobs.run(*ON_DISK, program)
    assert "has already finished" in jobs.run(*ON_DISK, "--resume", program, status=1).stderr
    assert (tmp_path / "rows").read_text() == "row\n"


def test_ranks_can_write_in_a_folder_that_one_of_them_names_after_the_time(jobs, tmp_path):
    body = (
        "folder = f'run{time.time_ns()}'\n"
        "if comm.rank == 0:\n"
        "    os.mkdir(folder)\n"
        "folder = comm.bcast(folder)\n"
        "if comm.rank == 1:\n"
        "    os.mkdir(f'{folder}/frames')\n"
        "    os.chdir(folder)\n"
        "out = open(f'{folder if comm.rank != 1 else os.curdir}/rank{comm.rank}', 'w')\n"
    )
    program = jobs.program(HEAD + body + COUNTING + "    print(step, file=out)\nout.close()")
    stop_after_a_checkpoint(jobs, "--ranks", 3, program)
    jobs.run(*ON_DISK, "--resume", program)
    [folder] = tmp_path.glob("run*")
    rows = "".join(f"{step}\n" for step in range(300))
    assert [path.read_text() for path in folder.glob("rank*")] == [rows] * 3


def test_output_stays_in_the_file_that_set_up_sent_it_to(jobs, tmp_path):
    body = "log = open('log', 'w')\nos.dup2(log.fileno(), 2)\n"
    program = jobs.program(HEAD + body + COUNTING + "    print(step, file=sys.stderr)")
    stop_after_a_checkpoint(jobs, program)
    jobs.run(*ON_DISK, "--resume", program)
    assert (tmp_path / "log").read_text().split() == [str(step) for step in range(300)]


def test_a_loop_may_use_a_temporary_file_and_directory_from_set_up(jobs):
    body = (
        "import tempfile\n"
        "folder, file = tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile('w+')\n"
        f"{COUNTING}"
        "    file.write('x')\n"
        "    open(f'{folder.name}/{step}', 'w').close()\n"
        "file.seek(0)\n"
        "print('counted', len(file.read()), len(os.listdir(folder.name)))"
    )
    program = jobs.program(HEAD + body)
    stop_after_a_checkpoint(jobs, program)
    output = jobs.run(*ON_DISK, "--resume", program).stdout
    assert "step 0\n" not in output and "counted 300 300" in output


def test_no_connection_between_ranks_holds_back_small_messages(jobs):
    """Nagle's algorithm on one end would stall a halo exchange for 40 ms at a time."""
    body = (
        "import socket, psutil\n"
        "comm.alltoall([0] * comm.size)\n"
        "for each in psutil.Process().net_connections('tcp'):\n"
        "    with socket.socket(fileno=os.dup(each.fd)) as link:\n"
        "        print('no delay:', link.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))\n"
        "comm.Barrier()"
    )
    lines = jobs.run(*RESUMABLE, "-n", 2, "--ranks", 3, jobs.program(HEAD + body)).stdout
    assert lines.count("no delay: 1") >= 6 and "no delay: 0" not in lines
