"""Carries one rank's messages."""
