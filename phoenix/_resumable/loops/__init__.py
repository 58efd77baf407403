"""Marks the loops of the program's own code, and follows the program through them.

marking.py     rewrites a module's syntax tree as it is imported
analysis.py    reads the same tree, to tell which variables a loop may use
tracker.py     what the rewritten code calls: it picks the loop, and finds it again in a replay
iterators.py   the position of a `for` loop
"""
