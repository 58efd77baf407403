import pytest

from phoenix._transport import posted as landing
from phoenix._transport.frame import CALL, DATA
from phoenix._transport.framing import Decoder, chunks

PAYLOAD = bytes(range(256)) * 40


def carried(key):
    frame = landing.aimed((CALL, 3, 7, b"body", [memoryview(b"first"), memoryview(PAYLOAD)]), key)
    [arrived] = Decoder().feed(b"".join(b"".join(chunk) for chunk in chunks(DATA, frame)))
    assert arrived[:4] == (CALL, 3, 7, b"body")
    assert [bytes(buffer) for buffer in arrived[4]] == [b"first", PAYLOAD]
    return arrived[4][-1]


@pytest.mark.parametrize("room", [0, 5])
def test_the_last_buffer_lands_where_it_was_aimed(room):
    posted = bytearray(len(PAYLOAD) + room)
    key = landing.post(memoryview(posted))
    assert carried(key).obj is posted
    assert posted == PAYLOAD + bytes(room)
    assert not landing.withdraw(key)


def test_a_buffer_that_is_too_small_is_left_alone():
    posted = bytearray(len(PAYLOAD) - 1)
    carried(landing.post(memoryview(posted)))
    assert not any(posted)


def test_a_withdrawn_buffer_is_left_alone():
    posted = bytearray(len(PAYLOAD))
    key = landing.post(memoryview(posted))
    assert landing.withdraw(key)
    carried(key)
    assert not any(posted)
