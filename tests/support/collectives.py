"""Ranks in memory, with no runtime, whose messages arrive in a seeded order and are counted."""

import random
import types
from collections import Counter

import numpy as np

from phoenix import _codec as codec
from phoenix._comm import collectives
from phoenix._comm.collectives.channel import Channel, CollectiveLog, audit, new_envelope
from phoenix._comm.collectives.cost_model import network
from phoenix.errors import DeadlockError

SIZES = range(1, 18)


def names(collective, auto=True):
    return [*["auto"] * auto, *collectives.ALGORITHMS[collective].by_name]


def array_bytes(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(array_bytes, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0


def bits(value):
    """Equal for two values only if they agree in type, shape, dtype and every bit."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [bits(item) for item in value]
    return repr(value)


class Flag:
    is_set = False

    def set(self):
        self.is_set = True


class TimedChannel(Channel):
    async def recv(self, source, aside=False):
        index = -1 if aside else self._received.get(source, 0)
        value = await super().recv(source, aside)
        self.carrier.note_arrival(self.number, source, index)
        return value


class Member:
    """A `Carrier`, with the collectives as methods.

    Its clocks are pairs, (steps, bytes), for a network where a rank can send one message and
    receive one at a time.
    """

    def __init__(self, group, rank):
        self.group, self.rank, self.size, self.network = group, rank, group.size, group.network
        self.log = CollectiveLog()
        self.log.bind(rank)
        self.now = self.can_send = self.can_receive = np.zeros(2)

    def __getattr__(self, name):
        collective = getattr(collectives, name)
        return lambda *args, **kwargs: collective(TimedChannel(self, self.log), *args, **kwargs)

    async def transmit(self, dest, envelope, give):
        number, _, index, *_ = envelope
        length = np.array([1, array_bytes(envelope[-1])])
        start = np.maximum(self.now, self.can_send)
        self.can_send = start + length
        self.group.departures[number, self.rank, dest, index] = start, length
        self.group.sent[self.rank, dest] += length[1]
        self.group.messages += 1
        self.group.in_flight.append(
            (dest, envelope if give else new_envelope(codec.copy(envelope[:])))
        )

    async def transmit_to_all(self, envelope):
        self.group.broadcasts += 1
        for dest in set(range(self.size)) - {self.rank}:
            await self.transmit(dest, envelope, False)

    def note_arrival(self, number, source, index):
        start, length = self.group.departures[number, source, self.rank, index]
        self.can_receive = np.maximum(start, self.can_receive) + length
        self.now = np.maximum(self.now, self.can_receive)

    def new_wakeup(self):
        return Flag()

    @types.coroutine
    def wait(self, signal, why):
        yield signal, why
        signal.is_set = False


class Group:
    def __init__(self, size, peers=None, prices="", seed=0):
        self.size = size
        self.network = network(peers or size, prices)
        self.members = [Member(self, rank) for rank in range(size)]
        self.in_flight = []
        self.departures = {}
        self.sent = Counter()  # array bytes, by (source, dest)
        self.messages = self.broadcasts = 0
        self._random = random.Random(seed)

    @property
    def longest_path(self):
        """(steps, bytes)"""
        return tuple(np.max([member.now for member in self.members], axis=0))

    def run(self, program):
        """The results of `await program(member)`, by rank."""

        async def start(member):
            return await program(member)

        tasks = [start(member) for member in self.members]
        try:
            results = self._drive(tasks)
        finally:
            for task in tasks:
                task.close()
        audit({member.rank: member.log.summary() for member in self.members})
        return [results[rank] for rank in range(self.size)]

    def _drive(self, tasks):
        results, waiting, ready = {}, {}, list(range(self.size))
        while len(results) < self.size:
            if not ready and not self.in_flight:
                raise DeadlockError("; ".join(why() for _, why in waiting.values()))
            pick = self._random.randrange(len(ready) + len(self.in_flight))
            if pick < len(ready):
                rank = ready.pop(pick)
                try:
                    waiting[rank] = tasks[rank].send(None)
                except StopIteration as stop:
                    results[rank] = stop.value
            else:
                rank, envelope = self.in_flight.pop(pick - len(ready))
                self.members[rank].log.deliver(envelope)
            if rank in waiting and waiting[rank][0].is_set:
                del waiting[rank]
                ready.append(rank)
        return results


def run(size, program, **options):
    return Group(size, **options).run(program)
