"""The computer that a peer runs on: its cores, its free memory, and what a simulation replaces."""
