"""Moves frames between peers. `interface.py` says what every transport provides."""
