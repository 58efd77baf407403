"""Lets a collective's large arrays land in the receiver's own memory, without a copy.

The receiver posts the memory with the transport, and sends the key to the sender. The sender puts
that key on the frame of an ordinary message of the collective, and the transport then receives the
message's array into the posted memory.

The key is only a hint. A sender must not depend on its receiver's program, so it waits for a key
only briefly, and otherwise sends without one. The array then arrives in a buffer of its own and is
copied. Each rank counts the arrays that it expects from or aims at each other rank, and a key
carries that count, so a key that comes late is never taken for the next array's.
"""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import Final

import numpy as np

from phoenix._comm.blocking.progress import TICK_S
from phoenix._comm.collectives.channel import Carrier
from phoenix._transport.interface import Transport

# The body of a frame that announces a key: the collective's number, the array's, and the key.
KEY_BODY: Final = struct.Struct("<QQQ")
NO_KEY: Final = 0

# How long a collective waits for a key. The wait ends at the first tick after that.
PATIENCE_S = TICK_S


class BufferKeys:
    """The keys that one collective on this rank has posted, and those that it has been sent.

    Ranks are world ranks. Callers hold the driver's lock.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._posted: dict[int, memoryview] = {}  # by key
        self._expected: Counter[int] = Counter()  # arrays, by source
        self._aimed: Counter[int] = Counter()  # arrays, by destination
        self._keys: dict[tuple[int, int], int] = {}  # by destination and the array's number
        self._wake: Callable[[], None] | None = None  # while the collective waits for a key
        self._deadline = math.inf
        self._is_patient = True

    @property
    def is_waiting(self) -> bool:
        return self._wake is not None

    def post(self, source: int, place: memoryview | None) -> tuple[int, int]:
        """Post `place` for the next array from `source`. Return the array's number and the key."""
        key = NO_KEY
        if place is not None:
            place = np.frombuffer(place, np.uint8).data  # the only view of a new object
            key = self._transport.post_buffer(place)
            self._posted[key] = place
        self._expected[source] += 1
        return self._expected[source], key

    def withdraw(self, *, has_failed: bool = False) -> None:
        """Take back all the memory. If the collective has failed, a block may be half way in."""
        while self._posted:
            key, place = self._posted.popitem()
            if not self._transport.withdraw_buffer(key) and has_failed:
                self._transport.stop_filling(place)

    async def next_key(self, dest: int, carrier: Carrier) -> int:
        """Return the key for the next array to `dest`, or `NO_KEY` if none comes in time.

        After one wait in vain the collective waits no more, so late ranks delay it only once.
        """
        self._aimed[dest] += 1
        wanted = dest, self._aimed[dest]
        wakeup = carrier.new_wakeup()
        self._wake, self._deadline = wakeup.set, monotonic() + PATIENCE_S
        try:
            while wanted not in self._keys and self._is_patient:
                await carrier.wait(wakeup, lambda: f"for world rank {dest} to post its buffer")
        finally:
            self._wake = None
        return self._keys.pop(wanted, NO_KEY)

    def on_key(self, dest: int, index: int, key: int) -> None:
        self._keys[dest, index] = key
        if self._wake is not None:
            self._wake()

    def on_tick(self, now: float) -> None:
        if self._wake is not None and now >= self._deadline:
            self._is_patient = False
            self._wake()
