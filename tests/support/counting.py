"""Measures work by counting, which no busy machine can disturb."""

import sys


def calls_made(function, *args):
    """How many functions, built-in ones too, `function(*args)` calls on this thread."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        function(*args)
    finally:
        sys.setprofile(before)
    return calls


def lines_run(function, *args):
    """How many lines of Python `function(*args)` runs on this thread, even in plain loops."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return lines
