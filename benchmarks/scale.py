"""The runtime on many simulated peers: a broadcast, and then a join."""

from collections.abc import Iterator

import harness
import trio
from page import Block, Row, at_most

import phoenix
from phoenix._runtime.current import PEER
from phoenix.testing._simulation import Simulation

HOP_S = 0.001


def simulate(peers: int) -> dict[str, object]:
    job = Simulation(peers, latency_s=HOP_S, bytes_per_s=1e15)
    figures: dict[str, object] = {"Simulated peers": peers}
    arrivals: list[float] = []

    async def broadcast() -> None:
        sent_at = trio.current_time()
        await phoenix.P_broadcast(phoenix.VpSet.all(), None)
        await trio.sleep(40 * HOP_S)
        figures["Hops"] = round((max(arrivals) - sent_at) / HOP_S)
        figures["Copies"] = job.traffic.messages.total()

    async def join() -> None:
        before = job.traffic.control.total()
        joiner = job.join()
        await trio.sleep(60 * HOP_S)
        links = sorted(len(peer.transport.links) for peer in job.everyone)
        figures["Control messages for a join"] = job.traffic.control.total() - before
        figures["Joiner's share / fair"] = f"{joiner.holdings.owned.size * (peers + 1) / 2**64:.2f}"
        figures["Links: median, most but the leader"] = f"{links[peers // 2]}, {links[-2]}"
        figures["Intervals in the map"] = len(joiner.delivery.router.ownership)

    async def listen() -> None:
        if PEER.get().me < peers:
            await phoenix.P_recv()
            arrivals.append(trio.current_time())

    async def main() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            await phoenix.once(broadcast)
        await phoenix.once(join)

    job.run(main)
    return figures


def measure(quick: bool) -> Iterator[Block]:
    counts = (4, 16) if quick else (16, 128, 1024)
    runs = [simulate(peers) for peers in counts]
    yield harness.table(list(runs[0]), [list(run.values()) for run in runs])
    peers = counts[-1]
    for name, bound in ("Hops", peers.bit_length() - 1), ("Copies", peers - 1):
        yield Row(f"{name} on {peers:,} peers", runs[-1][name], target=at_most(bound))
