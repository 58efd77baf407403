"""Tools for seeing inside a running job: its status, stacks, metrics, trace and profile.

Some files run in each peer. `peer_observer.py` receives events from the runtime, and passes them to
the status collector, the tracer and the profiler. The other files run in the `phoenix` command or
the launcher, and present a job's status as text, as the screen of `phoenix top`, or as Prometheus
metrics.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from phoenix._runtime.launch_settings import Launch, Report
    from phoenix._runtime.observer import Observer


def observer_for(launch: Launch) -> Observer:
    """Create the observer for a peer that a launcher has started, and set up verbose logging."""
    from phoenix._observe.peer_observer import PeerObserver

    if launch.verbosity:
        logger = logging.getLogger("phoenix")
        logger.setLevel(logging.INFO if launch.verbosity == 1 else logging.DEBUG)
        logger.addHandler(_LauncherLogHandler(launch.report))
        logger.propagate = False
    return PeerObserver(launch)


class _LauncherLogHandler(logging.Handler):
    """Sends log records to the launcher.

    Every peer logs an event in the same words, so the launcher can drop the repeats.
    """

    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        self._report({"event": "say", "text": record.getMessage()})
