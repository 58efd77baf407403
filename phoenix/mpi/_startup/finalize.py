"""The collective part of `Finalize`: waits for all ranks, and checks that nothing is left over."""

from collections.abc import Callable

from phoenix._comm import collectives
from phoenix._comm.blocking.collective import CollectiveRequest
from phoenix._comm.blocking.driver import BlockingDriver
from phoenix._comm.endpoint import audit_collectives
from phoenix.errors import MismatchError
from phoenix.mpi._objects.errors import ERR_NOT_SAME, MPIError


class _FinalAllgather(CollectiveRequest):
    """A collective that a deadlock report does not name, since the program never called it."""

    def why(self) -> str:
        return super().why().partition(" in collective")[0]


def check_with_all_ranks(driver: BlockingDriver, warn: Callable[[str], None]) -> None:
    """Warn of messages that were never received, and raise if ranks disagreed on a collective."""
    endpoint, failures = driver.endpoint, driver.failures
    context = driver.open("finalize", range(driver.size))
    with driver.lock:
        # Where a collective has failed, the program has had its error, and logs may well differ.
        summaries = {
            id: summary
            for id, summary in endpoint.summaries().items()
            if endpoint.contexts[id].members and id != context.id and id not in failures.failed
        }
    everybody = _FinalAllgather(context).run(
        lambda channel: collectives.allgather(channel, summaries, "auto", None)
    )
    with driver.lock:
        unraised = [failures.unraised[id] for id in endpoint.contexts if id in failures.unraised]
        unread = endpoint.count_unexpected()
    if unread:
        counted = "1 message" if unread == 1 else f"{unread} messages"
        warn(f"warning: rank {driver.rank} never received {counted}")
    if unraised:
        raise MPIError(ERR_NOT_SAME, unraised[0][1])
    try:
        audit_collectives(everybody)
    except MismatchError as error:
        raise MPIError(ERR_NOT_SAME, str(error)) from None
