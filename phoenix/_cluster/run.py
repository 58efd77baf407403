"""`phoenix.run`, which makes this process a peer, or starts peers and waits for their result."""

import ast
import inspect
import sys
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any, TypeVar, cast

from phoenix._api import run as process
from phoenix._runtime.current import PEER
from phoenix._started_by import is_importing_for_worker
from phoenix._tags import stored_as
from phoenix.errors import UsageError

Result = TypeVar("Result")


@stored_as("phoenix.runtime.process:run")
def run(
    main: Callable[..., Awaitable[Result]],
    *args: object,
    allow_pickle: bool = True,
    peers: int | None = None,
    **options: Any,
) -> Result:
    """Run `main(*args)` as this peer's part of the job, and return its result.

    A peer that leaves, or that the job ends without, raises SystemExit instead. Turning
    `allow_pickle` off has the effect of `--no-pickle`.

    With `peers` or any other option of `Cluster`, this process is not a peer. It starts a job, has
    that run `main`, and returns the longest-serving peer's result.
    """
    process.check_main(main)
    if PEER.get(None) is not None:
        raise UsageError("phoenix.run was called inside a running job; await the function instead")
    if is_importing_for_worker():
        _check_is_last_statement(sys._getframe(1))
        return cast(Result, None)
    if peers is None and not options:
        return process.run(main, *args, allow_pickle=allow_pickle)
    if process.has_job_waiting():
        raise UsageError(
            "phoenix.run was told to start peers, in a peer that phoenix-run has started; run the "
            "program with plain python, or leave the options out"
        )
    if not allow_pickle:
        raise UsageError("`main` reaches new peers as a pickle, so leave out allow_pickle=False")
    from phoenix._cluster.executor import run_on_new_peers  # a peer starts sooner without it

    return cast(Result, run_on_new_peers(main, args, peers, options))


def _check_is_last_statement(caller: FrameType) -> None:
    """Raise unless a worker can skip the `run` that `caller` makes, since nothing depends on it."""
    last = None
    if caller.f_code.co_name == "<module>":
        last = ast.parse("".join(inspect.findsource(caller)[0])).body[-1]
    match last:
        case ast.Expr(ast.Call(ast.Name("run") | ast.Attribute(attr="run"))):
            if last.lineno <= caller.f_lineno:
                return
    raise UsageError(
        "a worker of multiprocessing reached phoenix.run while it imported the program; put that "
        'call and what follows it under `if __name__ == "__main__":`'
    )
