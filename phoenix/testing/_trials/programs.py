"""The programs of the fault trials. Each has one right result, whatever happens to its job."""

from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import trio

from phoenix._api import batches, messaging, task_farm
from phoenix._api.job_wide_calls import gather, messages, once
from phoenix._api.keys import vp_of
from phoenix._api.steps import steps
from phoenix._api.store import Store
from phoenix._ranks.comm import Comm
from phoenix._ranks.rank import Rank
from phoenix._ranks.run import run_ranks
from phoenix.linalg import Matrix, lu_factor, lu_solve, matmul, solve

NAP_S = 300e-6
_STEPS = 8


def mix(*numbers: int) -> int:
    """Hash the numbers, so that the result changes if one is lost, repeated or out of order."""
    mixed = 0
    for number in numbers:
        mixed = (mixed * 1_000_003 + number + 1) % (2**61 - 1)
    return mixed


async def _entries(store: Store[Any]) -> dict[int, Any]:
    return dict(pair for part in await gather(store.items) for pair in part)


async def relay() -> Any:
    """Tokens hop between vps. Other messages wait through a call, and must keep their order."""
    visits: Store[int] = Store("visits")
    queues: Store[list[int]] = Store("queues")

    async def launch() -> None:
        for token in range(4):
            await messaging.P_send(vp_of(token), ("hop", 6, np.full(1100, token)))
        for number in range(6):
            await messaging.P_send(vp_of(number % 2), ("queue", number, None))

    await once(launch)
    await once(trio.sleep, NAP_S)
    async for vp, (kind, number, payload) in messages():
        if kind == "queue":
            queues.setdefault(vp, []).append(number)
            continue
        visits[vp] = visits.get(vp, 0) + int(payload.sum()) + 1
        await trio.sleep(NAP_S)
        if number:
            await messaging.P_send(vp_of(mix(vp, number) % 7), ("hop", number - 1, payload))
    return await _entries(visits), await _entries(queues)


async def scatter() -> Any:
    """Batches wait through a call, and are then taken whole or a message at a time, in order."""
    queues: Store[list[int]] = Store("scattered")  # a trial may run `relay` too, in the same job
    totals: Store[int] = Store("totals")
    numbers = np.arange(24)

    async def launch() -> None:
        for part in np.split(numbers, 3):
            await batches.P_send_many(vp_of(part % 5), part)
            await messaging.P_send(vp_of(0), -int(part[0]))

    await once(launch)
    await once(trio.sleep, NAP_S)
    async for vp, number in messages():
        queues.setdefault(vp, []).append(int(number))
        await trio.sleep(NAP_S / 4)
    await once(batches.P_send_many, vp_of(numbers % 7), numbers, "max")
    async for vps, values in messages(batches=True):
        for vp, number in zip(vps.tolist(), values.tolist(), strict=True):
            totals[vp] = totals.get(vp, 0) + number
        await trio.sleep(NAP_S)
        onward = values[values >= 6] - 6
        await batches.P_send_many(vp_of(onward), onward)
    return await _entries(queues), await _entries(totals)


async def sweep() -> Any:
    """Each item of a `map` also sends a message, which shows any item that is counted twice."""
    runs: Store[int] = Store("runs")

    async def square(item: int) -> int:
        await trio.sleep(NAP_S * (1 + item % 3))
        await messaging.P_send(vp_of(item), None)
        return item * item

    squares = await task_farm.map(square, range(12))
    async for vp, _ in messages():
        runs[vp] = runs.get(vp, 0) + 1
    return squares, await _entries(runs)


class _Stepper(Rank):
    """A rank that takes a fixed number of steps, and calls `exchange` in each."""

    async def setup(self) -> None:
        self.value, self.steps = self.comm.rank, 0
        await self.prepare()

    async def prepare(self) -> None:
        pass

    async def exchange(self) -> None:
        pass

    async def step(self) -> bool:
        await trio.sleep(NAP_S * (1 + self.comm.rank % 2) / 2)
        await self.exchange()
        self.steps += 1
        return self.steps < _STEPS

    async def finish(self) -> Any:
        return self.value


class Lockstep(_Stepper):
    """Ranks that use a ring and a sub-communicator, and rebuild a transient attribute."""

    transient = ("weight",)

    async def prepare(self) -> None:
        self.half = await self.comm.split(self.comm.rank % 2)
        await self.arrived()

    async def arrived(self) -> None:
        self.weight: Callable[[int], int] = lambda number: number % 1000

    async def exchange(self) -> None:
        rank, size = self.comm.rank, self.comm.size
        passed = await self.comm.sendrecv(self.value, (rank + 1) % size, (rank - 1) % size)
        self.value = mix(self.value, passed, await self.half.allreduce(self.weight(passed)))


class Leapfrog(_Stepper):
    """Pairs of ranks, in which each ends its step only in the middle of the other's."""

    async def prepare(self) -> None:
        if self.comm.rank % 2:
            self.value = await self.comm.recv()

    async def exchange(self) -> None:
        await self.comm.send(self.value, self.comm.rank ^ 1)
        if not self.comm.rank % 2 or self.steps < _STEPS - 1:
            self.value = mix(self.value, await self.comm.recv())


