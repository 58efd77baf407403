"""The leader's state machine, which puts all events that concern the whole job in one order.

`coordinator.py` receives every request and decides what happens next. Each other file tracks one
concern for the coordinator: job-wide calls, moves of vps, departures, quiescence or checkpoints.
All of this state is plain, sendable data, so a leader that leaves can send it to its successor.
"""
