"""Greet every vp with one broadcast. Each peer receives it once, for the vps that it owns.

phoenix-run -n 4 examples/hello.py
"""

import os

import phoenix
from phoenix import P_broadcast, VpSet


async def main() -> None:
    await phoenix.once(P_broadcast, VpSet.all(), "hello")
    async for vps, greeting in phoenix.messages():
        share = vps.size / VpSet.all().size
        print(f"{greeting} from process {os.getpid()}, which owns {share:.0%} of the vps")


if __name__ == "__main__":
    phoenix.run(main)
