"""Words for the likely cause when MPI ranks call the same collective, but their parts do not fit.

A signature cannot show such a mistake if ranks rightly give different arguments, as they do for the
root on an intercommunicator, and for the edges of a distributed graph.
"""

from collections.abc import Sequence

_ROOTED = frozenset({"bcast", "gather", "gatherv", "scatter", "scatterv", "reduce"})


def root_advice(signature: str) -> str:
    """Return a clause on how to give the root on an intercommunicator, if the call has one."""
    if signature.partition("(")[0].lower() not in _ROOTED:
        return ""
    return (
        "; check that only the root passes MPI.ROOT, that the rest of its group pass "
        "MPI.PROC_NULL, and that the other group passes the root's rank"
    )


def explain_stray(members: Sequence[int], is_joint: bool, rank: int, source: int, call: str) -> str:
    """Explain why `rank` ended `call` without receiving a message that `source` sent in it.

    An error is never the cause, because a rank ignores what still comes for a failed collective.
    """
    sender, receiver = f"world rank {members[source]}", f"world rank {members[rank]}"
    if call.lower().startswith("neighbor_"):
        advice = (
            f"; {sender} lists that edge among its destinations more often than {receiver} lists "
            "it among its sources, and both ends must list every edge"
        )
    else:
        advice = root_advice(call) if is_joint else ""
    where = " on an intercommunicator" if is_joint else ""
    return (
        f"ranks disagree on the arguments of {call}{where}: {sender} sent a message that "
        f"{receiver} did not expect{advice}"
    )
