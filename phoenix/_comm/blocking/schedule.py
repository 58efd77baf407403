"""Records what one rank does in a small collective, as a list of steps for the C extension.

The steps come from running the collective's own coroutine on placeholders, with a carrier that
sends nothing. So the extension sends the same messages as the Python code and combines values in
the same order. A rank that uses the extension can therefore share a collective with one that does
not, and Python can take over a collective that the extension has begun.
"""

from __future__ import annotations

import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple
from zlib import crc32

import numpy as np

from phoenix import _codec as codec
from phoenix._comm.blocking.driver import BlockingContext
from phoenix._comm.collectives.channel import Channel, CollectiveLog, Envelope
from phoenix._comm.collectives.reduce_ops import Combiner

# _native/collectives.c has the same numbers, and the same order of fields.
SEND, RECEIVE, COMBINE = range(3)
# How a value travels: as bytes of a fixed size that end the body, as the frame's buffer, as a
# msgpack float that ends the body, or as msgpack bytes of any size up to a limit.
IN_BODY, IN_BUFFER, AS_FLOAT, AS_BYTES = range(4)
_MOST_STEPS: Final = 64

# An encoded envelope of collective 0 begins with the head of an array, and then that number.
_START: Final = b"\x96\x00"
_EMPTY_BYTES: Final = b"\xc4\x00"


class Step(NamedTuple):
    """One step. Value 0 is the rank's input, and value n is what the nth step has given."""

    action: int
    rank: int = 0  # the world rank to send to or receive from
    left: int = 0  # the value to send, or the left operand
    right: int = 0
    envelope: bytes = b""  # the encoded envelope, between the collective's number and the value


class Schedule(NamedTuple):
    """One rank's part in a collective."""

    signature: str
    checksums: bytes  # see `_checksums`
    form: int
    value_bytes: int
    reduction: int  # as `find_reduction` gave it
    steps: tuple[Step, ...]
    result: int  # the value that the collective returns


@dataclass(frozen=True)
class _RecordedValue:
    """Stands for a value while a collective is recorded."""

    number: int


def record(
    context: BlockingContext,
    signature: str,
    run: Callable[[Channel, Any, Combiner], Awaitable[Any]],
    sample: Any,
    reduction: int = -1,
    most_bytes: int = 0,
) -> Schedule | None:
    """Record `run(channel, value, op)`, which must pass values on whole. None if it is too long.

    `sample` is like the values in type and size, and consists of zeros. If the values are bytes
    whose size only the sender knows, `sample` is empty and `most_bytes` is the limit of that size.
    """
    form, value_bytes = _form_of(sample, most_bytes)
    recorder = _Recorder(context, signature, sample, form, value_bytes)

    async def operate() -> Any:
        return await run(recorder.channel, _RecordedValue(0), Combiner(recorder.combine))

    try:
        operate().send(None)
    except StopIteration as stop:
        steps, result = tuple(recorder.steps), stop.value.number if stop.value else 0
        if len(steps) > _MOST_STEPS:
            return None
        return Schedule(
            signature, _checksums(signature), form, value_bytes, reduction, steps, result
        )
    raise AssertionError("a recorded collective never waits")


def _checksums(signature: str) -> bytes:
    """Return what the extension needs for `crc32(signature, number)`, as `Channel.sign` takes it.

    That is the checksum for number 0, and then how each bit of the number changes it. A CRC is
    linear, so those changes can be combined by exclusive or.
    """
    text = signature.encode()
    first = crc32(text, 0)
    return struct.pack("33I", first, *(crc32(text, 1 << bit) ^ first for bit in range(32)))


def _form_of(sample: Any, most_bytes: int) -> tuple[int, int]:
    if most_bytes:
        return AS_BYTES, most_bytes
    if sample is None:
        return IN_BODY, 0
    if not isinstance(sample, bytes | np.ndarray):  # a float, or a list of one
        return AS_FLOAT, struct.calcsize("d")
    return IN_BUFFER if codec.encode(sample)[1] else IN_BODY, len(bytes(sample))


class _Recorder:
    """A `Carrier` that notes each send, and answers each wait at once with a new placeholder."""

    def __init__(
        self, context: BlockingContext, signature: str, sample: Any, form: int, value_bytes: int
    ) -> None:
        self.rank, self.size, self.network = context.rank, context.size, context.network
        self.steps: list[Step] = []
        self.channel = Channel(self, CollectiveLog())
        self.channel.sign(signature)
        self._members, self._sample = context.members, sample
        # How an encoded sample ends. The extension puts the real value in place of this.
        self._ending = {AS_BYTES: _EMPTY_BYTES, IN_BUFFER: b""}.get(form, bytes(value_bytes))

    async def transmit(self, dest: int, envelope: Envelope, give: bool) -> None:
        value = envelope.value.number if envelope.value else 0
        self._add(Step(SEND, self._members[dest], value, envelope=self._encoded(envelope)))

    async def transmit_to_all(self, envelope: Envelope) -> None:
        for rank in range(self.size):
            if rank != self.rank:
                await self.transmit(rank, envelope, False)

    def new_wakeup(self) -> _Recorder:
        return self

    def set(self) -> None:
        pass

    async def wait(self, wakeup: Any, why: Callable[[], str], /) -> None:
        channel = self.channel
        assert channel.awaited is not None
        source, sequence = channel.awaited
        envelope = Envelope(0, source, sequence, channel.signature, channel.plan, None)
        value = self._add(Step(RECEIVE, self._members[source], envelope=self._encoded(envelope)))
        channel.accept(envelope._replace(value=value))

    def combine(self, left: _RecordedValue, right: _RecordedValue) -> _RecordedValue:
        return self._add(Step(COMBINE, left=left.number, right=right.number))

    def _add(self, step: Step) -> _RecordedValue:
        self.steps.append(step)
        return _RecordedValue(len(self.steps))

    def _encoded(self, envelope: Envelope) -> bytes:
        body, _ = codec.encode((*envelope[:-1], self._sample))
        assert body.startswith(_START) and body.endswith(self._ending)
        return body.removeprefix(_START).removesuffix(self._ending)
