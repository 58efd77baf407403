"""`phoenix.steps`, which lets a replay jump over the finished iterations of a long loop.

    loop               the iterator: takes snapshots as a member, and jumps to them in a replay
    loop_state         saves the program's `state`, and restores it in place
    anchors            the objects in `state` that can be refilled
    carried_variables  notices a variable that the loop carries outside `state`
    called_functions   follows the loop into the functions that it may call
    own_code           tells the program's functions and objects from libraries', and looks inside
    liveness           reads the program's text, to tell which variables could be carried
    mentions           reads it for the names through which a function may be called

`_storage/result_log.py` keeps the snapshots, and drops the results that they make needless.
"""

from phoenix._api.steps.loop import steps

__all__ = ["steps"]
