"""The space of vps (virtual nodes): sets of vps, the map of who holds them, and keys' vps.

Everything here is plain data, with no I/O, clock or randomness.
"""
