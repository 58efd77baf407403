"""Checks the vps and values that a program gives to `P_send_many`, and makes arrays of them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from phoenix._space.vpset import VpSet, checked_vp
from phoenix._transport.batch_frame import Array
from phoenix.errors import NotSendableError


def checked_vps(vps: Any) -> Array:
    """Return `vps` as a flat array of uint64. Raises TypeError or ValueError.

    An array of any other integers is refused. It nearly always holds keys, such as the numbers of
    a graph's nodes, and taking those for vps would quietly send every message to the first peer.
    """
    if isinstance(vps, list | tuple | range):
        # NumPy would make floats of a list that has ints on both sides of 2**63.
        return np.fromiter(map(checked_vp, vps), np.uint64, len(vps))
    if not hasattr(vps, "__array__") or isinstance(vps, np.generic):
        other = "use list(vps)" if isinstance(vps, Iterable) else "P_send takes one vp"
        if isinstance(vps, VpSet):
            other = "P_broadcast sends to a VpSet"
        raise TypeError(
            f"P_send_many takes an array or a list of vps, not {type(vps).__name__}; {other}"
        )
    array = _unmasked(vps, "vps")
    if array.ndim != 1:
        raise ValueError(
            f"P_send_many takes a flat array of vps, not one of shape {array.shape}; "
            "use vps.ravel(), or vp_of(np.rec.fromarrays(columns)) if a key has several columns"
        )
    if array.size and (array.dtype.kind != "u" or array.itemsize != 8):
        raise _wrong_dtype(array)
    return array.astype(np.uint64, copy=False)


def checked_values(values: Any, count: int) -> Array:
    """Return `values` as an array of plain data with `count` rows."""
    if isinstance(values, list | tuple | range):
        array = _from_list(values)
    elif hasattr(values, "__array__"):
        array = _unmasked(values, "values")
    else:
        array = None
    if array is None or not array.ndim:
        is_many = array is None and isinstance(values, Iterable) and not np.isscalar(values)
        cure = "use list(values)" if is_many else "np.full(len(vps), number) repeats a number"
        raise TypeError(
            "P_send_many takes an array with one row of values for each vp, not a single "
            f"{type(values).__name__}; {cure}"
        )
    if len(array) != count:
        raise ValueError(
            f"P_send_many got {count:,} vps and {len(array):,} rows of values (shape "
            f"{array.shape}); give one row for each vp"
        )
    if array.dtype.hasobject:
        raise NotSendableError(
            f"P_send_many cannot send values of dtype {array.dtype}; convert them to numbers, "
            "strings of a fixed width or records of those, or send each with P_send"
        )
    return array


def _wrong_dtype(vps: Array) -> Exception:
    start = f"P_send_many takes vps of dtype uint64, not {vps.dtype}"
    if vps.dtype.kind == "i" and (least := int(vps.min())) < 0:
        return ValueError(
            f"{start}, and {least} is outside the space [0, 2**64); vp_of(keys) gives vps for keys"
        )
    if vps.dtype.kind in "iu":
        return TypeError(
            f"{start}; use vp_of(keys) if these are keys, or .astype(np.uint64) if they are vps"
        )
    if vps.dtype.kind == "f":
        return TypeError(
            f"{start}; NumPy makes floats when it mixes uint64 with signed integers, which rounds "
            "the vps, so compute them with uint64 throughout"
        )
    return TypeError(f"{start}; vp_of(keys) gives vps for keys")


def _unmasked(array: Any, what: str) -> Array:
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise ValueError(f"P_send_many cannot send a mask; fill or leave out the masked {what}")
    return np.asarray(array)


def _from_list(values: Any) -> Array:
    """Convert a list to an array, unless that would change an item, as it does in `[1, "a"]`."""
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError(
            "P_send_many takes rows of values that all have the same shape; send rows of "
            "different shapes with P_send"
        ) from None
    if array.dtype.kind in "fcSU":
        for given, kept in zip(np.array(values, object).flat, array.ravel().tolist(), strict=True):
            item = given.item() if isinstance(given, np.generic) else given
            if item != kept and (item == item or kept == kept):  # a NaN may stay a NaN
                raise ValueError(
                    f"P_send_many would change the value {item!r:.60} to {kept!r:.60}, as the list "
                    f"makes an array of {array.dtype}; give an array of the dtype that you want"
                )
    return array
