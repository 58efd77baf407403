"""Runs a peer of a resumable mpi4py job, which starts the script's ranks and does not run it."""

import contextlib
import signal
import sys
from typing import Any

from phoenix._api.run import run
from phoenix._cli import job_client
from phoenix._cli.launcher.launch_config import LaunchConfig
from phoenix._cli.launcher.orphans import kill_marked
from phoenix._cli.running_job import ask_any
from phoenix._cli.signals import FORWARDED_SIGNALS
from phoenix._runtime.launch_settings import Launch
from phoenix.errors import PhoenixError

# As for a peer, the collector stays off until the imports are over.
_RANK_CODE = "import gc; gc.disable(); from phoenix._cli.peer.rank_main import main; main()"


def status_of_job(config: LaunchConfig) -> dict[str, Any] | None:
    """Ask the job that this peer is about to join for its status."""
    contact = config.contact
    with contextlib.suppress(OSError, PhoenixError):  # joining will say what is wrong
        if addresses := contact.live_addresses():
            return ask_any(addresses, lambda at: job_client.status(at, contact.token))
    return None


def is_resumable(config: LaunchConfig) -> bool:
    """Whether the job is a resumable one. A joiner that may have an MPI program asks the job."""
    options = config.options
    may_use_mpi = options.mpi4py or config.script.mentions(rb"\bmpi4py\b")
    if config.founder_id is None and may_use_mpi and (status := status_of_job(config)):
        return "ranks" in status
    return options.is_resumable


def supervise_ranks(config: LaunchConfig, launch: Launch) -> None:
    from phoenix._resumable.supervision.job import ResumableJob
    from phoenix._resumable.supervision.rank_process import RankCommand

    options = config.options
    argv = [sys.executable, *options.interpreter_flags, "-u", "-P", "-c", _RANK_CODE]
    is_first = config.founder_id == 0  # which has the job's stdin
    command = RankCommand([*argv, config.script.name], config.encode(), is_first, kill_marked)
    checks_resume = is_first and options.resume
    job = ResumableJob(command, options.ranks, options.rehearsal_dir, checks_resume=checks_resume)
    launch.mpi4py, launch.observer.describe_ranks = True, job.describe_ranks
    for number in FORWARDED_SIGNALS:
        signal.signal(number, job.forward_signal)
    run(job.main)
    job.remove_undo_data()
