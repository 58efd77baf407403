"""`run_ranks`: the job-wide call that runs ranks, and checks at the end that they agreed."""

from __future__ import annotations

import operator
from collections.abc import Awaitable, Callable
from typing import Any

from phoenix import _limits
from phoenix._api import hooks
from phoenix._api.job_wide_calls import once, perform
from phoenix._api.messaging import log
from phoenix._comm.collectives import cost_model
from phoenix._comm.endpoint import audit_collectives
from phoenix._comm.groups import FEW_MEMBERS
from phoenix._ranks.rank import Rank
from phoenix._ranks.scheduler import RankScheduler
from phoenix._runtime.work import Call, Work
from phoenix._space.rank_homes import home
from phoenix._space.vpset import VpSet
from phoenix._tags import stored_as
from phoenix.errors import UsageError


@stored_as("phoenix.ranks.run:run_ranks")
@hooks.operation
async def run_ranks(
    program: type[Rank] | Callable[..., Awaitable[Any]], *args: Any, size: int
) -> list[Any]:
    """Run `size` ranks, spread over the job's peers, and return their results by rank.

    `program` is a subclass of `Rank`, whose ranks move between their steps, or an
    `async def program(comm, *args)`, whose ranks stay where they start. This is a job-wide call.
    """
    _check_program(program, args)
    size = _checked_size(size)
    [inputs] = await perform("run_ranks", (program, args, size), _CostModelInputs(size), 1)
    scheduler = RankScheduler(program, args, size, *inputs)
    reports = await perform("run_ranks", (program,), scheduler, size)
    audit_collectives(summaries for _, summaries, _ in reports)
    if lost := sum(balance for _, _, balance in reports):
        counted = (
            "1 message between ranks was" if lost == 1 else f"{lost} messages between ranks were"
        )
        await once(log, f"warning: {counted} never received")
    return [result for result, _, _ in reports]


class _CostModelInputs(Work):
    """Gives every peer the same inputs for the cost model, as the holder of vp 0 sees them.

    Ranks must choose the same algorithm for "auto", even after peers have joined or left. The
    inputs are in the result log, so a step that is replayed from a checkpoint chooses as it did
    before. The hosts are left out if there is only one, as they are in older checkpoints.

    With many ranks there is a fourth item, which lets `split` go through rank 0. A checkpoint
    without it may hold a rank in the middle of a `split` by allgather.
    """

    def __init__(self, size: int) -> None:
        self._size = size

    def begin(self, call: Call, vps: VpSet) -> None:
        if 0 not in vps:
            return
        inputs = len(call.peers), cost_model.job_parameters()
        hosts = self._hosts_of_ranks(call)
        if self._size > FEW_MEMBERS:
            call.report(0, (*inputs, hosts if any(hosts) else [], True))
        else:
            call.report(0, (*inputs, hosts) if any(hosts) else inputs)

    def _hosts_of_ranks(self, call: Call) -> list[int]:
        """Number the hosts from 0, and return that of each rank.

        The ownership map may be stale, and name a peer that has left. That can only cost time.
        """
        names, ownership = call.hosts, call.ownership
        holders = (ownership.holder(home(rank, self._size)) for rank in range(self._size))
        numbers: dict[str | None, int] = {}
        return [numbers.setdefault(names.get(peer), len(numbers)) for peer in holders]


def _check_program(program: Any, args: tuple[Any, ...]) -> None:
    if isinstance(program, type) and issubclass(program, Rank):
        if args and program.setup is Rank.setup:
            raise TypeError(
                f"{program.__qualname__} was given arguments, and has no setup for them; "
                "take them in `async def setup(self, ...)`"
            )
        names = program.transient
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise UsageError(
                f"{program.__qualname__}.transient is {names!r}; "
                'it must be a tuple of attribute names, such as ("cache",)'
            )
        methods = ("setup", "step", "finish")
        has_none = all(getattr(program, name) is getattr(Rank, name) for name in methods)
        if has_none and program is not Rank:
            raise UsageError(f"{program.__qualname__} defines none of setup, step and finish")
    elif isinstance(program, type) or not callable(program):
        raise TypeError(
            f"run_ranks takes a subclass of phoenix.Rank or an async function, not {program!r:.80}"
        )


def _checked_size(size: Any) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"size must be a whole number of ranks, not {size!r:.60}")
    if not 1 <= size <= _limits.RANKS:
        raise ValueError(f"size must be from 1 to {_limits.RANKS:,} ranks, not {size}")
    return int(operator.index(size))
