"""Checks whether a matrix fits in the job's memory, with the same answer on every peer."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from phoenix import _limits
from phoenix._api.job_wide_calls import gather
from phoenix._runtime.current import current
from phoenix._runtime.host.free_memory import free_bytes
from phoenix._space.vpset import SPACE, VpSet
from phoenix._tags import stored_as
from phoenix.linalg._default_layout import RULES
from phoenix.linalg._tiles import free_unreachable

# Smaller matrices are not worth a round of messages.
SURELY_FITS_BYTES = 16 * _limits.MIB


@dataclass(frozen=True)
class MemoryCapacity:
    """How large a matrix the job has room for."""

    spread_bytes: int  # the largest matrix that fits when it is shared out as the vps are
    whole_bytes: int  # the largest of which every peer can hold a copy
    cores: int  # how many of the peers can compute at the same time
    layout_rules: int  # the version of the rules for a default layout, when the survey was made


def refuse_over(room_bytes: int, needed_bytes: int, what: str, advice: str) -> None:
    """Raise MemoryError if `what` needs more bytes than there is room for."""
    if needed_bytes > room_bytes:
        raise MemoryError(
            f"{what} takes {needed_bytes / _limits.GIB:,.2f} GiB, and the job has room for "
            f"{room_bytes / _limits.GIB:,.2f} GiB; {advice}"
        )


class _Share(NamedTuple):
    """What a peer answers for one interval of its vps. It is stored as a plain tuple."""

    host: str
    peer: int
    vps: int
    free_bytes: int
    # The answers in a checkpoint of the first release lack these two.
    layout_rules: int = 1
    cores: int = SPACE


@stored_as("phoenix.linalg.capacity:_describe")
def _describe_share(vps: VpSet) -> tuple[str, int, int, int, int, int]:
    peer = current("a matrix")
    return os.uname().nodename, peer.me, vps.size, free_bytes(), RULES, peer.machine.most_cores()


async def survey() -> MemoryCapacity:
    """Ask every peer for its host's free memory, in a job-wide call.

    The host with the least memory for its share of the vps sets the limit.
    """
    free_unreachable()
    answers = [_Share(*answer) for answer in await gather(_describe_share)]
    vps: Counter[str] = Counter()
    for share in answers:
        vps[share.host] += share.vps
    peers = Counter({share.peer: share.host for share in answers}.values())
    cores = {share.host: min(peers[share.host], share.cores) for share in answers}
    return MemoryCapacity(
        spread_bytes=min(share.free_bytes * SPACE // vps[share.host] for share in answers),
        whole_bytes=min(share.free_bytes // peers[share.host] for share in answers),
        cores=sum(cores.values()),
        layout_rules=min(share.layout_rules for share in answers),
    )
