"""The peer on trio: a shell that feeds the state machines of `_protocol` and acts for them.

From the outside in:

    supervisor     one process's whole time in the job, through elections and recoveries
    peer           one generation of it: builds the parts below, and runs `main`
    dispatcher     gives each frame, message and link event to the part that handles it

The parts of a peer. Each is given the collaborators that it needs, and none knows `Peer`:

    delivery       sends the program's messages, and keeps those that arrive in the mailbox
    waiting        how tasks wait, and where safe points happen
    stores         the entries of `phoenix.Store`
    call_tracker   where the program is among its job-wide calls
    step_loops     what it remembers across the loops of `phoenix.steps`
    work           the interface of job-wide calls that have work to move or save
    migration      moves vps and their state between peers
    idle_reporter  reports for quiescence and deadlock detection
    membership/    joining, replaying, admitting joiners, answering commands, evicting peers
    checkpoints/   taking checkpoints, keeping replicas, writing to disk, and `phoenix.open`

`launch_settings` and `host/` describe where a peer runs, and `observer` and `busy_meter` let it be
watched.

One re-entrant lock, "the peer's lock", guards the protocol and every part. Methods whose callers
must hold it are marked `needs_lock`. Messages are handled on whichever thread polls the transport,
but what the program sees (its vps and stores) changes only on trio's thread, at safe points.
"""
