"""Sends a peer's log records to its launcher, which shows them under `--verbose`."""

import logging

from phoenix._runtime.launch_settings import Launch, Report


def log_to_launcher(launch: Launch) -> None:
    logger = logging.getLogger("phoenix")
    logger.setLevel(logging.INFO if launch.verbosity == 1 else logging.DEBUG)
    logger.addHandler(_LauncherLogHandler(launch.report))
    logger.propagate = False


class _LauncherLogHandler(logging.Handler):
    """Sends log records to the launcher.

    Every peer logs an event in the same words, so the launcher can drop the repeats.
    """

    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        self._report({"event": "say", "text": record.getMessage()})
