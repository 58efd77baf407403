"""What a peer keeps on disk: spilled messages, the result log and checkpoints."""
