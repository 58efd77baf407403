import json
import shutil
from pathlib import Path

import pytest

from tests.docker.stack import exit_statuses, status_in, wait_for_a_checkpoint, wait_for_members
from tests.support.checkout import output_of
from tests.support.jobs import wait_until
from tests.support.oracle import needs_open_mpi
from tests.support.ring_job import RingJob

# The first test may have to make the base image.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


class Rounds:
    """Runs rounds.py, from a folder of the host's."""

    def __init__(self, stack, folder):
        self._folder = folder
        folder.chmod(0o777)
        Path(shutil.copy(Path(__file__).with_name("rounds.py"), folder)).chmod(0o644)
        stack.env |= {"DATA": str(folder), "PROGRAM": "data/rounds.py --label 'two words'"}

    def notes(self):
        path = self._folder / "notes"
        return path.read_text().splitlines() if path.exists() else []

    def wait_for_another(self):
        seen = len(self.notes())
        wait_until(lambda: len(self.notes()) > seen + 1, "another solved system")

    def stop(self):
        (self._folder / "stop").touch()

    def assert_ran_once(self):
        first, *solved, last = self.notes()
        assert (first, last) == ("started with ['--label', 'two words']", "finished")
        assert solved == [f"solved {number}" for number in range(len(solved))]


@pytest.fixture
def rounds(stack, tmp_path):
    return Rounds(stack, tmp_path)


def read_in(container, path):
    return output_of("docker", "exec", container, "cat", path)


def test_up_runs_the_lu_once_and_every_container_exits_0(stack):
    stack.compose("up", "--scale", "peer=3")
    assert exit_statuses(stack.containers()) == [0, 0, 0]
    assert stack.logs().count("PASSED") == 1


def test_min_peers_starts_the_lu_on_all_containers(stack):
    stack.env |= {"PROGRAM": "examples/lu.py --size 1000 --json", "PHOENIX_MIN_PEERS": "4"}
    assert exit_statuses(stack.scale(4)) == [0] * 4
    (result,) = [json.loads(line) for line in stack.logs().splitlines() if line.startswith("{")]
    assert (result["n"], result["peers"], result["passed"]) == (1000, 4, True)


def test_a_users_program_has_its_modules_and_requirements(stack):
    stack.env |= {"PROGRAM": "train.py", "PHOENIX_MIN_PEERS": "2"}
    assert exit_statuses(stack.scale(2)) == [0, 0]
    assert stack.logs().count("['hello', 'hello']") == 1
    listed = output_of("docker", "run", "--rm", "--entrypoint=ls", stack.image, "-A").split()
    assert "train.py" in listed and ".env" not in listed


def test_the_image_has_the_extension_and_no_compiler(stack):
    code = "import shutil, phoenix._native._datapath; print(*map(shutil.which, ['cc', 'gcc']))"
    found = output_of("docker", "run", "--rm", "--entrypoint=python", stack.image, "-c", code)
    assert found.split() == ["None", "None"]


def test_a_job_is_scaled_up_and_down_and_ends_without_its_first_containers(stack, rounds, jobs):
    first = stack.scale(2)
    wait_for_members(first)
    rounds.wait_for_another()

    five = stack.scale(5)
    wait_for_members(five)
    rounds.wait_for_another()

    # Compose removes the containers that it scales away, so their statuses are awaited beforehand.
    waits = {container: jobs.spawn("docker", "wait", container) for container in five}
    three = stack.scale(3)
    for container in set(five) - set(three):
        assert waits[container].wait_for(r"^\d+$") == ["0"]
    wait_for_members(three)
    rounds.wait_for_another()

    output_of("docker", "stop", *first)
    assert exit_statuses(first) == [0, 0]
    (last,) = set(three) - set(first)
    wait_for_members([last])
    rounds.wait_for_another()

    rounds.stop()
    assert exit_statuses([last]) == [0]
    rounds.assert_ran_once()


