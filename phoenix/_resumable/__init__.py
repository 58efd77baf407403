"""Resumable mpi4py jobs: an unchanged script that survives crashes, moves and restarts.

The peers form an ordinary Phoenix job, and run none of the script. Each rank is a child process of
the peer that holds the rank's vp. At a checkpoint every rank stops at the top of a loop and gives
its peer a snapshot, which the runtime then replicates, writes to disk and moves like any other
state. After any change all ranks are killed and started again. They *replay* the script from its
first line, and *jump* to the snapshot on reaching the loop. docs/design/resumable.md has more.

Each of these imports only from those listed after it:

    supervision/       the peers' side, the protocol, and the thread in each rank that obeys it
    rehearsed_rank.py  what `phoenix rehearse` learns of one rank
    program.py         the script in one rank: when it stops, what it saves, and how it jumps
    state/             a snapshot of the script's variables and of MPI
    loops/             marking the script's loops, and following it through them
    files/             undoing writes to files, and holding them back during a replay
"""
