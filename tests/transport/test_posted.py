import pytest

from phoenix._transport.frame import DATA, DirectFrame
from phoenix._transport.framing import Decoder, chunks
from phoenix._transport.posted import PostedBuffers
from tests.support.frames import plain

PAYLOAD = bytes(range(256)) * 40
BUFFERS = PostedBuffers()


def carried(key):
    frame = DirectFrame(2, 3, 7, b"body", [memoryview(b"first"), memoryview(PAYLOAD)], key)
    [arrived] = Decoder(BUFFERS).feed(b"".join(b"".join(chunk) for chunk in chunks(DATA, frame)))
    assert plain(arrived) == DirectFrame(2, 3, 7, b"body", [b"first", PAYLOAD], key)
    return arrived.buffers[-1]


@pytest.mark.parametrize("room", [0, 5])
def test_the_last_buffer_lands_where_it_was_aimed(room):
    posted = bytearray(len(PAYLOAD) + room)
    key = BUFFERS.post(memoryview(posted))
    assert carried(key).obj is posted
    assert posted == PAYLOAD + bytes(room)
    assert not BUFFERS.withdraw(key)


def test_a_buffer_that_is_too_small_is_left_alone():
    posted = bytearray(len(PAYLOAD) - 1)
    carried(BUFFERS.post(memoryview(posted)))
    assert not any(posted)


def test_a_withdrawn_buffer_is_left_alone():
    posted = bytearray(len(PAYLOAD))
    key = BUFFERS.post(memoryview(posted))
    assert BUFFERS.withdraw(key)
    carried(key)
    assert not any(posted)