class Overlap(_Stepper):
    """Ranks that have a receive and a reduction open at the end of every step."""

    async def prepare(self) -> None:
        self.incoming = self.comm.start(self.comm.recv, status=True)
        self.total = self.comm.start(self.comm.allreduce, self.value)

    async def exchange(self) -> None:
        await self.comm.send(self.value, (self.comm.rank + 1) % self.comm.size, self.steps)
        self.value = mix(self.value, *await self.incoming.wait(), await self.total.wait())
        if self.steps < _STEPS - 1:
            await self.prepare()


class Dealer(Rank):
    """Rank 0 deals out numbers to whoever asks first. The others finish early, and wait."""

    async def setup(self) -> None:
        self.hand: list[int] = []
        self.dealt = 0

    async def step(self) -> bool:
        if self.comm.rank == 0:
            _, asker, _ = await self.comm.recv(status=True)
            await self.comm.send(self.dealt, asker)
            self.dealt += 1
            return self.dealt < 3 * (self.comm.size - 1)
        await trio.sleep(NAP_S * self.comm.rank)
        self.hand.append(await self.comm.sendrecv(None, 0, 0))
        return len(self.hand) < 3

    async def finish(self) -> Any:
        hands = await self.comm.gather(self.hand)
        return hands and sorted(number for hand in hands for number in hand)


class VpSender(_Stepper):
    """Ranks whose steps send to vps, so no step may run twice in the history that survives."""

    async def exchange(self) -> None:
        await messaging.P_send(vp_of(self.comm.rank), None)
        self.value = mix(self.value, await self.comm.allreduce(self.value % 1000))


async def _plain(comm: Comm) -> Any:
    await trio.sleep(NAP_S * comm.rank)
    return await comm.scan(comm.rank + 1)


def _ranks(program: Any, size: int) -> Callable[[], Awaitable[Any]]:
    return lambda: run_ranks(program, size=size)


async def reporters() -> Any:
    counts: Store[int] = Store("steps")
    values = await run_ranks(VpSender, size=3)
    async for vp, _ in messages():
        counts[vp] = counts.get(vp, 0) + 1
    return values, await _entries(counts)


async def iterations() -> Any:
    """Nested and consecutive `steps` loops, which carry a number and also change a store."""
    sums: Store[int] = Store("sums")
    state, trail = {"mixed": 0}, np.zeros(3, int)

    async def add(number: int) -> None:
        await messaging.P_send(vp_of(number % 3), number)

    async for outer in steps(range(3), {"inner": state, "trail": trail}):
        async for inner in steps(range(9), state):
            await once(add, state["mixed"] % 1000)
            await trio.sleep(NAP_S / 4)
            async for vp, number in messages():
                sums[vp] = sums.get(vp, 0) + number
            state["mixed"] = mix(state["mixed"], outer, sum((await _entries(sums)).values()))
            if inner == outer:
                break
        trail[outer] = state["mixed"]
    async for last in steps(iter("abc"), state):
        state["mixed"] = mix(state["mixed"], await once(ord, last))
    return state["mixed"], trail.tolist()


_SIZE = 12
_A = np.random.default_rng(0).integers(-9, 10, (_SIZE, _SIZE)).astype(float)
_X = np.arange(2.0 * _SIZE).reshape(_SIZE, 2)


def _whole_numbers(array: Any) -> Any:
    return (np.round(array, 6) + 0.0).tolist()


async def lu_by_columns() -> Any:
    a = await Matrix.from_numpy(_A, block=2, layout="cyclic")
    return _whole_numbers(await solve(a, _A @ _X, overwrite_a=True))


async def lu_on_a_grid() -> Any:
    factors = await lu_factor(await Matrix.from_numpy(_A, block=4, layout="cyclic-2d"))
    return _whole_numbers(await lu_solve(factors, _A @ _X))


async def product() -> Any:
    a = await Matrix.from_numpy(_A, block=4, layout="cyclic-2d")
    square = await matmul(a, await a.redistribute("cyclic"))
    return _whole_numbers(await square.to_numpy())


async def powers() -> Any:
    """A `steps` loop whose state holds a matrix that each iteration replaces."""
    a = await Matrix.from_numpy(np.sign(_A), block=6, layout="cyclic")
    state = {"power": a}
    async for _ in steps(range(3), state):
        state["power"] = await matmul(state["power"], a)
    return _whole_numbers(await state["power"].to_numpy())


PROGRAMS: dict[str, Callable[[], Awaitable[Any]]] = {
    "relay": relay,
    "scatter": scatter,
    "sweep": sweep,
    "lockstep": _ranks(Lockstep, 4),
    "leapfrog": _ranks(Leapfrog, 4),
    "overlap": _ranks(Overlap, 3),
    "dealer": _ranks(Dealer, 4),
    "reporters": reporters,
    "plain": _ranks(_plain, 3),
    "iterations": iterations,
    "powers": powers,
    "lu_by_columns": lu_by_columns,
    "lu_on_a_grid": lu_on_a_grid,
    "product": product,
}
