"""Checks on a collective's arguments, and the handing back of its result."""

import operator
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec import memory
from phoenix._comm.collectives.algorithms import Algorithm, Algorithms
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.model import Network
from phoenix.errors import UsageError

Array: TypeAlias = NDArray[Any]
Out: TypeAlias = Array | None

_RECYCLED_BYTES = 256 * _limits.KIB


def begin(
    channel: Channel, algorithms: Algorithms, name: str, out: Out, agreed: str = "", nbytes: int = 0
) -> Algorithm:
    """Check the common arguments, and sign with those that the ranks must agree on. Gives the
    algorithm for values of `nbytes`."""
    if out is not None and not (isinstance(out, np.ndarray) and out.flags.writeable):
        given = "a read-only array" if isinstance(out, np.ndarray) else describe(out)
        raise UsageError(f"{algorithms.collective} needs a writable array as out, not {given}")
    signature, chosen = prepared(
        algorithms, str(name), agreed, channel.size, nbytes, channel.network
    )
    channel.sign(signature)
    return chosen


@lru_cache(maxsize=1024)
def prepared(
    algorithms: Algorithms, name: str, agreed: str, size: int, nbytes: int, network: Network
) -> tuple[str, Algorithm]:
    signature = f"{algorithms.collective}({agreed}algorithm={name})"
    return signature, algorithms.choose(name, size, nbytes, network)


def checked_root(channel: Channel, root: int) -> int:
    try:
        if 0 <= operator.index(root) < channel.size:
            return operator.index(root)
    except TypeError:
        pass
    raise UsageError(f"the root must be a rank from 0 to {channel.size - 1}, not {root!r}")


def checked_items(channel: Channel, collective: str, items: Any) -> list[Any]:
    is_sequence = isinstance(items, list | tuple | range) or (
        isinstance(items, np.ndarray) and items.ndim > 0
    )
    if is_sequence and len(items) == channel.size:
        return list(items)
    given = f"{len(items)} items" if is_sequence else describe(items)
    raise UsageError(
        f"{collective} needs a list or array with one item for each of {channel.size} ranks, "
        f"and rank {channel.rank} gave {given}"
    )


def describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return _describe_array(value.dtype, value.shape)
    return "None" if value is None else f"a value of type {type(value).__name__}"


@lru_cache(maxsize=1024)  # formatting a dtype takes microseconds
def _describe_array(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype} array of shape {shape}"


def bytes_of(value: object) -> int:
    """About how much sending `value` puts on the wire."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, bytes | str):
        return len(value)
    body, buffers = codec.encode(value)
    return len(body) + sum(buffer.nbytes for buffer in buffers)


def empty(length: int, dtype: DTypeLike) -> Array:
    """Large arrays take recycled memory, since fresh pages cost more than filling them."""
    dtype = np.dtype(dtype)
    if length * dtype.itemsize < _RECYCLED_BYTES:
        return np.empty(length, dtype)
    return np.frombuffer(memory.allocate(length * dtype.itemsize), dtype)


def result(channel: Channel, value: Any, out: Out, is_input: bool = False) -> Any:
    """What the caller gets: `out`, filled, or else a value that shares nothing with its input."""
    if out is None:
        return codec.copy(value) if is_input else value
    if not _fits(value, out.dtype, out.shape):
        raise UsageError(
            f"{channel.signature} gives rank {channel.rank} {describe(value)}, which does not "
            f"fit its out, {describe(out)}"
        )
    out[...] = value
    return out


def results(channel: Channel, items: list[Any], out: Out) -> Any:
    """As `result`, for an item from each rank, of which this rank's is still its input. In `out`
    they are stacked, or joined along their first axis."""
    if out is None:
        items[channel.rank] = codec.copy(items[channel.rank])
        return items
    places = _places(channel, items, out)
    # This rank's item goes first, because it may be a view of any part of `out`.
    for rank in (channel.rank, *range(channel.rank), *range(channel.rank + 1, channel.size)):
        out[places[rank]] = items[rank]
    return out


def _places(channel: Channel, items: list[Any], out: Array) -> list[int | slice]:
    places: list[int | slice] = []
    rows = 0
    for rank, item in enumerate(items):
        if _fits(item, out.dtype, out.shape[1:]):
            places.append(rows)
            rows += 1
        elif isinstance(item, np.ndarray) and _fits(
            item, out.dtype, item.shape[:1] + out.shape[1:]
        ):
            places.append(slice(rows, rows + len(item)))
            rows += len(item)
        else:
            raise UsageError(
                f"in {channel.signature}, rank {rank} gave {describe(item)}, which does not fit "
                f"rank {channel.rank}'s out, {describe(out)}"
            )
    if (rows,) != out.shape[:1]:
        raise UsageError(
            f"{channel.signature} gives rank {channel.rank} {rows} rows, which do not fit its "
            f"out, {describe(out)}"
        )
    return places


def _fits(value: object, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return bool(value.dtype == dtype and value.shape == shape)
    is_number = isinstance(value, int | float | complex)
    return is_number and not shape and np.can_cast(type(value), dtype, "same_kind")
