from phoenix import _limits
from phoenix._transport.frame import BULK, CONTROL, DATA, USER, Frame
from phoenix._transport.framing import CHUNK_BYTES, Decoder
from phoenix._transport.outbox import Outbox


def frame(name, data=None):
    return Frame(USER, 0, name, b"", () if data is None else [memoryview(data)])


class Wire:
    def __init__(self):
        self.outbox, self.decoder, self.frames = Outbox(), Decoder(), []

    def write(self, count):
        self.outbox.refill()
        data = b"".join(self.outbox.batch)[:count]
        self.outbox.advance(len(data))
        self.frames += self.decoder.feed(data)

    def drain(self):
        while self.outbox.refill():
            self.write(300_001)
        return [frame.dest for frame in self.frames]


def test_control_overtakes_and_the_other_lanes_take_turns():
    wire = Wire()
    wire.outbox.put(DATA, frame(1, bytes(6 * CHUNK_BYTES)))
    wire.outbox.put(DATA, frame(2))
    wire.write(10)
    wire.outbox.put(BULK, frame(3, bytes(2 * CHUNK_BYTES)))
    wire.outbox.put(CONTROL, frame(4, bytes(3 * CHUNK_BYTES)))
    assert wire.drain() == [4, 3, 1, 2]


def test_a_parcel_detached_half_way_no_longer_reads_the_senders_memory():
    wire, data = Wire(), bytearray(b"a" * 3 * CHUNK_BYTES)
    pending = wire.outbox.put(DATA, frame(1, data))
    wire.write(1000)
    pending.detach()
    data.clear()  # raises while any view is left
    wire.drain()
    assert pending.written
    assert wire.frames[0].buffers[0] == b"a" * 3 * CHUNK_BYTES


def test_a_backlog_goes_to_disk_and_keeps_its_order_and_its_parcels(monkeypatch):
    monkeypatch.setattr(_limits, "QUEUE_MEMORY_BYTES", 10_000)
    wire, last = Wire(), bytearray(b"last")
    for name in range(500):
        wire.outbox.put(DATA, frame(name))
    pending = wire.outbox.put(DATA, frame(500, last))
    pending.awaited = True
    last.clear()
    assert not pending.written
    assert wire.drain() == list(range(501))
    assert pending.written and wire.outbox.owes_notice
    assert wire.frames[-1].buffers[0] == b"last"


def test_streams_are_drawn_only_when_there_is_room():
    wire, drawn = Wire(), []

    def pieces(names):
        for name in names:
            drawn.append(name)
            yield frame(name, bytes(CHUNK_BYTES // 2))

    wire.outbox.streams += [pieces([1, 2]), pieces([]), pieces([3])]
    wire.write(10)
    assert drawn == [1]
    assert wire.drain() == [1, 2, 3]


def test_a_buffer_that_lingers_through_a_reconnection_is_not_read_once_given_back():
    outbox, lent = Outbox(), bytearray(b"x" * 600_000)
    outbox.is_worth_lingering = lambda _: True
    pending = outbox.put(DATA, frame(1, lent))
    outbox.refill()
    outbox.advance(sum(map(len, outbox.batch)))
    assert not pending.written
    outbox.rewind(0)
    outbox.give_back()
    assert pending.written
    lent[:] = bytes(len(lent))
    [whole] = Decoder().feed(b"".join(outbox.batch))
    [arrived] = whole.buffers
    assert set(arrived) == {ord("x")}


def test_detaching_many_parcels_copies_the_batch_ahead_of_them_once(monkeypatch):
    wire, copied, lent = Wire(), [], bytearray(b"x" * 600_000)
    monkeypatch.setattr(
        "phoenix._transport.outbox.copy_of",
        lambda piece: copied.append(len(piece)) or memoryview(bytes(piece)),
    )
    for _ in range(2):
        first = wire.outbox.put(DATA, frame(0, lent))
        wire.write(100)
        for number in range(1, 20):
            wire.outbox.put(DATA, frame(number)).detach()
        first.detach()
        lent[:] = bytes(len(lent))
        assert wire.drain() == list(range(20))
        assert set(wire.frames[0].buffers[0]) == {ord("x")}
        lent[:], wire.frames = b"x" * len(lent), []
    assert sum(copied) < 2 * len(lent)
