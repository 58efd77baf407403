import tempfile
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoenix._transport.frame import USER, Frame
from phoenix._transport.frame_queue import FrameQueue
from phoenix.errors import ResourceError
from tests.support.frames import frames, plain


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from([0, 500, 10**6]), st.lists(st.none() | frames, max_size=30))
def test_frames_come_out_in_order_whatever_the_limit(memory_bytes, steps):
    queue, model = FrameQueue(memory_bytes), deque()
    for frame in steps + [None] * len(steps):
        if frame is not None:
            queue.append(frame)
            model.append(frame)
        elif model:
            assert plain(queue.popleft()) == plain(model.popleft())
        assert len(queue) == len(model)
        assert queue.map(plain) == list(map(plain, model))
    with pytest.raises(IndexError):
        queue.popleft()


def test_frames_past_the_limit_leave_memory():
    queue, data = FrameQueue(1000), bytearray(b"a" * 1000)
    for _ in range(2):
        queue.append(Frame(USER, 0, 0, b"", [memoryview(data)]))
    data[:] = b"b" * 1000
    assert [bytes(queue.popleft().buffers[0][:1]) for _ in range(2)] == [b"b", b"a"]


@pytest.mark.parametrize("failing", range(1, 6))
def test_a_map_that_fails_leaves_the_queue_as_it_was(failing):
    def convert(frame):
        if frame.dest == failing:
            raise MemoryError

    queue = FrameQueue(0)
    for vp in range(6):
        queue.append(Frame(USER, 0, vp, b"x", ()))
        if vp == 3:
            queue.popleft()  # so that one file is read, and another written
    with pytest.raises(MemoryError):
        queue.map(convert)
    queue.append(Frame(USER, 0, 6, b"x", ()))
    assert [queue.popleft().dest for _ in range(len(queue))] == [1, 2, 3, 4, 5, 6]


def test_a_closed_queue_is_empty():
    queue = FrameQueue(300)
    for vp in range(5):
        queue.append(Frame(USER, 0, vp, b"x", ()))
    queue.close()
    assert not queue


def test_a_full_disk_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda prefix: open("/dev/full", "w+b"))  # noqa: SIM115
    queue = FrameQueue(0)
    for _ in range(2):
        with pytest.raises(ResourceError, match=r"No space left on device.*TMPDIR"):
            queue.append(Frame(USER, 0, 0, bytes(1_000_000), ()))
    queue.close()
