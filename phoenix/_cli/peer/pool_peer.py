"""Runs a peer of a pool job: an mpi4py script under --recover whose only parallelism is a pool.

As ranks, the workers could only all start again after a crash. So the job is a cluster instead.
"""

from dataclasses import replace

from phoenix._cli.launcher.launch_config import LaunchConfig
from phoenix._cli.launcher.script import Script
from phoenix._cli.peer.resumable_peer import status_of_job
from phoenix._cli.peer.script_runner import run_as_main
from phoenix._runtime.launch_settings import Launch

_RUNNER = ("mpi4py.futures",)
_POOLS = rb"\bMPI(Pool|Comm)Executor\b|\bmpi4py\.util(\.| +import .*\b)pool\b"
# If this misses a script's communication, the call raises an error that says to give --ranks.
_COMMUNICATION = (
    rb"(?i)\bget_comm_workers\b|(comm|world)\w*\.i?"
    rb"([bsr]?send|recv|probe|bcast|barrier|gather|scatter|reduce|all|split|dup|create)"
)


def is_pool_job(config: LaunchConfig) -> bool:
    """Whether the job is a pool job. A joiner whose script has a pool asks the job."""
    options, script = config.options, config.script
    if not (_has_runner(script) or script.mentions(_POOLS)):
        return False
    if config.founder_id is None:
        return "cluster" in (status_of_job(config) or ())
    if not (options.mpi4py and options.recover) or options.checkpoint_dir or options.ranks:
        return False
    return not script.mentions(_COMMUNICATION)


def serve_pool(config: LaunchConfig, launch: Launch) -> None:
    from phoenix.mpi._startup import mpi4py_alias

    launch.is_cluster = launch.checkpoints_between_runs = launch.mpi4py = True
    mpi4py_alias.install()  # a joiner need not give --mpi4py
    from phoenix.mpi.futures._pool_job import PoolJob

    script = config.script
    has_runner = _has_runner(script)
    all_run_script = not has_runner and script.mentions(rb"\bMPICommExecutor\b")
    contact = {
        "token": launch.token,
        "addresses": config.contact.addresses,
        "tls": launch.tls,
        "dead_after_s": launch.dead_after_s,
    }
    # Without either, the script expects to be alone in its world, and to spawn its workers.
    job = PoolJob(
        launch, contact, is_world=has_runner or all_run_script, all_run_script=all_run_script
    )
    if not (all_run_script or job.is_master):
        config = replace(config, script=replace(script, runner=_RUNNER))  # which only waits
    job.run(lambda: run_as_main(config, launch.say))


def _has_runner(script: Script) -> bool:
    """Whether the script was started with `-m mpi4py.futures`."""
    return script.runner[:1] == _RUNNER
