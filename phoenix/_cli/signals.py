"""x"""

import signal
import sys

LEAVE_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
HANDLED_SIGNALS = (signal.SIGINT, *LEAVE_SIGNALS)

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> bool:
    """Whether the kernel will see to it. Unlike a thread, it needs no GIL and survives an exec."""
    if sys.platform != "linux":
        return False
    import ctypes  # which a launcher can do without

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    return True
