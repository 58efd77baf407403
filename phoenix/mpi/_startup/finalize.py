"""What Finalize does: waits for every rank, and checks that nothing was left undone."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from phoenix._comm import collectives
from phoenix._comm.collectives.channel import Summary, audit
from phoenix.errors import MismatchError
from phoenix.mpi._engine.context import open_context
from phoenix.mpi._engine.engine import Engine
from phoenix.mpi._engine.runner import Collective
from phoenix.mpi._objects.errors import ERR_NOT_SAME, MPIError


class _Farewell(Collective):
    def why(self) -> str:
        return super().why().partition(" in collective")[0]


def exchange(engine: Engine, warn: Callable[[str], None]) -> None:
    context = open_context(engine, "farewell", range(engine.size))
    with engine.lock:
        ledgers = {
            each.number: (each.rank, each.roll.ledger.summary())
            for each in engine.contexts.values()
            if each.members and each is not context and not each.roll.failures
        }
    everybody: list[dict[int, Any]] = _Farewell(context).run(
        lambda channel: collectives.allgather(channel, ledgers, "auto", None)
    )
    by_context: defaultdict[int, dict[int, Summary]] = defaultdict(dict)
    for theirs in everybody:
        for number, (rank, summary) in theirs.items():
            by_context[number][rank] = summary
    with engine.lock:
        contexts = list(engine.contexts.values())
        unread = engine.count_unmatched()
    if unread:
        counted = "1 message" if unread == 1 else f"{unread} messages"
        warn(f"warning: rank {engine.rank} never received {counted}")
    for each in contexts:
        if each.roll.stray is not None:
            raise MPIError(ERR_NOT_SAME, each.roll.stray[1])
    try:
        for summaries in by_context.values():
            audit(summaries)
    except MismatchError as error:
        raise MPIError(ERR_NOT_SAME, str(error)) from None
