"""Clusters: jobs that a notebook or a library starts and gives work to.

The user's process is the *client*, and is not a peer. docs/design/clusters.md has the design.

In the client:

    run.py           `phoenix.run`
    executor.py      `Cluster`
    mapping.py       its `map`
    module_watch.py  notices that one of the user's modules has been edited
    task_sender.py   how the user's threads post work to the client's thread
    io_thread.py     that thread, which runs the files below
    manager.py       starts, scales and ends the job
    launchers.py     the `phoenix-run` processes, and their flags
    client.py        sends work, and follows the job through its recoveries
    scheduler.py     which task goes to which peer, as a state machine without I/O
    job_links.py     the links to the peers
    display.py       the peers' output, progress bars, and the HTML view

In each peer:

    peer/            its `__init__.py` has a map

Both use messages.py, payloads.py, picklers.py, programs.py and remote_errors.py.
"""

# The module that a cluster's launcher is told to run. Its first argument is one of the next two.
PROGRAM = "phoenix._cluster.peer"
MANY_RUNS, ONE_RUN = "cluster", "run"
# A client numbers its launchers, and their peers find the number in this variable.
LAUNCHER_VARIABLE = "_PHOENIX_CLUSTER_LAUNCHER"
