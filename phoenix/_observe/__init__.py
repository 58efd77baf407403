"""Seeing inside a job: the trace, the profile, and the views of its status."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from phoenix._runtime.launch import Launch, Report
    from phoenix._runtime.observer import Observer


def observer_for(launch: Launch) -> Observer:
    """The observer of a peer under a launcher."""
    from phoenix._observe.lookout import Lookout

    if launch.verbosity:
        logger = logging.getLogger("phoenix")
        logger.setLevel(logging.INFO if launch.verbosity == 1 else logging.DEBUG)
        logger.addHandler(_ToLauncher(launch.report))
        logger.propagate = False
    return Lookout(launch)


class _ToLauncher(logging.Handler):
    """Every peer logs each event in the same words, and the launcher shows them once."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    def emit(self, result_log: logging.LogRecord) -> None:
        self._report({"event": "say", "text": result_log.getMessage()})
