"""For programs that set up a race inside a simulation."""

from types import SimpleNamespace

import trio

from phoenix._runtime.current import PEER
from phoenix.testing._simulation import Simulation

LAST_VP = 2**64 - 1


def me():
    return PEER.get().me


def simulation():
    return PEER.get().simulation


def simulate(main, peers=2, **settings):
    """Run `main`, and give the simulation and every finished peer's result, by id."""
    job = Simulation(peers, limit_s=60, **settings)
    job.run(main)
    return job, {
        peer.me: peer.result
        for peer in job.everyone
        if peer.membership.ending.outcome == "finished"
    }


def results(main, peers=2, **settings):
    return simulate(main, peers, **settings)[1]


async def eventually(condition):
    """Wait in virtual time, away from any safe point."""
    while not condition():
        await trio.sleep(0.001)


def with_faults(script, peers=3, **settings):
    """A recovering simulation, beside which `await script(simulation)` runs."""
    defaults = {"recover": True, "checkpoint_every_s": 2e-3, "dead_after_s": 0.02, "erratic": True}
    job = Simulation(peers, limit_s=60, **defaults | settings)
    job.faults = SimpleNamespace(run=lambda: script(job))
    return job


def killing_when(condition, victim=0, **settings):
    """A recovering simulation, one peer of which is killed as soon as `condition()` holds."""

    async def script(job):
        while not condition():
            await trio.sleep(1e-4)
        job.crash(job.everyone[victim])

    return with_faults(script, **settings)
