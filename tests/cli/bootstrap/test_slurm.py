"""Slurm's variables and the tasks' rendezvous, without Slurm. tests/clusters uses a real one."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from phoenix._cli.bootstrap import slurm
from phoenix._cli.bootstrap.jobfile import JobFile
from phoenix._cli.bootstrap.slurm import SlurmTask, current_task
from phoenix._cli.options import parse_options
from phoenix.errors import UsageError


def variables(**values):
    return {f"SLURM_{name.upper()}": str(value) for name, value in values.items()}


def test_a_batch_script_is_no_task():
    assert current_task(variables(procid=0, ntasks=4, job_id=7)) is None


@pytest.mark.parametrize(("node", "cores"), [(0, 4), (2, 4), (3, 8)])
def test_a_task_has_its_share_of_the_nodes_cores(node, cores):
    step = variables(procid=0, step_num_tasks=7, step_tasks_per_node="2(x3),1", cpus_on_node=8)
    assert current_task(step | variables(nodeid=node)).cores == cores
    assert current_task(step | variables(cpus_per_task=3)).cores == 3


def test_a_task_has_one_peer_and_a_requeue_resumes():
    words = ["--job-file", "j", "--checkpoint-dir", "d", "p.py"]
    first = parse_options(words, variables(procid=1, step_num_tasks=2))
    assert (first.peers, first.resume) == (1, False)
    assert parse_options(words, variables(restart_count=1)).resume
    assert not parse_options(["p.py"], variables(restart_count=1)).resume


def test_tasks_with_different_arguments_are_refused(jobs):
    flags = "--job-file", jobs.job_file, "--listen", "127.0.0.1", jobs.program("")
    tasks = [jobs.start(*flags, n, env=variables(procid=n, step_num_tasks=2)) for n in range(2)]
    assert [task.wait() for task in tasks] == [2, 2]
    assert all("different programs or arguments" in task.stderr for task in tasks)
    assert not jobs.job_file.exists() and not list(jobs.folder.glob(".*step*"))


class SharedFile(JobFile):
    """A job file for threads to share, since POSIX locks only exclude other processes."""

    def __init__(self, path):
        super().__init__(path)
        self._threads = threading.Lock()

    def locked(self):
        return self._threads


def meet(tmp_path, monkeypatch, decide):
    monkeypatch.setattr("phoenix._limits.GATHERING_SECONDS", 20)
    file = SharedFile(tmp_path / "job.json")
    tasks = [SlurmTask("1.0.0", number, 2, number, None, "") for number in range(2)]
    with ThreadPoolExecutor(2) as pool:
        return [
            pool.submit(slurm.rendezvous, file, task, "", [("a", task.number)], decide, print)
            for task in tasks
        ]


@pytest.mark.parametrize("error", [UsageError("bad token"), OSError(errno.EDQUOT, "over quota")])
def test_every_task_hears_why_the_last_could_not_start_the_job(tmp_path, monkeypatch, error):
    def decide(addresses):
        raise error

    for outcome in meet(tmp_path, monkeypatch, decide):
        assert str(error) in str(outcome.exception())
    assert not list(tmp_path.iterdir())


def test_a_rendezvous_file_that_nfs_replaces_under_a_reader_is_read_again(tmp_path, monkeypatch):
    read, calls = slurm._RendezvousFile.read, []

    def stale_at_the_first_poll(shared):
        calls.append(shared)
        if calls.count(shared) == 2 and shared is calls[0]:
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(shared)

    monkeypatch.setattr(slurm._RendezvousFile, "read", stale_at_the_first_poll)
    assert [each.result() for each in meet(tmp_path, monkeypatch, len)] == [(2, 0), (2, 1)]
