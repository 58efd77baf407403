"""The program of a plain trial. It is drawn from a seed, and reports every message to an audit."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from random import Random
from typing import Any

import numpy as np
import trio

from phoenix._api import batches, messaging
from phoenix._api.job_wide_calls import gather, messages, once
from phoenix._api.store import Store
from phoenix._runtime.current import PEER
from phoenix._space.vpset import SPACE, VpSet
from phoenix.testing._simulation import Simulation
from phoenix.testing._trials.message_audit import PROMPT_S, Audit

_NAP_S = 300e-6
_PAYLOAD_ITEMS = 1100  # just enough to travel beside the header


class DeliberateError(Exception):
    """An error that the workload raises on purpose."""


class Workload:
    """Two randomly chosen phases, and in some trials a final error, crash or deadlock."""

    def __init__(self, simulation: Simulation, audit: Audit, churn: bool) -> None:
        self._simulation, self._audit = simulation, audit
        self._random = random = Random(simulation.seed)
        self._vps = [0, SPACE - 1, SPACE // 2, *(random.randrange(SPACE) for _ in range(4))]
        self._counts: Store[int] = Store("counts")
        self._claims = random.random() < 0.3
        audit.nothing_moves = not (churn or self._claims)
        choices = [self._exchange, self._exchange, self._leave_early, self._calls, self._long_pause]
        self._phases: list[Callable[[], Awaitable[None]]] = random.choices(choices, k=2)
        self.fault = random.choice(["error", "crash", "deadlock"] + [""] * 17)

    async def main(self) -> None:
        for phase in self._phases:
            await phase()
        await self._receive_the_rest()
        counted = dict(pair for part in await gather(self._counts.items) for pair in part)
        if PEER.get().membership.is_active:
            self._audit.expect("exactly once, in stores", counted, self._audit.counts)
        if self.fault == "error":
            await gather(self._fail_somewhere)
        elif self.fault == "crash":
            await once(lambda: self._simulation.crash(self._random.choice(self._members())))
            await trio.sleep_forever()
        elif self.fault == "deadlock":
            await messaging.P_recv()

    async def _exchange(self) -> None:
        """Send and forward messages until the job is quiescent. All of them must arrive."""
        await self._send_some(hops=2)
        if self._random.random() < 0.3:
            async for dests, values in messages(batches=True):
                await self._react(*self._note_batch(dests, values))
        else:
            async for dest, message in messages():
                await self._handle(dest, message)
        if not self._claims:
            await once(self._audit.expect_all_delivered, PEER.get().calls.finished)

    async def _leave_early(self) -> None:
        """Break out of `messages()`, which drops earlier messages but not later ones."""
        await self._send_some(hops=3)
        phase = PEER.get().calls.finished
        async for dest, message in messages():
            await self._handle(dest, message)
            if self._random.random() < 0.2:
                self._audit.drop_before(phase + 1)
                break
        await self._send_some(hops=0)

    async def _calls(self) -> None:
        """Check that the parts of a `gather` cover every vp once, and that an error reaches all."""

        async def part(vps: VpSet) -> VpSet:
            await self._send_some(hops=1, most=2)
            await messaging.safe_point()
            self._audit.expect("safe points", vps - PEER.get().holdings.held, VpSet.empty())
            return vps

        edges = [edge for vps in await gather(part) for edge in vps.intervals()[0]]
        self._audit.expect("gather", [edges[0], *edges[1::2]], [0, *edges[2::2], SPACE])
        try:
            await gather(self._fail_somewhere)
        except DeliberateError:
            await once(self._send_some, 1)
        else:
            self._audit.expect("gather", "a result", "its part's exception")

    async def _long_pause(self) -> None:
        """Keep one peer away from safe points. Sends to it, and leaves, must not wait for it."""

        async def pause() -> None:
            await self._send_some(hops=1)
            staying = [peer for peer in self._members() if not peer.membership.is_leaving]
            leavers = [peer for peer in staying if peer is not PEER.get()][:1]
            if len(staying) < 2 or self._audit.nothing_moves:
                leavers = []
            for leaver in leavers:
                self._simulation.leave(leaver)
            await trio.sleep(1.2 * PROMPT_S)
            lingering = [peer.me for peer in leavers if peer.membership.is_live]
            self._audit.expect("no global pause", lingering, [])

        async def chatter() -> None:
            await trio.sleep(10 * _NAP_S)
            await self._send_some(hops=0)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(chatter)
            await once(pause)

    async def _receive_the_rest(self) -> None:
        """Receive whatever is still waiting, after claiming the vps that nobody owns."""
        calls = PEER.get().calls
        while True:
            if self._claims:
                await once(messaging.P_set_assigned_vps, VpSet.all())
            async for dest, message in messages():
                self._note(dest, message)
            # A leaver's vps become unowned, so one round may not do.
            if not self._claims or not await once(self._is_missing_any, calls.finished):
                break
        await once(self._audit.expect_all_delivered, calls.finished)

    def _is_missing_any(self, phase: int) -> bool:
        all_owned = any(peer.holdings.owned == VpSet.all() for peer in self._members())
        return not all_owned and bool(self._audit.missing(phase))

    async def _send_some(self, hops: int, most: int = 6) -> None:
        for _ in range(self._random.randint(1, most)):
            await self._send(hops)
            if self._random.random() < 0.3:
                await trio.sleep(self._random.uniform(0, _NAP_S))

    async def _send(self, hops: int) -> None:
        random, audit = self._random, self._audit
        dest = random.choice(self._vps) if random.random() < 0.8 else self._some_vps()
        is_batch = random.random() < 0.2
        dests = random.choices(self._vps, k=random.randint(1, 4)) if is_batch else [dest]
        numbers = [audit.sending(each) for each in dests]
        items = _PAYLOAD_ITEMS if random.random() < 0.25 else 1
        # A batch's rows have the same three fields as a single message.
        rows = np.empty(len(dests), [("number", int), ("hops", int), ("payload", int, (items,))])
        rows[:] = [(number, hops if number == numbers[-1] else 0, number) for number in numbers]
        message = numbers[0], hops, rows["payload"][0]
        patience_s = random.choice([0, 3e-6]) if random.random() < 0.15 else np.inf
        is_member = PEER.get().membership.is_active
        with trio.move_on_after(patience_s) as scope:
            with audit.promptly("no send deadlock") if is_member else nullcontext():
                if is_batch:
                    await batches.P_send_many(np.array(dests, np.uint64), rows)
                elif isinstance(dest, int):
                    await messaging.P_send(dest, message)
                else:
                    await messaging.P_broadcast(dest, message)
        for number in numbers:
            (audit.cancelled if scope.cancelled_caught else audit.sent)(number)
        rows["payload"] = -1

    def _note(self, dest: int | VpSet, message: Any) -> None:
        number, _, payload = message
        self._audit.receive(dest, number)
        self._audit.expect("cancellation, or a reused buffer", set(payload.tolist()), {number})
        payload[:] = -2
        if isinstance(dest, int):
            self._counts[dest] = self._counts.get(dest, 0) + 1

    def _note_batch(self, dests: Any, values: Any) -> tuple[int | VpSet, Any]:
        """Note every message of a batch, and return the last."""
        is_broadcast = isinstance(dests, VpSet)
        pairs = [(dests, values)] if is_broadcast else [*zip(dests.tolist(), values, strict=True)]
        for dest, message in pairs:
            self._note(dest, message)
        return pairs[-1]

    async def _handle(self, dest: int | VpSet, message: Any) -> None:
        self._note(dest, message)
        await self._react(dest, message)

    async def _react(self, dest: int | VpSet, message: Any) -> None:
        random, audit = self._random, self._audit
        choice = random.random()
        if message[1] and isinstance(dest, int):
            with audit.no_moves():
                await self._send_some(message[1] - 1, most=2)
        if choice < 0.1:
            with messaging.pinned(), audit.no_moves():
                await trio.sleep(random.uniform(0, _NAP_S))
                await messaging.safe_point()
        elif choice < 0.2:
            with trio.move_on_after(random.uniform(0, _NAP_S)):
                if choice < 0.16:
                    self._note(*await messaging.P_recv())
                else:
                    self._note_batch(*await batches.P_recv_many())
        elif choice < 0.45 and self._claims:
            wanted = self._some_vps()
            with trio.move_on_after(random.choice([_NAP_S, np.inf, np.inf])):
                await messaging.P_set_assigned_vps(wanted)
                audit.expect("claims", messaging.P_get_assigned_vps() - wanted, VpSet.empty())

    def _some_vps(self) -> VpSet:
        random = self._random
        ends = [*self._vps, SPACE, random.randrange(SPACE), random.randrange(SPACE)]
        cuts = sorted(random.sample(ends, 2 * random.randint(1, 2)))
        return VpSet.from_intervals(zip(cuts[::2], cuts[1::2], strict=True))

    def _fail_somewhere(self, vps: VpSet) -> None:
        if self._vps[3] in vps:
            raise DeliberateError

    def _members(self) -> list[Any]:
        return [
            peer
            for peer in self._simulation.running()
            if peer.membership.is_active and not peer.membership.is_dismissed
        ]
