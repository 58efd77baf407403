"""What status, stacks, top and the metrics make of an answer."""

import io
import re

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from phoenix._observe import metrics, status_views
from phoenix._observe.link_kinds import merge_links, merge_rank_links
from phoenix._observe.status_collector import relayed_link
from phoenix._observe.top_screen import screen

HOSTILE = '[red]"\\\x1b[2J\n'


def status(count, seconds=2.0, word="word"):
    peers = [
        {
            **{"id": n, "host": word, "pid": 100 + n, "address": "127.0.0.1:1", "call": word},
            **{"share": 1 / count, "leaving": False, "state": "running", "mailbox": 12345 * n},
            "pure_python": None,
            **{"timed_s": seconds, "busy_s": seconds * n / count, "cpu_s": seconds},
            **{"sent_bytes": 1e6 * seconds, "received_bytes": 0, "memory_bytes": 123e6},
            "stacks": [{"name": word, "doing": word, "frames": [(word, 1, word, word)]}],
        }
        for n in range(count)
    ]
    kept = ("id", "host", "pid", "address", "share", "leaving", "pure_python")
    peers[1] = {key: peers[1][key] for key in kept} | {"state": "unresponsive", "silent_s": 3}
    return {
        **{"peers": peers, "program": word, "arguments": [word], "started": True, "call": word},
        **{"finished_calls": 1, "recoveries": 2, "progress": None, "applicants": []},
        "checkpoint": {"number": 7, "age_s": 4.2, "on_disk": False},
        "recovering": False,
        "links": [{"from": 0, "to": 2, "kind": "relayed"}],
        "relayed": [{"from": 0, "to": 2, "via": [1, 3]}],
        "events": [{"age_s": 1, "text": f"{word} joined"}] * 9,
        "space": [((n << 64) // count, n) for n in range(count)],
    }


def shown(count, width, height, word="word"):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    for line in screen(status(count, 4.0, word), status(count, 2.0, word), width, height):
        console.print(line)
    return console.file.getvalue()


def test_status_shows_silence_relays_and_checkpoints():
    lines = status_views.status_text(status(4)).splitlines()
    assert [line.split()[0] for line in lines if "unresponsive" in line] == ["1"]
    assert lines[-2:] == [
        "relayed: peer 0 to peer 2, by way of peer 1, then peer 3",
        "last checkpoint: number 7, 4 s ago, in memory; recoveries: 2",
    ]


def test_each_kind_of_link_and_each_cause_of_pure_python_has_a_line():
    reports = {
        0: {1: "tcp", 2: "relayed", 3: "tcp", 4: "tcp", 5: "tcp", 7: "tcp", 99: "tcp"},
        1: {0: "shared_memory", 3: "tcp"},
    }
    answer = status(8) | {"links": merge_links(reports, range(8))}
    for peer, why in [(3, "not_built"), (4, "not_built"), (7, "turned_off")]:
        answer["peers"][peer]["pure_python"] = why
    ranks = {0: {1: "shared_memory", 2: "tcp", 3: "tcp"}}
    answer["rank_links"] = merge_rank_links(ranks, {0: 0, 1: 0, 2: 2, 3: 3}, answer["links"])
    assert status_views.status_text(answer).splitlines()[10:-1] == [
        "pure Python: peers 3-4 (installed without the C extension)",
        "pure Python: peer 7 (PHOENIX_PURE_PYTHON is set)",
        "shared memory: peer 0 to peer 1",
        "TCP: peer 0 to peers 3-5, 7; peer 1 to peer 3",
        "relayed: peer 0 to peer 2, by way of peer 1, then peer 3",
        "shared memory: rank 0 to rank 1",
        "TCP: rank 0 to rank 3",
        "relayed: rank 0 to rank 2",
    ]


def test_progress_and_applicants_have_a_line_each():
    applicant = {"id": 4, "host": "node", "pid": 9}
    answer = status(2) | {
        "progress": {"done": 0.0, "total": 0.0, "age_s": 3},
        "applicants": [applicant | {"replayed_calls": calls} for calls in (0, None)],
    }
    assert status_views.progress_lines(answer) == [
        "progress: 0 of 0, 3 s ago",
        "joining: peer 4 (node, pid 9) has replayed 0 of 1 calls",
        "joining: peer 4 (node, pid 9) does not answer",
    ]


def test_a_relayed_link_reads_the_same_from_either_end():
    link = {"from": 0, "to": 3, "via": [1, 2]}
    assert relayed_link(0, 3, [1, 2]) == relayed_link(3, 0, [2, 1]) == link


def test_top_shows_rates_between_two_looks():
    rows = [row.split() for row in shown(4, 80, 24).splitlines()]
    assert ["2", "word", "25.0%", "50%", "100%", "123", "MB", "25k", "1", "MB", "0", "B"] in rows


@pytest.mark.parametrize("count", [2, 18, 19, 37, 40, 54])
def test_every_peer_has_a_place_on_a_small_terminal(count):
    text = shown(count, 80, 24)
    assert len(text.splitlines()) <= 24
    assert sorted(map(int, re.findall(r"(\d+) +(?:word +)?\d+\.\d%", text))) == list(range(count))
    assert "unresponsive\n" in text or "unresponsive " in text
    assert "joined" in text and "…" not in "".join(text.splitlines()[2:])


@pytest.mark.parametrize(("width", "height"), [(80, 24), (30, 8), (1, 1)])
def test_too_many_peers_never_overflow_the_screen(width, height):
    assert len(shown(300, width, height).splitlines()) <= height


def test_recoveries_are_not_cut_off_at_80_columns():
    assert shown(4, 80, 24).splitlines()[1].endswith("relayed links: 1; recoveries: 2")
    assert "calls done: 1; last checkpoint: number 7" in shown(4, 200, 24)


def test_the_silent_and_the_busiest_are_the_ones_shown():
    text = shown(300, 80, 24)
    assert re.search(r"^ +1 .* unresponsive", text, re.MULTILINE) and " 299 " in text
    assert "less busy peers" in text


def test_text_from_programs_stays_text():
    answer = status(3, word=HOSTILE)
    for text in (
        status_views.status_text(answer),
        status_views.stacks_text(answer),
        shown(3, 200, 24, HOSTILE),
    ):
        assert "\x1b" not in text and r'[red]"\\x1b[2J\n' in text

    class Collector:
        def collect(self):
            return metrics.families(answer)

    families = text_string_to_metric_families(generate_latest(Collector()).decode())
    hosts = {sample.labels.get("host") for family in families for sample in family.samples}
    assert hosts == {None, r'[red]"\\x1b[2J\n'}
