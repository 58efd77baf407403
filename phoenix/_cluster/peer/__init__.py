"""A peer's side of a cluster.

service.py      the peer's `main`, and what it does with each message of the client
client_link.py  the link to the client, and the peer's output
task_queue.py   the job-wide call in which peers take tasks, and steal them from each other
task_runner.py  the thread that runs those tasks
runs.py         the job-wide calls that end a run and save what it has left
interrupts.py   stops a run that is computing, when the job goes back
"""
