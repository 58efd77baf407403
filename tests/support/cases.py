"""One rank of `oracle`: `cases.py PROGRAM FOLDER`. Programs may import `attempt` from here."""

import json
import runpy
import signal
import sys
import traceback
import zlib
from pathlib import Path

import numpy as np
from mpi4py import MPI


def attempt(function, *args, **kwargs):
    """The result, or else the kind of error, with its class if it is MPI's."""
    try:
        return function(*args, **kwargs)
    except MPI.Exception as error:
        return f"raised {MPI.Get_error_string(error.Get_error_class()).split(':')[0]}"
    except Exception as error:
        # Where mpi4py raises RuntimeError, Phoenix raises this subclass of it.
        return f"raised {type(error).__name__}".replace("WrongStateError", "RuntimeError")


def plain(value):
    """A form for JSON that keeps types apart."""
    if isinstance(value, np.ndarray) and type(value) is not MPI.buffer:
        items = zlib.crc32(value.tobytes()) if value.size > 200 else repr(value.tolist())
        return f"{value.dtype}{value.shape} {items}"
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    if isinstance(value, dict):
        return {repr(key): plain(each) for key, each in value.items()}
    return repr(value)


def main(program, folder):
    signal.alarm(150)  # or a test run that is killed would leave Open MPI spinning for ever
    fence = MPI.COMM_WORLD.Dup()
    with Path(folder, f"rank{MPI.COMM_WORLD.rank}.jsonl").open("w", buffering=1) as file:
        for name, case in runpy.run_path(program).items():
            if name.startswith("case_"):
                fence.Barrier()  # or a slow rank's wildcard could match the next case's message
                try:
                    outcome = plain(case())
                except Exception:
                    outcome = {"crashed": traceback.format_exc()}
                print(json.dumps([name.removeprefix("case_"), outcome]), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
