"""The rules by which the peers of a job cooperate, written as state machines that do no I/O.

Each state machine takes an event, such as a message, and returns effects, such as messages to send.
The runtime delivers the events and carries out the effects. Nothing here uses trio, reads a clock
or draws on global randomness, so a test can drive any state machine step by step.

Start with `messages.py`, which describes every exchange. The `leader` package decides for the whole
job, and the other files hold what each peer keeps for itself.
"""
