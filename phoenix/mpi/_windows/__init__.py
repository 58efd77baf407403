"""MPI's one-sided communication (remote memory access), built on the driver's active messages.

`window` and `access` hold the public methods of `Win`, and `onesided` the protocol between ranks.
An operation's *origin* is the rank that issues it, and its *target* is the rank with the memory.
"""
