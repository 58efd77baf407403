"""Splitting a batch puts each message where a search for its vp would, and keeps their order."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix import ProtocolError, VpSet, _codec
from phoenix._space.ownership import Ownership
from phoenix._transport import batch_frame
from phoenix._transport.frame import TO_EACH, USER, Frame
from phoenix._transport.frame_queue import FrameQueue

# Neighbours among these are equal as floats.
EDGES = [0, 1, 2, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1]
vp_lists = st.lists(st.sampled_from(EDGES), min_size=1, max_size=10)
vp_sets = st.sets(st.sampled_from(EDGES)).map(VpSet.of)


def numbered(vps):
    [frame] = batch_frame.frames_of(0, np.array(vps, np.uint64), np.arange(len(vps)))
    return frame


def pairs(frame):
    if frame is None:
        return []
    vps, values = batch_frame.arrays_of(frame)
    return list(zip(values.tolist(), vps.tolist(), strict=True))


@given(vp_lists, vp_sets, st.booleans())
def test_a_set_divides_a_batch(vps, chosen, is_inverted):
    chosen = ~chosen if is_inverted else chosen
    inside, outside = batch_frame.divided_rows(numbered(vps), chosen)
    assert pairs(inside) == [pair for pair in enumerate(vps) if pair[1] in chosen]
    assert pairs(outside) == [pair for pair in enumerate(vps) if pair[1] not in chosen]


@given(vp_lists, st.lists(vp_sets, max_size=3))
def test_each_holder_gets_one_part(vps, shares):
    ownership = Ownership.equal([0, 900])
    for peer, share in enumerate(shares):
        ownership = ownership.assign(share, peer)
    expected = {}
    for pair in enumerate(vps):
        expected.setdefault(ownership.holder(pair[1]), []).append(pair)
    parts = [(peer, pairs(part)) for peer, part in batch_frame.by_holder(numbered(vps), ownership)]
    assert sorted(parts) == sorted(expected.items())


def test_a_batch_that_is_read_from_disk_a_message_at_a_time_keeps_its_place_and_count():
    queue, received = FrameQueue(memory_bytes=0), []
    for vps in [1, 2, 3], [4], [5, 6]:
        queue.append(numbered(vps))
    while queue:
        assert queue.messages == 6 - len(received)
        (vp, _), rest = batch_frame.first_and_rest(queue.popleft())
        received.append(vp)
        if rest is not None:
            queue.appendleft(rest)
    assert received == [1, 2, 3, 4, 5, 6] and queue.messages == 0


@pytest.mark.parametrize(
    ("template", "sizes"),
    [(np.empty(0), sizes) for sizes in ([], [8], [0, 0], [9, 8], [16, 15], [16, 8], [8, 16])]
    + [(1.5, [8, 8]), (np.array(1.5), [8, 8])],
)
def test_a_malformed_batch_is_refused(template, sizes):
    buffers = [memoryview(bytearray(size)) for size in sizes]
    frame = Frame(USER, 0, TO_EACH, _codec.encode(template)[0], buffers)
    for read in batch_frame.arrays_of, batch_frame.first_and_rest:
        with pytest.raises(ProtocolError):
            read(frame)
