"""Tools for seeing inside a running job: its status, stacks, metrics, trace and profile.

Some files run in each peer. `peer_observer.py` receives events from the runtime, and passes them to
the status collector, the tracer and the profiler. The other files run in the `phoenix` command or
the launcher, and present a job's status as text, as the screen of `phoenix top`, or as Prometheus
metrics.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from phoenix._runtime.launch_settings import Launch
    from phoenix._runtime.observer import Observer


def observer_for(launch: Launch) -> Observer:
    """Create the observer for a peer that a launcher has started, and set up verbose logging."""
    # A launcher imports this package too, and needs neither the runtime nor `logging`.
    from phoenix._observe.launcher_log import log_to_launcher
    from phoenix._observe.peer_observer import PeerObserver

    if launch.verbosity:
        log_to_launcher(launch)
    return PeerObserver(launch)
