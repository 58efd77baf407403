"""Every part of the space writes to every other, in rounds, until the file `stop` appears.

It fails unless each message arrives once, whole and in order.
"""

import os
import signal
import socket
from ctypes import PyDLL
from pathlib import Path

import numpy as np
import trio

import phoenix

VPS = [index << 60 for index in range(16)]
BURST = 3
TEXT = "the quick brown fox"
BULK = np.arange(int(os.environ.get("BULK", 1000)), dtype=float)


async def write(vps, round_number):
    order = Path(f"hold-{socket.gethostname()}")
    if order.exists():
        seconds = int(order.read_text())
        order.unlink()
        PyDLL(None).sleep(seconds)  # keeps the GIL
    for source in filter(vps.__contains__, VPS):
        for number in range(round_number * BURST, (round_number + 1) * BURST):
            for dest in VPS:
                bulk = BULK + number if number % BURST == 1 else None
                await phoenix.P_send(dest, (source, number, TEXT, bulk))
    return socket.gethostname()


async def end_round(round_number, writers):
    with open("rounds", "a") as rounds:
        print(round_number, *sorted(set(writers)), file=rounds)
    await trio.sleep(0.03)
    return Path("stop").exists()


async def main():
    heard = phoenix.Store("heard")
    rounds, writers = 0, []
    while not await phoenix.once(end_round, rounds, writers):
        writers = await phoenix.gather(lambda vps, number=rounds: write(vps, number))
        async for vp, (source, number, text, bulk) in phoenix.messages():
            counts = heard.setdefault(vp, {})
            assert (number, text) == (counts.get(source, 0), TEXT)
            assert bulk is None or np.array_equal(bulk, BULK + number)
            counts[source] = number + 1
        rounds += 1
    parts = await phoenix.gather(lambda vps: [counts for _, counts in heard.items(vps)])
    found = [counts for part in parts for counts in part]
    assert found == [dict.fromkeys(VPS, rounds * BURST)] * len(VPS), found
    await phoenix.once(print, "all arrived")


signal.alarm(300)  # or a test run that is killed would leave this running for ever
phoenix.run(main)
