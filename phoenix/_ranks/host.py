"""This peer's part of `run_ranks`: one task for each rank that lives here."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import trio

from phoenix._ranks import placement
from phoenix._ranks.journal import Journal
from phoenix._ranks.link import Seat
from phoenix._ranks.muster import Muster
from phoenix._ranks.resident import SETUP, Resident, is_rank_class
from phoenix._ranks.switchboard import Endpoint, Switchboard
from phoenix._runtime.current import current
from phoenix._runtime.work import Call, Signal, Work
from phoenix._space.vpset import VpSet

_FINISHED_IN_REPORT = 16
_FAILURES_IN_REPORT = 3


class Host(Work):
    """A rank whose vp is held here, and which is not a resident, has finished."""

    def __init__(self, program: Any, args: tuple[Any, ...], switchboard: Switchboard) -> None:
        self.units = switchboard.size
        self._program = program
        self._args = args
        self._switchboard = switchboard
        self._residents: dict[int, Resident] = {}
        self._resting: set[Resident] = set()
        self._gathering: set[Resident] = set()
        self._occupied = VpSet.empty()
        self._changed_homes: set[int] = set()  # where `_occupied` may be out of date
        self._unstarted: list[tuple[Resident, Callable[[], Awaitable[None]]]] = []
        self._failure: BaseException | None = None
        self._changed = Signal()

    def begin(self, call: Call, vps: VpSet) -> None:
        self._muster = Muster(call, self._residents, self._switchboard.size)
        for rank in placement.living_in(vps, self._switchboard.size):
            resident = self._admit(Endpoint(rank, self._switchboard.spill_store))
            self._unstarted.append((resident, partial(resident.start, self._program, self._args)))

    async def run(self) -> None:
        observer = current("run_ranks").observer
        observer.backlog = self._count_unmatched
        with closing(self._switchboard.spill_store), ExitStack() as stack:
            stack.callback(setattr, observer, "backlog", int)
            async with trio.open_nursery() as nursery:
                while self._failure is None:
                    while self._unstarted:
                        resident, life = self._unstarted.pop()
                        name = f"rank {resident.number}"
                        nursery.start_soon(self._stay, resident, life, name=name)
                        del resident, life
                    await self.call.wait(self._changed, self._remarks)
                nursery.cancel_scope.cancel()
        raise self._failure

    def deliver(self, dest: int | VpSet, message: Any) -> None:
        if message[0] is None:
            self._muster.deliver(dest, message)
            return
        self._switchboard.deliver(dest, message)
        if self._muster.is_held:
            self._muster.changed()  # a request may have closed

    def busy(self) -> VpSet:
        if changed := self._changed_homes:
            taken = VpSet.of(home for home in changed if home in self._switchboard.endpoints)
            self._occupied = (self._occupied - VpSet.of(changed)) | taken
            changed.clear()
        if not self._resting:
            return self._occupied
        return self._occupied - VpSet.of(resident.home for resident in self._resting)

    def export(self, vps: VpSet) -> list[Any]:
        items = []
        for rank in placement.living_in(vps, self._switchboard.size):
            if rank in self._residents:
                items.append(self._residents[rank].depart())
                self._forget(self._residents[rank])
        return items

    def install(self, vps: VpSet, items: list[Any]) -> None:
        for item in items:
            resident = self._admit(self._endpoint_of(item))
            if item[1] == SETUP:
                life = partial(resident.start, self._program, self._args)
            else:
                life = partial(resident.resume, self._program, (None, *item[1:5]))
            self._unstarted.append((resident, life))
            self._changed.set()

    def hold(self, on: bool) -> None:
        is_plain = not is_rank_class(self._program)
        if on and is_plain and any(each.has_started for each in self._residents.values()):
            self.call.decline("")  # a function has no boundary to stop at
        else:
            self._muster.hold(on)

    def is_at_rest(self) -> bool:
        return self._muster.is_at_rest()

    def stalled(self, round: int) -> None:
        self._muster.stalled()

    def snapshot(self) -> list[Any]:
        return [resident.snapshot() for resident in self._residents.values()]

    def _endpoint_of(self, item: tuple[Any, ...]) -> Endpoint:
        if len(item) == 5:
            return Endpoint.restore(item[0], self._switchboard.spill_store)
        received, sent, step = item[5]
        journal = Journal(item[0][0], item[:5])
        journal.resume(sent, step)
        endpoint = Endpoint.restore(item[0], self._switchboard.spill_store)
        endpoint.journal = journal
        for message in received:
            endpoint.deliver(message)
        return endpoint

    def _admit(self, endpoint: Endpoint) -> Resident:
        seat = Seat(self.call, self._switchboard, endpoint)
        resident = Resident(seat, self._resting, self._gathering, self._muster)
        self._residents[resident.number] = resident
        self._switchboard.endpoints[resident.home] = endpoint
        self._changed_homes.add(resident.home)
        return resident

    def _forget(self, resident: Resident) -> None:
        # A rank can leave and come back before its old task ends.
        if self._residents.get(resident.number) is resident:
            del self._residents[resident.number]
            del self._switchboard.endpoints[resident.home]
            self._changed_homes.add(resident.home)
            self._muster.changed()

    async def _stay(self, resident: Resident, life: Callable[[], Awaitable[None]]) -> None:
        try:
            await life()
        except (Exception, SystemExit) as error:
            # Raised by `run`, so that the caller sees the error itself and not a group.
            error.add_note(f"raised by rank {resident.number} of {self._switchboard.size}")
            if self._failure is None:
                self._failure = error
            self._changed.set()
        else:
            self._forget(resident)
            self._changed.set()  # its report must go, and its vp may be wanted

    def _count_unmatched(self) -> int:
        endpoints = self._switchboard.endpoints.values()
        return sum(box.count_unmatched() for each in endpoints for box in each.mailboxes.values())

    def _remarks(self) -> str:
        """What a deadlock report needs, and no waiting rank would say."""
        here = placement.living_in(self.call.held, self._switchboard.size)
        finished = [rank for rank in here if rank not in self._residents]
        lines = [f"rank {rank} has finished" for rank in finished[:_FINISHED_IN_REPORT]]
        if len(finished) > len(lines):
            lines.append(f"so have {len(finished) - len(lines)} more")
        lines += [
            f"a request of rank {rank} failed with {operation.error!r:.200}"
            for rank, resident in sorted(self._residents.items())
            for operation in resident.seat.requests.unsettled
            if operation.error is not None
        ][:_FAILURES_IN_REPORT]
        return ", ".join(lines)
