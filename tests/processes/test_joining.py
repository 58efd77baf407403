"""Finding a job, and being let in or refused."""

import json
import os
import signal
import socket

import pytest

from tests.support.jobs import EXAMPLES, is_running, wait_until
from tests.support.ports import free_port
from tests.support.programs import COUNTER, finish, join, start_counter
from tests.support.tcp import has_ipv6

HOLD = {"HOLD": "1"}


@pytest.mark.slow
def test_joiners_get_shares_by_weight(jobs):
    founder = start_counter(jobs, 2)
    joiner = join(jobs, "--weight", 2, "program.py")
    jobs.wait_for_shares([0.25, 0.25, 0.5])
    finish(jobs, founder, joiner)


@pytest.mark.slow
def test_a_joiner_takes_the_program_and_its_arguments_from_the_job(jobs):
    program = jobs.program(COUNTER)
    joiner = join(jobs)
    joiner.wait_for("waiting for a job to appear")
    founder = jobs.start("-n", 1, "--job-file", jobs.job_file, program, "a b", "--flag")
    founder.wait_for("began")
    program.unlink()
    late_joiner = join(jobs)
    jobs.wait_for_members(3)
    founder.signal(signal.SIGTERM)
    assert founder.wait() == 0
    finish(jobs, founder, joiner, late_joiner)
    assert "counts agree a b --flag" in joiner.stdout + late_joiner.stdout


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1",
        pytest.param("[::1]", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6 here")),
    ],
)
def test_joining_by_address_with_a_token(jobs, host):
    token = {"PHOENIX_TOKEN": os.urandom(16).hex()}
    founder = start_counter(jobs, 1, "--listen", host, env=token)
    address = jobs.wait_for_members(1)[0]["address"]
    joiner = jobs.start("--join", address, env=token)
    peers = jobs.wait_for_members(2)
    assert all(peer["address"].startswith(f"{host}:") for peer in peers)
    jobs.phoenix("leave", 0, address, env=token)
    assert founder.wait() == 0
    assert [peer["id"] for peer in jobs.wait_for_members(1)] == [peers[1]["id"]]
    finish(jobs, founder, joiner)


@pytest.mark.slow
def test_a_given_port_is_the_first_of_several_and_advertise_names_the_host(jobs):
    port = free_port()
    # Nothing else binds this loopback address, so the next ports are free too.
    founder = start_counter(jobs, 2, "--listen", f"127.0.0.77:{port}")
    joiner = join(jobs, "--listen", "127.0.0.1", "--advertise", "localhost")
    first, second, third = (peer["address"] for peer in jobs.wait_for_members(3))
    assert (first, second) == (f"127.0.0.77:{port}", f"127.0.0.77:{port + 1}")
    assert third.startswith("localhost:")
    finish(jobs, founder, joiner)


def test_identical_commands_make_one_job(jobs):
    command = "-n", 1, "--job-file", jobs.job_file, "--min-peers", 4, jobs.program(COUNTER)
    launchers = [jobs.start(*command) for _ in range(4)]
    jobs.wait_for_members(4)
    finish(jobs, *launchers)


@pytest.mark.slow
def test_min_peers_delays_only_the_start(jobs):
    program = jobs.program(COUNTER)
    founder = jobs.start("-n", 1, "--job-file", jobs.job_file, "--min-peers", 2, program)
    founder.wait_for("starts once it has 2 peers")
    assert [peer["share"] for peer in wait_until(jobs.members, "an answer")] == [0]
    assert founder.stdout == ""
    joiner = join(jobs)
    founder.wait_for("began")
    jobs.wait_for_members(2)
    joiner.signal(signal.SIGTERM)
    assert joiner.wait() == 0
    finish(jobs, founder, joiner)


@pytest.mark.slow
def test_refused_joiners_are_told_why_and_harm_nothing(jobs):
    founder = start_counter(jobs, 1)
    address = jobs.wait_for_members(1)[0]["address"]

    other_program = jobs.run("--join", jobs.job_file, EXAMPLES / "hello.py", status=1)
    assert "hello.py" in other_program.stderr and "program.py" in other_program.stderr
    other_arguments = jobs.run("--join", jobs.job_file, "program.py", "extra", status=1)
    assert "['extra']" in other_arguments.stderr and "[]" in other_arguments.stderr
    wrong_token = jobs.run("--join", address, env={"PHOENIX_TOKEN": os.urandom(16).hex()}, status=1)
    assert "token" in wrong_token.stderr
    assert "PHOENIX_TOKEN" in jobs.run("--join", address, status=2).stderr

    jobs.wait_for_members(1)
    finish(jobs, founder)


