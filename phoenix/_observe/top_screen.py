"""Lays out one screen of `phoenix top` from a job's status.

Everything is built as rich's `Text` objects and not as strings, so that a host name or an argument
is never interpreted as markup.
"""

from bisect import bisect_right
from collections import Counter
from itertools import groupby
from typing import Any

from rich.text import Text

from phoenix._observe.formatting import show_age, show_bytes
from phoenix._observe.status_views import (
    Status,
    headline,
    progress_lines,
    rank_lines,
    recovery_summary,
)
from phoenix._space.vpset import SPACE
from phoenix._terminal import plain

# Terminal colours for the peers. Consecutive ones are easy to tell apart, and black text is legible
# on all of them.
_COLOURS = (75, 215, 114, 204, 141, 186, 80, 175, 250, 149, 209)
_MOST_EVENTS = 5
_GAP = " | "

# The title and width of each column. The narrower layouts fit several peers on one line.
_COLUMNS = {
    "PEER": 4,
    "HOST": 12,
    "SHARE": 6,
    "BUSY": 4,
    "CPU": 4,
    "MEMORY": 7,
    "MAIL": 5,
    "OUT/s": 7,
    "IN/s": 7,
}
_NARROW = {"PEER": 4, "SHARE": 5, "BUSY": 4, "MEMORY": 7, "MAIL": 4, "I+O/s": 7}
_NARROWEST = {"PEER": 4, "SHARE": 5, "BUSY": 4, "MEM": 4, "ML": 3}


