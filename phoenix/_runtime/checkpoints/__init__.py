"""A member's side of checkpoints: saving its part, keeping replicas, and writing to disk."""
