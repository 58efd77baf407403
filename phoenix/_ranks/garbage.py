"""Makes garbage collections rare while many ranks pause for a checkpoint.

Pausing and saving a rank makes some dozens of objects, nearly all of which are freed by the end of
the pause. With thousands of ranks those would set off hundreds of collections, some of which visit
every object of every rank. They would take most of the pause, and keep the other peers waiting.
"""

import gc

# Simulated peers share a process, and so its collector.
_postponers: set[object] = set()
_usual_threshold = _raised_threshold = 0


def postpone(who: object, objects: int) -> None:
    """Collect only after a net gain of this many `objects`, until `allow(who)`."""
    global _usual_threshold, _raised_threshold
    young, *older = gc.get_threshold()
    if not _postponers:
        _usual_threshold = young
    _postponers.add(who)
    if 0 < young < objects:  # 0 means that the program has turned collections off
        _raised_threshold = objects
        gc.set_threshold(objects, *older)


def allow(who: object) -> None:
    """Undo `postpone`, if `who` has called it. A threshold that the program has set since stays."""
    if who in _postponers:
        _postponers.remove(who)
        young, *older = gc.get_threshold()
        if young == _raised_threshold and not _postponers:
            gc.set_threshold(_usual_threshold, *older)
