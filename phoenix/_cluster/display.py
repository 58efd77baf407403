"""Shows a cluster to its user: the peers' output, progress bars, and a table for notebooks."""

import codecs
import contextvars
import html
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from phoenix._terminal import plain

_BAR_WIDTH = 30


class PeerInfo(NamedTuple):
    """One of a cluster's peers. `id` is the number that `phoenix status` shows."""

    id: int
    host: str
    pid: int


class Display:
    """Writes to the client's own streams, from the client's thread."""

    def __init__(self) -> None:
        # Jupyter finds the cell for some output by a context variable. So this is the context of
        # the user's latest call.
        self.context = contextvars.copy_context()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = defaultdict[object, Any](lambda: decoder("backslashreplace"))
        self._said: set[str] = set()
        self._is_bar_shown = False
        self._unflushed: set[int] = set()

    def show_output(self, source: object, fd: int, data: bytes) -> None:
        self.end_bar()
        self._write(fd, self._decoders[source, fd].decode(data))

    def say(self, text: str) -> None:
        """Show a message of Phoenix's own, once however many peers send it."""
        if text not in self._said:
            self._said.add(text)
            self.log(f"phoenix: {text}")

    def log(self, text: str) -> None:
        self.end_bar()
        self._write(2, plain(text, lines=True) + "\n")

    def show_progress(self, done: float, total: float) -> None:
        is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        if not (is_watched and total > 0 and math.isfinite(done + total)):
            return
        share = min(max(done / total, 0), 1)
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
        self._write(2, f"\r[{bar}] {share:4.0%}")
        self._is_bar_shown = True
        if done >= total:
            self.end_bar()

    def end_bar(self) -> None:
        if self._is_bar_shown:
            self._is_bar_shown = False
            self._write(2, "\n")

    def flush(self) -> None:
        """Flush what was written. A notebook does that by itself, and each flush would wait."""
        while self._unflushed:
            fd = self._unflushed.pop()
            if "ipykernel" not in sys.modules:
                self._use(fd, lambda stream: stream.flush())

    def _write(self, fd: int, text: str) -> None:
        self._unflushed.add(fd)
        self._use(fd, lambda stream: stream.write(text))

    def _use(self, fd: int, action: Callable[[Any], object]) -> None:
        stream = sys.stdout if fd == 1 else sys.stderr
        with suppress(OSError, ValueError):  # a closed stream must not end the cluster
            if stream is not None:
                self.context.run(action, stream)


def as_html(title: str, job_file: str, peers: Sequence[tuple[PeerInfo, int]]) -> str:
    """A table of the peers, each with the number of tasks that it has."""
    rows = [("Peer", "Host", "Process", "Tasks"), *((*peer, tasks) for peer, tasks in peers)]
    lines = [
        "<tr>" + "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(peers)], rows, strict=True)
    ]
    heading = f"<b>{html.escape(title)}</b><br>Job file: <code>{html.escape(job_file)}</code>"
    return f"<div>{heading}<table>{''.join(lines)}</table></div>"