def screen(now: Status, before: Status | None, width: int, height: int | None) -> list[Text]:
    """Return the lines of the screen for the status `now`, with rates measured since `before`.

    If the peers do not fit in `height` lines, the table switches to fewer columns with several
    peers on a line, and finally leaves out the least busy peers. If `height` is None, every peer
    gets a full line.
    """
    peers = now["peers"]
    earlier = {peer["id"]: peer for peer in before["peers"]} if before else {}
    rows = [_PeerRow(peer, earlier.get(peer["id"]), now["call"]) for peer in peers]
    summary, notes = _summary(now, rows, width), rank_lines(now) + progress_lines(now)
    if now["checkpoint"] and recovery_summary(now) not in summary:
        notes.append(recovery_summary(now))
    top = [Text(headline(now), "bold"), Text(summary), _ownership_bar(now, width)]
    events = [
        Text(f"{show_age(event['age_s']):>11}  {plain(event['text'])}", "dim")
        for event in now["events"][::-1][:_MOST_EVENTS]
    ]
    if height is None:
        return [*top, *_table(rows, _COLUMNS, 1), *map(Text, notes), Text(), *events]
    room = max(height - len(top) - 1 - min(len(events), 2), 1)
    for columns in (_COLUMNS, _NARROW, _NARROWEST):
        one_wide = sum(columns.values()) + len(columns) - 1
        across = 1 if columns is _COLUMNS else max((width + len(_GAP)) // (one_wide + len(_GAP)), 1)
        if len(rows) <= room * across:
            break
    hidden = []
    if len(rows) > room * across:
        # Show the unresponsive and the busiest peers, since those are what holds a job up.
        rows.sort(key=lambda row: (not row.is_unresponsive, -(row.busy or 0)))
        shown = max(room - 1, 1) * across
        hidden = [
            Text(f"and {len(rows) - shown} less busy peers; a larger window shows them", "dim")
        ]
        rows = rows[:shown]
    lines = [*top, *_table(rows, columns, across), *hidden]
    lines += map(Text, notes[: max(height - len(lines) - 1, 0)])
    if len(lines) + len(events) < height:
        lines.append(Text())
    lines = (lines + events)[:height]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


class _PeerRow:
    """One peer's cells in the table. `earlier` is its previous status, from which rates are taken.

    `call` is the job-wide call that the job is in. The row names the peer's own only if it differs.
    """

    def __init__(self, peer: dict[str, Any], earlier: dict[str, Any] | None, call: str) -> None:
        self.id: int = peer["id"]
        self.is_unresponsive = peer["state"] == "unresponsive"
        self.is_leaving = peer["leaving"]
        self.busy: float | None = None
        self.cells = {"HOST": plain(peer["host"]), "SHARE": f"{peer['share']:.1%}"}
        self.note = "leaving" if self.is_leaving else "joining" * (peer["state"] == "joining")
        if "timed_s" not in peer:
            return
        if peer["call"] != call and not self.note:
            self.note = plain(f"in {peer['call']}" if peer["call"] else "between calls")
        memory, mail = peer["memory_bytes"], peer["mailbox"]
        self.cells |= {"MEMORY": show_bytes(memory), "MEM": _abbreviate(memory)}
        self.cells |= {
            "MAIL": str(mail) if mail < 10_000 else _abbreviate(mail),
            "ML": _abbreviate(mail),
        }
        if earlier and "timed_s" in earlier and peer["timed_s"] > earlier["timed_s"]:
            busy, cpu, sent, received = (
                max(peer[key] - earlier[key], 0) / (peer["timed_s"] - earlier["timed_s"])
                for key in ("busy_s", "cpu_s", "sent_bytes", "received_bytes")
            )
            self.busy = min(busy, 1.0)
            self.cells |= {"BUSY": f"{self.busy:.0%}", "CPU": f"{cpu:.0%}"}
            rates = {"OUT/s": sent, "IN/s": received, "I+O/s": sent + received}
            self.cells |= {title: show_bytes(round(rate)) for title, rate in rates.items()}

    def text(self, columns: dict[str, int]) -> Text:
        text = Text.assemble((f"{self.id:>{columns['PEER']}}", _style(self.id)))
        rest = list(columns)[1:]
        is_wide = "HOST" in columns
        if self.is_unresponsive:
            rest = rest[: rest.index("BUSY")]
        for title in rest:
            style = "italic dim" if self.is_leaving else ""
            text.append(" " + _cell(self.cells.get(title, "-"), title, columns[title]), style)
        if self.is_unresponsive:
            text.append(" unresponsive", "bold red")
        elif is_wide and self.note:
            text.append(f" {self.note}")
        return text


def _table(rows: list[_PeerRow], columns: dict[str, int], across: int) -> list[Text]:
    """Lay out the rows under a line of titles, in up to `across` blocks side by side."""
    titles = Text(" ".join(_cell(title, title, width) for title, width in columns.items()), "bold")
    down = max(-(-len(rows) // across), 1)
    stacks = [
        [titles, *(row.text(columns) for row in rows[first : first + down])]
        for first in range(0, len(rows), down)
    ]
    for text in (text for stack in stacks[:-1] for text in stack):
        text.align("left", len(titles))
    return [
        Text(_GAP).join(stack[line] for stack in stacks if line < len(stack))
        for line in range(down + 1)
    ]


def _cell(text: str, title: str, width: int) -> str:
    if title != "HOST":
        return text.rjust(width)
    # Hosts in a cluster have names like node017.example.org, so keep the end of the first label.
    text = text.partition(".")[0]
    return text.ljust(width) if len(text) <= width else f"~{text[1 - width :]}"


def _summary(status: Status, rows: list[_PeerRow], width: int) -> str:
    """Return the line of totals for the whole job, shortened to fit `width` if possible."""
    busy = [row.busy for row in rows if row.busy is not None]
    counts = {
        "joining": len(status["applicants"]),
        "leaving": sum(row.is_leaving for row in rows),
        "unresponsive": sum(row.is_unresponsive for row in rows),
        "relayed links": len(status["relayed"]),
    }
    parts = [f"peers: {len(rows)}"]
    parts += [f"busy: {sum(busy) / len(busy):.0%}"] if busy else []
    parts += [f"{what}: {count}" for what, count in counts.items() if count]
    calls = f"calls done: {status['finished_calls']}"
    recoveries = f"recoveries: {status['recoveries']}" if status["recoveries"] else ""
    # Drop details until the line fits, and keep the signs of trouble longest.
    for rest in ([calls, recovery_summary(status)], [recovery_summary(status)], [recoveries]):
        if len(line := "; ".join(filter(None, parts + rest))) <= width:
            break
    return line


def _ownership_bar(status: Status, width: int) -> Text:
    """Draw the whole range of vps as one bar that shows which peer holds which part.

    Each character has the colour of the peer that holds most of the vps that it stands for, and
    each run of one colour is labelled with that peer's id.
    """
    if not status.get("space"):
        return Text("." * width, "dim")
    starts, holders = zip(*status["space"], strict=True)
    ends = (*starts[1:], SPACE)
    owners = []
    for cell in range(width):
        lo, hi = SPACE * cell // width, SPACE * (cell + 1) // width
        sizes: Counter[int] = Counter()
        for run in range(bisect_right(starts, lo) - 1, bisect_right(starts, hi - 1)):
            sizes[holders[run]] += min(ends[run], hi) - max(starts[run], lo)
        owners.append(sizes.most_common(1)[0][0])
    bar = Text()
    for owner, cells in groupby(owners):
        length, name = len(list(cells)), str(owner)
        # The brackets keep the bar legible on a terminal without colour.
        label = f"[{name.center(length - 2, '-')}]" if length >= len(name) + 2 else name
        bar.append((label if len(name) < length else "|").ljust(length), _style(owner))
    return bar


def _style(peer: int) -> str:
    return f"color(16) on color({_COLOURS[peer % len(_COLOURS)]})"


def _abbreviate(count: float) -> str:
    """Format a number in about four characters, such as `12k` or `1.5G`."""
    for unit in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.1f}{unit}" if unit == "G" and count < 9.95 else f"{count:.0f}{unit}"
        count /= 1000
    return f"{count:.0f}T"
