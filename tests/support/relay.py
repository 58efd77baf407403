"""A program whose every cut has messages on their way."""

from collections import Counter

import trio

import phoenix
from phoenix import P_send

VPS = [index << 61 for index in range(8)]
HOPS = 30


async def deal():
    for place, vp in enumerate(VPS):
        await P_send(vp, (place, HOPS))


async def relay(runs=None):
    runs = Counter() if runs is None else runs
    visits = phoenix.Store("visits")

    async def start():
        runs["deal"] += 1
        await deal()

    await phoenix.once(start)
    async for vp, (place, left) in phoenix.messages():
        runs["hops"] += 1
        visits[vp] = visits.get(vp, 0) + 1
        await trio.sleep(2e-4)
        if left > 1:
            await P_send(VPS[(place + 1) % len(VPS)], (place + 1, left - 1))
    parts = await phoenix.gather(lambda vps: [count for _, count in visits.items(vps)])
    return [count for part in parts for count in part]


RIGHT = [HOPS] * len(VPS)
