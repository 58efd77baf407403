"""Reaches peers that cannot be dialled, through other peers. Start with `relays.py`."""
