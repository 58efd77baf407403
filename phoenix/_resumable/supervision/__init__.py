"""Starts, stops and checkpoints the rank processes of a resumable job.

In each peer:

    job.py           the peer's `main`
    job_facts.py     what the peer remembers through recoveries
    host.py          its `Work`, which moves and checkpoints the ranks' snapshots
    local_ranks.py   carries out the orders for the ranks that are here
    connections.py   connects those ranks to the others
    rank_process.py  one child process, its output and its channels
    ready_memory.py  the memory in which that process's next snapshot will land
    coordinator.py   the protocol, as a state machine on the peer that has rank 0
    cut_search.py    the part of it that brings all ranks to a stop together
    rehearsal.py     the coordinator of `phoenix rehearse`

In each rank:

    agent.py         the thread that carries out the coordinator's orders

Both use messages.py and channel.py.
"""
