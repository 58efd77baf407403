"""`-m mpi4py.futures PROGRAM`: rank 0 runs the program, and the other ranks are its workers."""

import sys

from phoenix.mpi import MPI, run
from phoenix.mpi.futures import _workers
from phoenix.mpi.futures._rank_workers import join_as_rank

_USAGE = """\
usage: python -m mpi4py.futures <pyfile> [arg] ...
   or: python -m mpi4py.futures -m <module> [arg] ...
   or: python -m mpi4py.futures -c <string> [arg] ..."""


def main() -> None:
    words = sys.argv[1:]
    if words[:1] in (["-h"], ["--help"]):
        return print(_USAGE)
    if problem := run._problem_with_command(words):
        sys.exit(f"{problem}\n{_USAGE}")
    if (job := _workers.process.pool_job) is not None:
        return run.run_command_line(words) if job.is_master else None
    workers = _workers.process.shared = join_as_rank(MPI.COMM_WORLD, 0)
    if workers is None:
        return None
    try:
        run.run_command_line(words)
    except SystemExit as exit:
        if not exit.code:
            workers.close(wait=True)
        raise
    return workers.close(wait=True)


if __name__ == "__main__":
    main()
