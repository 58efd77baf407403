"""Chooses the layout and the tile size that a program has left open.

The rules pick what is fastest for an LU on a 10 Gb/s network, by the simulation that
docs/figures.md describes. A replay must choose as the original run did. So a change to the rules
needs a new `RULES`, and the earlier rules must stay.
"""

import math

from phoenix.linalg._layouts import is_two_dimensional

RULES = 2

# On fewer peers, or for a smaller matrix, it is cheaper to send every panel to all peers than to
# exchange rows between them.
_PEERS_FOR_2D, _ORDER_FOR_2D = 12, 6144
# A matrix with too few tile columns for its peers is divided into bands, if it has this many rows.
_ROWS_FOR_BANDS = 4096
# Wide tiles make faster products, but each panel takes longer. They pay off when a peer's share is
# this many columns wide.
_COLUMNS_FOR_WIDE_TILES = 2048


def choose(
    shape: tuple[int, int], peers: int, name: str, block: int | None, rules: int = RULES
) -> tuple[str, int]:
    """Return a layout and a tile size. Only a `name` of "auto" and a `block` of None are chosen.

    `peers` leaves out those for which their host has no core, since they add nothing but messages.
    """
    if rules == 1:
        return _as_the_first_release(shape, peers, name, block)
    if name == "auto":
        name = _choose_name(shape, block or _choose_block(shape, peers), peers)
    peers_across = math.sqrt(peers) if is_two_dimensional(name) else peers
    return name, block or _choose_block(shape, peers_across)


def _choose_block(shape: tuple[int, int], peers_across: float) -> int:
    if max(shape) >= _COLUMNS_FOR_WIDE_TILES * max(peers_across, 2):
        return 256
    return 128 if max(shape) >= 1024 else 64


def _choose_name(shape: tuple[int, int], block: int, peers: int) -> str:
    """Whole columns need far fewer messages. Two dimensions send fewer bytes, and share better."""
    rows, columns = (-(-size // block) for size in shape)
    is_narrow = columns < min(peers, rows) and shape[0] >= _ROWS_FOR_BANDS
    is_large = peers >= _PEERS_FOR_2D and shape[0] >= _ORDER_FOR_2D
    return "cyclic-2d" if is_narrow or is_large else "cyclic"


def _as_the_first_release(
    shape: tuple[int, int], peers: int, name: str, block: int | None
) -> tuple[str, int]:
    """Rules 1, for the replay of a checkpoint that was written under them."""
    if block is None:
        is_large = max(shape) >= (6144 if peers <= 2 else 10240)
        block = 256 if is_large else 128 if max(shape) >= 1024 else 64
    if name == "auto":
        rows, columns = (-(-size // block) for size in shape)
        has_few_peers = peers <= 6 and columns >= min(peers, rows)
        is_small = rows <= 32 and (columns >= 2 * peers or shape[0] < 4096)
        name = "cyclic" if has_few_peers or is_small else "cyclic-2d"
    return name, block
