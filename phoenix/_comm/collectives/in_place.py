"""Finds the parts of `out` that can be posted, for a result that has one item from each rank."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from phoenix._comm.collectives.channel import Channel


def item_places(channel: Channel, out: Any, own: Any, *inputs: Any) -> list[NDArray[Any]]:
    """Return the part of `out` that each rank's item fills, if all are like this rank's `own`.

    The list is empty if those parts cannot be posted. They cannot if writing to another rank's part
    could change `own` or any of the other `inputs`.
    """
    size = channel.size
    if not channel.can_post(out) or any(type(each) is not np.ndarray for each in (own, *inputs)):
        return []
    if out.shape == (size, *own.shape):
        places = [out[rank, ...] for rank in range(size)]
    elif own.ndim and out.shape == (size * len(own), *own.shape[1:]):
        places = np.split(out, size)
    else:
        return []
    if np.may_share_memory(own, out) and not is_same_view(own, places[channel.rank]):
        return []
    is_free = not any(np.may_share_memory(each, out) for each in inputs)
    return places if is_free and channel.can_post(places[0]) else []


def is_same_view(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Whether two arrays have the same elements at the same addresses."""
    return bool(one.__array_interface__ == other.__array_interface__)
