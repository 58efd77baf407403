"""One screen of `phoenix top`. It is all `Text`, which rich never reads as markup."""

from bisect import bisect_right
from collections import Counter
from itertools import groupby
from typing import Any

from rich.text import Text

from phoenix._observe.text import show_age, show_bytes
from phoenix._observe.views import Status, headline, safety
from phoenix._space.vpset import SPACE
from phoenix._terminal import plain

# Of the 256 colours, ones that differ from their neighbours here and bear black text.
_COLOURS = (75, 215, 114, 204, 141, 186, 80, 175, 250, 149, 209)
_MOST_EVENTS = 5
_GAP = " | "

# Title and width. Narrower forms drop columns from the wider.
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
    """Rates are since `before`. Without a `height`, every peer gets a whole line."""
    peers = now["peers"]
    earlier = {peer["id"]: peer for peer in before["peers"]} if before else {}
    rows = [_Row(peer, earlier.get(peer["id"]), now["call"]) for peer in peers]
    top = [Text(headline(now), "bold"), Text(_summary(now, rows, width)), _bar(now, width)]
    events = [
        Text(f"{show_age(event['age_s']):>11}  {plain(event['text'])}", "dim")
        for event in now["events"][::-1][:_MOST_EVENTS]
    ]
    if height is None:
        return [*top, *_table(rows, _COLUMNS, 1), Text(), *events]
    room = max(height - len(top) - 1 - min(len(events), 2), 1)
    for columns in (_COLUMNS, _NARROW, _NARROWEST):
        one_wide = sum(columns.values()) + len(columns) - 1
        across = 1 if columns is _COLUMNS else max((width + len(_GAP)) // (one_wide + len(_GAP)), 1)
        if len(rows) <= room * across:
            break
    hidden = []
    if len(rows) > room * across:
        # Those that hold a job up are the silent and the busy.
        rows.sort(key=lambda row: (not row.is_silent, -(row.busy or 0)))
        shown = max(room - 1, 1) * across
        hidden = [
            Text(f"and {len(rows) - shown} less busy peers; a larger window shows them", "dim")
        ]
        rows = rows[:shown]
    lines = [*top, *_table(rows, columns, across), *hidden]
    if len(lines) + len(events) < height:
        lines.append(Text())
    lines = (lines + events)[:height]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


class _Row:
    def __init__(self, peer: dict[str, Any], earlier: dict[str, Any] | None, call: str) -> None:
        self.id: int = peer["id"]
        self.is_silent = peer["state"] == "unresponsive"
        self.is_leaving = peer["leaving"]
        self.busy: float | None = None
        self.cells = {"HOST": plain(peer["host"]), "SHARE": f"{peer['share']:.1%}"}
        self.note = "leaving" if self.is_leaving else ""
        if "timed_s" not in peer:
            return
        if peer["call"] != call and not self.note:
            self.note = plain(f"in {peer['call']}" if peer["call"] else "between calls")
        memory, mail = peer["memory_bytes"], peer["mailbox"]
        self.cells |= {"MEMORY": show_bytes(memory), "MEM": _short(memory)}
        self.cells |= {"MAIL": str(mail) if mail < 10_000 else _short(mail), "ML": _short(mail)}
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
        if self.is_silent:
            rest = rest[: rest.index("BUSY")]
        for title in rest:
            style = "italic dim" if self.is_leaving else ""
            text.append(" " + _cell(self.cells.get(title, "-"), title, columns[title]), style)
        if self.is_silent:
            text.append(" unresponsive", "bold red")
        elif is_wide and self.note:
            text.append(f" {self.note}")
        return text


def _table(rows: list[_Row], columns: dict[str, int], across: int) -> list[Text]:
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
    # Hosts of one cluster differ at the end of the first part of their names.
    text = text.partition(".")[0]
    return text.ljust(width) if len(text) <= width else f"~{text[1 - width :]}"


def _summary(status: Status, rows: list[_Row], width: int) -> str:
    busy = [row.busy for row in rows if row.busy is not None]
    counts = {
        "leaving": sum(row.is_leaving for row in rows),
        "unresponsive": sum(row.is_silent for row in rows),
        "relayed links": len(status["relayed"]),
    }
    parts = [f"peers: {len(rows)}"]
    parts += [f"busy: {sum(busy) / len(busy):.0%}"] if busy else []
    parts += [f"{what}: {count}" for what, count in counts.items() if count]
    calls = f"calls done: {status['finished_calls']}"
    recoveries = f"recoveries: {status['recoveries']}" if status["recoveries"] else ""
    # Signs of trouble are the last to give way.
    for rest in ([calls, safety(status)], [safety(status)], [recoveries]):
        if len(line := "; ".join(filter(None, parts + rest))) <= width:
            break
    return line


def _bar(status: Status, width: int) -> Text:
    """Each cell has the colour of the peer that holds most of it, and each run its peer's id."""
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
        # The marks at the ends keep it legible without colour.
        label = f"[{name.center(length - 2, '-')}]" if length >= len(name) + 2 else name
        bar.append((label if len(name) < length else "|").ljust(length), _style(owner))
    return bar


def _style(peer: int) -> str:
    return f"color(16) on color({_COLOURS[peer % len(_COLOURS)]})"


def _short(count: float) -> str:
    for unit in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.1f}{unit}" if unit == "G" and count < 9.95 else f"{count:.0f}{unit}"
        count /= 1000
    return f"{count:.0f}T"
