"""Buffers, datatypes, pickles and reduction operations."""
