import re
from pathlib import Path

import pytest

from phoenix import PhoenixError, _limits
from phoenix._comm.spill_store import SpillStore
from phoenix._protocol.messages import Outcome, Signature
from phoenix._storage.result_log import ResultLog
from phoenix._transport.frame import USER, Frame
from phoenix._transport.frame_queue import FrameQueue

UNITS = {"": 1, "KiB": _limits.KIB, "MiB": _limits.MIB, "GiB": _limits.GIB}


def test_the_docs_give_the_present_values():
    page = (Path(__file__).parents[1] / "docs/reference/limits.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) ?(\w*) \|", page, re.MULTILINE)
    assert len(rows) == page.count("\n| `") > 0
    for name, number, unit in rows:
        assert getattr(_limits, name) == int(number.replace(",", "")) * UNITS[unit], name


def test_a_queue_refuses_to_spill_past_the_limit_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(_limits, "SPILL_BYTES", 250)
    queue = FrameQueue(memory_bytes=0)
    frames = [Frame(USER, 0, vp, bytes(100), ()) for vp in range(3)]
    queue.append(frames[0])
    queue.append(frames[1])
    with pytest.raises(PhoenixError, match="limit of 250 bytes"):
        queue.append(frames[2])
    assert queue.popleft() == frames[0]
    queue.append(frames[2])
    assert [queue.popleft(), queue.popleft()] == frames[1:]


def test_messages_for_ranks_do_not_spill_past_the_limit(monkeypatch):
    monkeypatch.setattr(_limits, "SPILL_BYTES", 1500)
    spill_store = SpillStore()
    spill_store.room_bytes = 0
    ticket = spill_store.keep(bytes(1000))
    with pytest.raises(PhoenixError, match="limit of 1,500 bytes"):
        spill_store.keep(bytes(1000))
    assert spill_store.take(ticket) == bytes(1000)
    spill_store.close()


def test_the_record_does_not_grow_past_the_limit(monkeypatch):
    monkeypatch.setattr(_limits, "RECORD_BYTES", 1500)
    record, outcome = ResultLog(memory_bytes=0), Outcome(Signature("once", b"", ""), [bytes(1000)])
    record.append(outcome)
    with pytest.raises(PhoenixError, match="limit of 1,500 bytes"):
        record.append(outcome)
    assert record.length == 1
    record.close()
