"""Reaches peers that cannot be dialled, by way of other peers."""
