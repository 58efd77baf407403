"""Intercommunicators: making them, and their collectives on buffers and on objects."""
