"""The `phoenix top` command, which polls a job for its load and redraws the screen."""

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from phoenix._cli.running_job import JobEnded, JobHandle, JobUnresponsive
from phoenix._observe.status_views import Status
from phoenix._observe.top_screen import screen
from phoenix._terminal import plain
from phoenix.errors import PhoenixError

_QUIT_KEYS = b"qQ\x04"
_FIRST_PAUSE_S = 0.3  # rates need two samples, so the second one is taken early


def top(job: JobHandle, interval_s: float, once: bool) -> int:
    """Show the job until the user quits. With `once`, or without a terminal, print one view."""
    console = Console(highlight=False)
    if once or not console.is_terminal or console.is_dumb_terminal:
        first = job.ask("load")
        time.sleep(interval_s)  # rates need two samples
        try:
            lines = screen(job.ask("load"), first, console.width, None)
        except PhoenixError:
            lines = screen(first, None, console.width, None)
        console.print(*lines, sep="\n", soft_wrap=True)
        return 0
    # Exit by an exception on SIGTERM, so that the terminal is restored.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        first = _first_answer(job)
        with _keyboard() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
            _redraw_until_quit(job, first, interval_s, keys, live)
    except JobEnded as ended:
        if not job.has_answered:
            raise
        print(plain(ended))
    except KeyboardInterrupt:
        pass
    return 0


def _first_answer(job: JobHandle) -> Status:
    """Ask until some peer responds, since all of them may be busy holding the GIL."""
    while True:
        try:
            return job.ask("load")
        except JobUnresponsive as error:
            print(plain(f"{error}; trying again"), file=sys.stderr)


def _redraw_until_quit(
    job: JobHandle, now: Status, interval_s: float, keys: list[int], live: Live
) -> None:
    """Poll and redraw until a quit key is pressed. A failed poll adds a warning to the view."""
    before: Status | None = None
    warning = ""
    while True:
        width, height = live.console.size
        lines = screen(now, before, width, height)
        if warning:
            lines[1:2] = [Text(warning, "bold red", no_wrap=True, overflow="ellipsis")]
        live.update(Group(*lines), refresh=True)
        pause_s = interval_s if before or warning else min(interval_s, _FIRST_PAUSE_S)
        if select.select(keys, [], [], pause_s)[0] and os.read(keys[0], 1) in _QUIT_KEYS:
            return
        try:
            now, before, warning = job.ask("load"), now, ""
        except JobEnded:
            raise
        except PhoenixError as error:
            warning = plain(f"not up to date: {error}")


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Put the terminal in cbreak mode, so that keys arrive without Enter.

    Yields a list for `select` that holds stdin's descriptor, or nothing if stdin is not a terminal.
    """
    if not sys.stdin or not sys.stdin.isatty():
        yield []
        return
    fd = sys.stdin.fileno()
    settings = termios.tcgetattr(fd)
    tty.setcbreak(fd)
    try:
        yield [fd]
    finally:
        termios.tcsetattr(fd, termios.TCSAFLUSH, settings)
