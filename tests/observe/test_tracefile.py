import errno
import json
import os

import pytest

from phoenix import _limits
from phoenix._observe.timeline import Timeline
from phoenix._observe.tracefile import TraceFile
from phoenix._transport.frame import USER, Frame


def names(path):
    return [event["name"] for event in json.loads(path.read_text())["traceEvents"][1:]]


def line(name):
    return f',\n{{"name":"{name}"}}'.encode()


def test_only_a_claim_begins_a_file_or_replaces_that_of_another_job(tmp_path):
    path = tmp_path / "trace.json"
    old, new = TraceFile(str(path), "old"), TraceFile(str(path), "new")
    assert not old.add(line("a"), claim=False) and not path.exists()
    assert old.add(line("a"), claim=True) and old.add(line("b"), claim=False)
    assert not new.add(line("c"), claim=False)
    assert names(path) == ["a", "b"]
    assert new.add(line("c"), claim=True)
    assert names(path) == ["c"]


def test_what_a_killed_writer_left_is_mended(tmp_path):
    path = tmp_path / "trace.json"
    file = TraceFile(str(path), "job")
    file.add(line("whole") + line("torn"), claim=True)
    os.truncate(path, path.stat().st_size - 8)
    file.add(line("next"), claim=False)
    assert names(path) == ["whole", "next"]


def test_a_full_disk_leaves_the_file_whole(tmp_path, monkeypatch):
    path, pwrite = tmp_path / "trace.json", os.pwrite
    file = TraceFile(str(path), "job")
    file.add(line("kept"), claim=True)
    room = path.stat().st_size + 5

    def until_full(fd, data, place):
        if place >= room:
            raise OSError(errno.ENOSPC, "full")
        return pwrite(fd, data[: room - place], place)

    monkeypatch.setattr(os, "pwrite", until_full)
    with pytest.raises(OSError, match="full"):
        file.add(line("too much"), claim=False)
    assert names(path) == ["kept"]


def test_events_past_the_limit_are_counted_and_later_arrows_still_meet(monkeypatch):
    monkeypatch.setattr(_limits, "TRACE_PENDING_EVENTS", 3)
    sender, receiver, frame = Timeline(float), Timeline(float), Frame(USER, 0, 0, b"x")

    def drained(timeline, me):
        return [json.loads(each) for each in timeline.drain(me, to_the_end=True)]

    for _ in range(10):
        sender.sent(1, frame)
        receiver.arrived(0, frame)
        drained(receiver, 1)
    events = drained(sender, 0)
    assert sum(event["ph"] == "s" for event in events) == 3
    assert events[-1]["name"] == "7 events were left out"
    sender.sent(1, frame)
    receiver.arrived(0, frame)
    assert drained(sender, 0)[-1]["id"] == drained(receiver, 1)[-1]["id"]


def test_a_full_trace_takes_only_rare_events(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "TRACE_FILE_BYTES", 1)
    path, timeline = tmp_path / "trace.json", Timeline(float)
    file = TraceFile(str(path), "job")
    file.add(b"", claim=True)
    timeline.activity_changed(0.0, False)
    timeline.sent(1, Frame(USER, 0, 0, b"x"))
    timeline.mark(0, "left")
    timeline.arrived(1, Frame(USER, 0, 0, b"x"))
    file.add(",\n".join(["", *timeline.drain(0, to_the_end=True)]).encode(), claim=False)
    assert [name for name in names(path) if name != "thread_name"] == ["left"]