def test_a_restarted_container_drains_as_pid_1_and_joins_again(stack, rounds):
    (founder,) = stack.scale(1)
    wait_for_members([founder])
    assert "phoenix-run" in read_in(founder, "/proc/1/cmdline")
    assert "Uid:\t1000\t1000" in read_in(founder, "/proc/1/status")
    both = stack.scale(2)
    wait_for_members(both)

    output_of("docker", "restart", founder)
    wait_for_members(both)
    rounds.stop()
    assert exit_statuses(both) == [0, 0]
    rounds.assert_ran_once()


def test_late_and_restarted_containers_start_no_second_job(stack, rounds):
    rounds.stop()
    (founder,) = stack.scale(1)
    assert exit_statuses([founder]) == [0]

    output_of("docker", "restart", founder)
    assert exit_statuses([founder]) == [0]
    assert exit_statuses(stack.scale(3)) == [0, 0, 0]
    assert "already finished" in stack.logs()
    rounds.assert_ran_once()

    stack.compose("down", "--volumes")
    assert exit_statuses(stack.scale(1)) == [0]
    assert rounds.notes().count("finished") == 2


def test_stopping_every_container_stops_the_job_and_the_next_has_a_new_token(stack, rounds):
    tokens = set()
    for _ in range(2):
        containers = stack.scale(2)
        wait_for_members(containers)
        tokens.add(json.loads(read_in(containers[0], "/job/job.json"))["token"])
        stack.compose("stop")
        assert sorted(exit_statuses(containers)) in ([0, 75], [75, 75])
    assert len(tokens) == 2
    assert not any(token in stack.logs() for token in tokens)


def test_a_killed_container_ends_the_job_and_the_next_up_starts_afresh(stack, rounds):
    containers = stack.scale(2)
    wait_for_members(containers)
    output_of("docker", "kill", containers[0])
    assert all(exit_statuses(containers))

    rounds.stop()
    assert exit_statuses(stack.scale(2)) == [0, 0]
    assert rounds.notes().count("finished") == 1


def test_with_recover_the_job_outlives_docker_kill_of_its_first_containers(stack, rounds):
    stack.env["PROGRAM"] = f"--recover --checkpoint-every 1 {stack.env['PROGRAM']}"
    (founder,) = stack.scale(1)
    wait_for_members([founder])
    living = [founder, *(set(stack.scale(3)) - {founder})]
    while len(living) > 1:
        wait_for_members(living)
        wait_for_a_checkpoint(living[0])
        killed = living.pop(0)
        output_of("docker", "kill", killed)
        assert exit_statuses([killed]) == [137]
        rounds.wait_for_another()

    rounds.stop()
    assert exit_statuses(living) == [0]
    notes = rounds.notes()  # a recovery may repeat some
    assert (sum(note.startswith("started") for note in notes), notes[-1]) == (1, "finished")


@needs_open_mpi
def test_an_mpi4py_job_is_scaled_killed_stopped_and_resumed_by_variables_alone(stack, tmp_path):
    def run_on(*containers):
        ring.status = lambda: status_in(containers[0])
        ring.wait_for_hosts(*(container[:12] for container in containers))

    ring = RingJob(tmp_path, 3, status=None)
    tmp_path.chmod(0o777)
    ring.script.chmod(0o644)
    stack.env |= {
        "DATA": str(tmp_path),
        "PROGRAM": "data/ring.py data",
        "PHOENIX_MPI4PY": "1",
        "PHOENIX_RANKS": "3",
        "PHOENIX_RECOVER": "1",
        "PHOENIX_CHECKPOINT_EVERY": "0.5",
        "PHOENIX_CHECKPOINT_DIR": "data/checkpoints",
        "PHOENIX_RESUME": "1",
    }
    (founder,) = stack.scale(1)
    run_on(founder)
    run_on(*stack.scale(3))
    two = stack.scale(2)
    run_on(*two)

    output_of("docker", "kill", founder)
    (survivor,) = set(two) - {founder}
    run_on(survivor)
    stack.compose("stop")
    assert exit_statuses([founder, survivor]) == [137, 75]

    run_on(*stack.scale(2))
    ring.hurry()
    assert exit_statuses(two) == [0, 0]
    assert "warning" not in stack.logs()
    ring.assert_as_under_open_mpi(stack.logs())
