"""Recognizes a process that mpiexec or multiprocessing has started, in place of phoenix-run."""

import os
import sys


def is_importing_for_worker() -> bool:
    """Whether a worker that spawn or forkserver started is importing its parent's program."""
    process = sys.modules.get("multiprocessing.process")
    return process is not None and getattr(process.current_process(), "_inheriting", False)


def mpiexec_warning() -> str | None:
    """Return a warning if mpiexec has started several processes. Only one of them gets it."""
    # A copy has only the variables that are really set, and not those that a rank answers for.
    variables = dict(os.environ)
    # Open MPI sets the first pair of variables. MPICH and Intel MPI set the second.
    for prefix in ("OMPI_COMM_WORLD", "PMI"):
        if (size := variables.get(f"{prefix}_SIZE", "")).isdecimal():
            is_warned = int(size) > 1 and variables.get(f"{prefix}_RANK", "0") == "0"
            break
    else:  # PMIx gives no size, but a rank 1 shows that there are several
        size, is_warned = "N", variables.get("PMIX_RANK") == "1"
    if not is_warned:
        return None
    return (
        "warning: mpiexec or a similar launcher started several processes, and each runs a job of "
        f"its own; for one job, use `phoenix-run -n {size} PROGRAM` in its place"
    )


def warn_if_under_mpiexec() -> None:
    """Print that warning, in a process that is about to be a job of one peer."""
    if not is_importing_for_worker() and (warning := mpiexec_warning()):
        print(f"phoenix: {warning}", file=sys.stderr, flush=True)
