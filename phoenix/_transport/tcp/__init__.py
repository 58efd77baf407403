"""The TCP transport. `transport.py` holds the table of links, and `link.py` moves their bytes."""
