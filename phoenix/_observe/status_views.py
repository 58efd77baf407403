"""Formats a job's status as the text that `phoenix status` and `phoenix stacks` print."""

import json
import shlex
from collections import defaultdict
from itertools import groupby
from typing import Any, TypeAlias

from phoenix._observe.formatting import show_age, show_seconds, table
from phoenix._observe.link_kinds import RELAYED, SHARED_MEMORY, TCP, Link
from phoenix._protocol.roster import NOT_BUILT, NOT_LINUX, TURNED_OFF
from phoenix._terminal import plain

# A job's status as a member reports it. `phoenix status --json` prints the same keys.
Status: TypeAlias = dict[str, Any]

_KINDS = {SHARED_MEMORY: "shared memory", TCP: "TCP", RELAYED: "relayed"}
_WHY_PURE_PYTHON = {
    NOT_BUILT: "installed without the C extension",
    TURNED_OFF: "PHOENIX_PURE_PYTHON is set",
    NOT_LINUX: "the C extension needs Linux",
}


def headline(status: Status) -> str:
    """Return the first line of every view: the job's command, and what the job is doing."""
    command = shlex.join([status["program"], *status["arguments"]])
    if status["recovering"]:
        return plain(f"{command}: recovering from a crash")
    if not status["started"]:
        return plain(f"{command}: waiting for peers")
    return plain(f"{command}: in {status['call']}" if status["call"] else f"{command}: running")


def recovery_summary(status: Status) -> str:
    """Describe the last checkpoint and the number of recoveries, if there have been any."""
    parts = []
    if checkpoint := status["checkpoint"]:
        age = show_age(checkpoint["age_s"])
        place = "on disk" if checkpoint["on_disk"] else "in memory"
        parts.append(f"last checkpoint: number {checkpoint['number']}, {age}, {place}")
    if status["recoveries"]:
        parts.append(f"recoveries: {status['recoveries']}")
    return "; ".join(parts)


def progress_lines(status: Status) -> list[str]:
    """Describe the program's progress, if it reports any, and that of each replaying joiner."""
    lines = []
    if progress := status["progress"]:
        done, total = progress["done"], progress["total"]
        share = f" ({done / total:.0%})" if total > 0 else ""
        lines.append(f"progress: {done:.12g} of {total:.12g}{share}, {show_age(progress['age_s'])}")
    for each in status["applicants"]:
        replayed = each["replayed_calls"]
        state = f"has replayed {replayed} of {status['finished_calls']} calls"
        name = plain(f"peer {each['id']} ({each['host']}, pid {each['pid']})")
        lines.append(f"joining: {name} {'does not answer' if replayed is None else state}")
    return lines


def rank_lines(status: Status) -> list[str]:
    """Say which peer runs each rank, if the job is a resumable mpi4py job."""
    if "ranks" not in status:
        return []
    by_peer = defaultdict(list)
    for each in status["ranks"]:
        by_peer[each["peer"]].append(f"rank {each['rank']} (pid {each['pid']})")
    lines = [f"peer {peer} runs {', '.join(ranks)}" for peer, ranks in sorted(by_peer.items())]
    return lines or ["no rank is running"]


def link_lines(links: list[Link], noun: str) -> list[str]:
    """Return a line for each kind of link, such as "TCP: peer 0 to peers 2-5; peer 1 to peer 2"."""
    lines = []
    for kind, label in _KINDS.items():
        others = defaultdict(list)
        for link in links:
            if link["kind"] == kind:
                others[link["from"]].append(link["to"])
        if parts := [f"{noun} {end} to {_numbered(noun, to)}" for end, to in others.items()]:
            lines.append(f"{label}: {'; '.join(parts)}")
    return lines


def pure_python_lines(status: Status) -> list[str]:
    """Say which peers run without the C extension, and why."""
    return [
        f"pure Python: {_numbered('peer', ids)} ({text})"
        for why, text in _WHY_PURE_PYTHON.items()
        if (ids := [peer["id"] for peer in status["peers"] if peer["pure_python"] == why])
    ]


def _numbered(noun: str, numbers: list[int]) -> str:
    """Return "peer 3" for one number, and the likes of "peers 1-4, 7" for several."""
    runs = []
    for _, run in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(runs)}"


def as_json(status: Status) -> str:
    """Return the output of `--json`. For a resumable job, "checkpoint" is only the number."""
    if "ranks" in status:
        details = status["checkpoint"]
        status = status | {
            "checkpoint": details and details["number"],
            "checkpoint_details": details,
        }
    return json.dumps(status)


def status_text(status: Status) -> str:
    """Return the output of `phoenix status`: a table of the peers, and notes on the job."""
    rows = [("PEER", "HOST", "PID", "ADDRESS", "SHARE", "")]
    for peer in status["peers"]:
        notes = ["leaving"] * peer["leaving"] + ["unresponsive"] * (peer["state"] == "unresponsive")
        notes += ["joining"] * (peer["state"] == "joining")
        share = f"{peer['share']:.1%}"
        rows.append(
            (peer["id"], peer["host"], peer["pid"], peer["address"], share, ", ".join(notes))
        )
    relayed = [
        f"relayed: peer {link['from']} to peer {link['to']}, by way of "
        + ", then ".join(f"peer {relay}" for relay in link["via"])
        for link in status["relayed"]
    ]
    direct = [link for link in status["links"] if link["kind"] != RELAYED]
    notes = [
        *rank_lines(status),
        *pure_python_lines(status),
        *link_lines(direct, "peer"),
        *relayed,
        *link_lines(status.get("rank_links", []), "rank"),
        *progress_lines(status),
        recovery_summary(status),
    ]
    return "\n".join(filter(None, [headline(status), table(rows), *notes]))


def stacks_text(status: Status) -> str:
    """Return the output of `phoenix stacks`: each peer's tasks and threads, with their stacks."""
    lines = [headline(status)]
    for peer in status["peers"]:
        name = f"peer {peer['id']} ({peer['host']}, pid {peer['pid']})"
        lines += ["", name + (f", in {peer['call']}" if peer.get("call") else "")]
        if "stacks" not in peer:
            lines += _why_no_stacks(peer)
            continue
        # Tasks that are at the same place share one copy of the stack.
        places: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
        for each in peer["stacks"]:
            doing = each["doing"].removeprefix(f"{each['name']} ")
            places[tuple(each["frames"])].append(f"  {each['name']}: {doing}")
        for frames, titles in places.items():
            lines += titles
            for path, line, function, source in frames:
                lines.append(f'    File "{path}", line {line}, in {function}')
                lines += [f"      {source}"] if source else []
    return "\n".join(map(plain, lines))


def _why_no_stacks(peer: dict[str, Any]) -> list[str]:
    if peer["state"] != "unresponsive":
        return ["  was not asked, as the members were changing; ask again"]
    return [
        f"  is unresponsive: no answer for {show_seconds(peer['silent_s'])}. It holds the GIL, is "
        "stopped, or is cut off.",
        f"  On its host, `py-spy dump --pid {peer['pid']}` reads its stack from outside.",
    ]
