"""Separates a saved state from the memory of its arrays, which is most of its size.

A replay is given only the *outline* of each state. It fetches the regions at its jump, straight
into the arrays that its set-up has made, and so never holds the state twice.
"""

from typing import Any


def outline_of(state: dict[str, Any]) -> dict[str, Any]:
    """Return a result of `ProgramState.save` with each region's size in place of its bytes."""
    body, regions, *rest = state["graph"]
    sizes = [(len(data), misalignment) for data, misalignment in regions]
    return state | {"graph": (body, sizes, *rest)}


def regions_of(state: dict[str, Any]) -> list[Any]:
    """Return what `outline_of` leaves out: an array of bytes for each region."""
    return [data for data, _ in state["graph"][1]]
