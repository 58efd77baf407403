"""The space of vps (virtual nodes): sets of vps, and the map of who holds them.

Everything here is plain data, with no I/O, clock or randomness.
"""
