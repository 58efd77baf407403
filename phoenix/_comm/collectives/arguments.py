"""The start and end that all collectives share: checking arguments, and returning the result.

A collective starts by *signing* its channel with a signature: a text that names the call and the
arguments on which all ranks must agree. Every message carries the signature, so a mismatch between
ranks is detected.
"""

import operator
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._codec import buffer_pool
from phoenix._codec.tensors import is_tensor
from phoenix._comm.collectives.channel import Channel
from phoenix._comm.collectives.cost_model import NetworkModel
from phoenix._comm.collectives.in_place import is_same_view
from phoenix._comm.collectives.selection import Algorithm, AlgorithmTable
from phoenix.errors import UsageError

Array: TypeAlias = NDArray[Any]
Out: TypeAlias = Array | None

_POOLED_BYTES = 256 * _limits.KIB


def begin_collective(
    channel: Channel,
    algorithms: AlgorithmTable,
    name: str,
    out: Out,
    description: str = "",
    nbytes: int = 0,
) -> Algorithm:
    """Check `out`, sign the channel, and return the algorithm to use for values of `nbytes`.

    `description` lists the arguments on which the ranks must agree, and goes into the signature.
    """
    if out is not None and not (isinstance(out, np.ndarray) and out.flags.writeable):
        given = "a read-only array" if isinstance(out, np.ndarray) else describe(out)
        raise UsageError(f"{algorithms.collective} needs a writable array as out, not {given}")
    signature, chosen = signature_and_algorithm(
        algorithms, str(name), description, channel.size, nbytes, channel.network
    )
    channel.sign(signature)
    return chosen


@lru_cache(maxsize=1024)
def signature_and_algorithm(
    algorithms: AlgorithmTable,
    name: str,
    description: str,
    size: int,
    nbytes: int,
    network: NetworkModel,
) -> tuple[str, Algorithm]:
    """Build a call's signature and choose its algorithm. Programs repeat calls, hence the cache."""
    signature = f"{algorithms.collective}({description}algorithm={name})"
    return signature, algorithms.choose(name, size, nbytes, network)


def checked_root(channel: Channel, root: int) -> int:
    try:
        if 0 <= operator.index(root) < channel.size:
            return operator.index(root)
    except TypeError:
        pass
    raise UsageError(f"the root must be a rank from 0 to {channel.size - 1}, not {root!r}")


def checked_items(channel: Channel, collective: str, items: Any) -> list[Any]:
    """Return `items` as a new list, after checking that there is one item for each rank."""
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


def unshared(items: list[Any]) -> list[Any]:
    """Return `items` with copies of those that are pickled, for sending several in one message.

    Objects in one message stay shared, and these items are bound for different ranks.
    """
    if codec.is_plain(items):
        return items
    return [item if codec.is_plain(item) else codec.copy(item) for item in items]


def describe(value: object) -> str:
    """Describe a value for a signature or an error message, without showing its contents."""
    if type(value) is np.ndarray or isinstance(value, np.memmap):
        return _describe_array(value.dtype, value.shape)
    if isinstance(value, np.ndarray) or is_tensor(value):
        shaped: Any = value
        return f"{shaped.dtype} {type(value).__name__} of shape {tuple(shaped.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


@lru_cache(maxsize=1024)  # formatting a dtype takes microseconds
def _describe_array(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype} array of shape {shape}"


def wire_bytes(value: object) -> int:
    """Estimate how many bytes it takes to send `value`."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, bytes | str):
        return len(value)
    body, buffers = codec.encode(value)
    return len(body) + sum(buffer.nbytes for buffer in buffers)


def empty_array(length: int, dtype: DTypeLike) -> Array:
    """Allocate an uninitialized flat array.

    A large array comes from the memory pool, since faulting in fresh pages costs more than filling
    them.
    """
    dtype = np.dtype(dtype)
    if length * dtype.itemsize < _POOLED_BYTES:
        return np.empty(length, dtype)
    return np.frombuffer(buffer_pool.allocate(length * dtype.itemsize), dtype)


def finish_value(channel: Channel, value: Any, out: Out, is_input: bool = False) -> Any:
    """Return a collective's result to the caller, in `out` if there is one.

    `is_input` says that `value` is still the caller's own argument. It is then copied, so that a
    result never shares memory with an input.
    """
    if out is None:
        return codec.copy(value) if is_input else value
    if not _fits(value, out.dtype, out.shape):
        raise UsageError(
            f"{channel.signature} gives rank {channel.rank} {describe(value)}, which does not "
            f"fit its out, {describe(out)}"
        )
    out[...] = value  # NumPy copies nothing if the value has landed in `out`
    return out


def finish_items(channel: Channel, items: list[Any], out: Out) -> Any:
    """Return a result that has one item from each rank, as a list or in `out`.

    This rank's item is still the caller's own argument, so the list gets a copy of it. In `out`,
    the items are stacked or concatenated along the first axis.
    """
    if out is None:
        items[channel.rank] = codec.copy(items[channel.rank])
        return items
    places = _rows_in_out(channel, items, out)
    if channel.can_post(out):
        # If the items differ in length, one may have landed where another belongs.
        for rank, item in enumerate(items):
            has_landed = rank != channel.rank and np.may_share_memory(item, out)
            if has_landed and not is_same_view(item, out[places[rank], ...]):
                items[rank] = item.copy()
    # This rank's item goes first, because it may be a view of any part of `out`.
    for rank in (channel.rank, *range(channel.rank), *range(channel.rank + 1, channel.size)):
        out[places[rank]] = items[rank]
    return out


def _rows_in_out(channel: Channel, items: list[Any], out: Array) -> list[int | slice]:
    """Return the row, or slice of rows, that each item fills. The items must fill `out` exactly."""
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
        has_mask = type(value) is not np.ndarray and hasattr(value, "mask")  # `out` would lose it
        return not has_mask and bool(value.dtype == dtype and value.shape == shape)
    is_number = isinstance(value, int | float | complex)
    return is_number and not shape and np.can_cast(type(value), dtype, "same_kind")