@pytest.mark.slow
def test_a_joiner_that_cannot_be_dialled_back_is_a_member_all_the_same(jobs):
    founder = start_counter(jobs, 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        joiner = join(jobs, "--listen", "127.0.0.1", "--advertise", address)
        assert jobs.wait_for_members(2)[1]["address"] == address
        finish(jobs, founder, joiner)


@pytest.mark.parametrize("mishap", ["raise OSError('no disk')", "os._exit(9)"])
@pytest.mark.slow
def test_a_joiner_that_fails_while_it_replays_harms_nothing(jobs, mishap):
    founder, joiner = start_counter(jobs, 1), join(jobs, env={"MISHAP": mishap})
    assert joiner.wait() != 0
    assert "no disk" in joiner.stderr or "status 9" in joiner.stderr
    finish(jobs, founder)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, 137), (signal.SIGTERM, 0)])
@pytest.mark.slow
def test_a_joiner_is_killed_before_it_is_a_member(jobs, number, status):
    founder, joiner = start_counter(jobs, 1), join(jobs, env=HOLD)
    os.kill(int(joiner.wait_for(r"holding (\d+)")[0]), number)
    assert joiner.wait() == status
    finish(jobs, founder)


@pytest.mark.slow
def test_a_joiner_that_the_end_overtakes_exits_0(jobs):
    founder, joiner = start_counter(jobs, 1), join(jobs, env=HOLD)
    joiner.wait_for("holding")
    finish(jobs, founder)
    (jobs.folder / "release").touch()
    assert joiner.wait() == 0
    assert "ended" in joiner.stderr
    assert "already finished" in jobs.run("--join", jobs.job_file).stderr


@pytest.mark.slow
def test_joiners_arrive_just_as_the_job_ends(jobs):
    founder, joiner = start_counter(jobs, 2), join(jobs, "-n", 2, env=HOLD)
    joiner.wait_for("holding", 2)
    (jobs.folder / "release").touch()
    finish(jobs, founder, joiner)


@pytest.mark.slow
def test_a_finished_job_runs_again_unless_told_not_to(jobs):
    command = "-n", 1, "--job-file", jobs.job_file, EXAMPLES / "hello.py"
    assert "hello" in jobs.run("--no-rerun", *command).stdout
    skipped = jobs.run("--no-rerun", *command)
    assert (skipped.stdout, "already finished" in skipped.stderr) == ("", True)
    assert "hello" in jobs.run(*command).stdout
    assert "hello" in jobs.run("--no-rerun", *command, "other", "arguments").stdout


@pytest.mark.slow
def test_the_file_of_a_killed_job_is_taken_over(jobs):
    victim = start_counter(jobs, 1)
    [pid] = victim.peer_pids()
    victim.kill()
    wait_until(lambda: not is_running(pid), "the peer to die")
    killed = json.loads(jobs.job_file.read_text())
    joiner = join(jobs)
    joiner.wait_for("nothing answers at")
    founder = start_counter(jobs, 1, "--no-rerun")
    assert json.loads(jobs.job_file.read_text())["token"] != killed["token"]
    finish(jobs, founder, joiner)


def test_a_launcher_that_waits_for_a_job_leaves_on_sigterm(jobs):
    joiner = join(jobs)
    joiner.wait_for("waiting for a job")
    joiner.signal(signal.SIGTERM)
    assert joiner.wait() == 0


def test_a_mistyped_job_file_is_not_overwritten(jobs):
    program = jobs.program("pass")
    before = program.read_text()
    assert "is not a job file" in jobs.run("--job-file", program, program, status=2).stderr
    assert program.read_text() == before
    unwritable = jobs.run("--job-file", "absent/job.json", program, status=2)
    assert "cannot write the job file" in unwritable.stderr
