"""Many peers leave or join at once: a thousand simulated ones, and 48 real ones."""

import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial

import harness
import psutil
import trio
from page import Block, Check, Row, at_most

import phoenix
from phoenix._runtime.current import PEER
from phoenix._runtime.launch_settings import Launch
from phoenix.testing._simulation import Simulation

JOB = harness.FOLDER / "recovery_job.py"


class Stopwatch:
    """Adds up the processor time of the calls that it wraps, counting nested ones once."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def wrap(self, owner: object, name: str) -> None:
        method = getattr(owner, name)

        def timed(*arguments: object) -> object:
            self._depth += 1
            began_at = time.thread_time()
            try:
                return method(*arguments)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else time.thread_time() - began_at

        setattr(owner, name, timed)


def simulate(peers: int) -> dict[str, float]:
    """A gather, then a tenth of the peers leave, and then as many join."""
    job, figures, watch = Simulation(peers), {}, Stopwatch()

    def sent_bytes() -> int:
        return sum(sent for sent, _ in job.lives[0].transport.stats().traffic.values())

    async def change(name: str, begin: Callable[[], object], members: int) -> None:
        leader, began_s = job.lives[0].membership.coordinator, watch.seconds
        begin()
        while len(leader.roster.members) != members or leader.moves.moving or leader.must_rebalance:
            await trio.sleep(0.01)
        figures[name] = watch.seconds - began_s

    async def leave_and_join() -> None:
        life, leavers = job.lives[0], job.everyone[5::10]
        for owner, name in (life.dispatcher, "poll"), (life.dispatcher, "apply"):
            watch.wrap(owner, name)
        watch.wrap(life.membership, "tick")
        await change("leave", lambda: [job.leave(peer) for peer in leavers], peers - len(leavers))
        await change("join", lambda: [job.join() for _ in leavers], peers)

    async def main() -> None:
        before = await phoenix.once(sent_bytes)
        await phoenix.gather(lambda _: bytes(1024))
        figures["gather"] = await phoenix.once(sent_bytes) - before
        if PEER.get().me == 0:
            # The other peers wait in messages() meanwhile, which cannot end without this one.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(phoenix.P_recv)
                await leave_and_join()
                nursery.cancel_scope.cancel()
        async for _ in phoenix.messages():
            pass

    job.run(main)
    return figures


def simulated(quick: bool) -> Iterator[Block]:
    peers = 40 if quick else 1000
    figures = simulate(peers)
    for change in "leave", "join":
        figure = (
            f"{peers // 10} of {peers:,} peers {change} at once: the leader's processor time, s"
        )
        yield Row(figure, figures[change], target=at_most(5))
    figure = f"A `gather` of 1 KiB from each of {peers:,} peers: MB that the leader sends"
    yield Row(figure, figures["gather"] / 1e6, target=at_most(20))


def terminate_half(peers: int, *flags: str) -> harness.Figures:
    """Signal the older half of the peers, the leader among them, and wait for them to exit."""
    command = harness.phoenix_command(peers, "-v", *flags, JOB, "crowded", peers)
    with harness.running(command, stderr=subprocess.STDOUT) as job:
        pids = [int(harness.await_line(job, rf"peer {n} \(.*pid (\d+)")[1]) for n in range(peers)]
        harness.await_line(job, "^stepping")
        leavers, began_at = list(map(psutil.Process, pids[: peers // 2])), time.monotonic()
        for leaver in leavers:
            leaver.terminate()
        psutil.wait_procs(leavers, timeout=2 * Launch.grace_s)
        seconds = time.monotonic() - began_at
        output, _ = job.communicate(timeout=120)
    is_clean = job.returncode == 0 and "was lost" not in output
    return {"seconds": seconds, "left": is_clean and output.count(") left")}


def real(quick: bool) -> Iterator[Block]:
    peers = 4 if quick else 48
    for flags in (), ("--recover",):
        figures = harness.repeat(partial(terminate_half, peers, *flags), 1 if quick else 2)
        have_left = all(count == peers // 2 for count in figures["left"].values)
        is_in_time = have_left and max(figures["seconds"].values) <= Launch.grace_s
        check = Check(f"all leave within the grace of {Launch.grace_s:g} s", is_in_time)
        figure = f"{peers // 2} of {peers} peers get SIGTERM{', with `--recover`' * len(flags)}, s"
        yield Row(figure, figures["seconds"], target=check)
