"""The leader's state machine, which puts all events that concern the whole job in one order."""
