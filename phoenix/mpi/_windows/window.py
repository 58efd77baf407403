"""`Win`: making and freeing windows, and the synchronization calls that open and close epochs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from phoenix._comm.collectives.barrier import dissemination
from phoenix.mpi._communicators.comm import COMM_SELF, Intracomm
from phoenix.mpi._communicators.data_movement import allgather_values, run_collective
from phoenix.mpi._data.buffer_protocol import Exporter
from phoenix.mpi._data.memory import NO_BYTES, address_of, buffer, bytes_of, exported_bytes
from phoenix.mpi._objects import constants, error_handlers, errors
from phoenix.mpi._objects import info as hints
from phoenix.mpi._objects.constants import (
    LOCK_EXCLUSIVE,
    LOCK_SHARED,
    MODE_NOCHECK,
    MODE_NOPRECEDE,
    MODE_NOPUT,
    MODE_NOSTORE,
    MODE_NOSUCCEED,
    PROC_NULL,
    WIN_FLAVOR_ALLOCATE,
    WIN_FLAVOR_CREATE,
    WIN_FLAVOR_DYNAMIC,
    WIN_FLAVOR_SHARED,
)
from phoenix.mpi._objects.conversions import as_count, as_int
from phoenix.mpi._objects.errors import MPIError
from phoenix.mpi._objects.groups import Group
from phoenix.mpi._objects.handles import (
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    Errhandler,
    checked_state,
    method_property,
    predefine,
)
from phoenix.mpi._objects.info import INFO_NULL, Info
from phoenix.mpi._windows.origin import Access
from phoenix.mpi._windows.protocol import COMPLETE, POST, WindowState
from phoenix.mpi._windows.shared_memory import share
from phoenix.mpi._windows.target import Exposure


class Win(Access, Exporter):
    """A window: memory on each rank that the other ranks can read and write directly."""

    def __new__(cls, /, *args: Any, **keywords: Any) -> Self:
        self = super().__new__(cls, *args, **keywords)
        if self:
            error_handlers.set_errhandler(self, self._errhandler)
        return self

    @property
    def _errhandler(self) -> Errhandler:
        """The error handler, which all handles on a window share."""
        errhandler: Errhandler = self._state.errhandler if self else ERRORS_RETURN
        return errhandler

    @_errhandler.setter
    def _errhandler(self, errhandler: Errhandler) -> None:
        self._live_state().errhandler = errhandler

    @classmethod
    def Create(
        cls, memory: Any, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF
    ) -> Self:
        view = bytes_of(memory, writable=True)
        return cls._make("Create", WIN_FLAVOR_CREATE, view, len(view), disp_unit, info, comm)

    @classmethod
    def Allocate(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF
    ) -> Self:
        view = np.zeros(_size(size), np.uint8).data
        return cls._make("Allocate", WIN_FLAVOR_ALLOCATE, view, len(view), disp_unit, info, comm)

    @classmethod
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF
    ) -> Self:
        size = _size(size)
        return cls._make(
            "Allocate_shared", WIN_FLAVOR_SHARED, NO_BYTES, size, disp_unit, info, comm
        )

    @classmethod
    def Create_dynamic(cls, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF) -> Self:
        return cls._make("Create_dynamic", WIN_FLAVOR_DYNAMIC, NO_BYTES, 0, 1, info, comm)

    @classmethod
    def _make(
        cls, call: str, flavor: int, view: memoryview, size: int, unit: int, info: Info, comm: Any
    ) -> Self:
        checked_state(comm, Intracomm, "comm")
        given = hints.checked_hints(info)
        if (unit := as_count(unit)) < 1:
            raise MPIError(errors.ERR_DISP, f"disp_unit must be at least 1, not {unit}")
        sizes, units = zip(*allgather_values(comm, f"Win.{call}()", (size, unit)), strict=True)
        shares = []
        if flavor == WIN_FLAVOR_SHARED:
            whole, edges = share(comm, sum(sizes)), itertools.accumulate(sizes, initial=0)
            shares = [whole[start:end] for start, end in itertools.pairwise(edges)]
            view = shares[comm._context.rank]
        window = WindowState(comm._dup(Intracomm), flavor, list(units))
        window.memory, window.shares, window.hints = view, shares, given
        window.regions = [[(0, each)] if each else [] for each in sizes]
        window.exposure.attach(0, view)
        window.context.driver.listen(window.context, window.on_message)
        win = cls._from_state(window)
        error_handlers.set_errhandler(win, Intracomm._first_errhandler or ERRORS_ARE_FATAL)
        return win

    def Free(self) -> None:
        window = self._live_state()
        self._delete_attributes()
        window.release(list(window.epochs.locked))
        window.wait_until_executed()
        run_collective(window.comm, "Win.Free()", dissemination)
        window.comm.Free()
        window.memory, window.shares, window.exposure = NO_BYTES, [], Exposure(window.context.rank)
        self._state = None

    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        window = self._of_flavor(WIN_FLAVOR_SHARED, errors.ERR_RMA_FLAVOR, "Allocate_shared")
        if rank == PROC_NULL:
            rank = next((rank for rank, each in enumerate(window.shares) if each), 0)
        rank = window.comm._rank(rank)
        return buffer._over(window.shares[rank], self), window.disp_units[rank]

    def Attach(self, memory: Any) -> None:
        window = self._of_flavor(WIN_FLAVOR_DYNAMIC, errors.ERR_RMA_ATTACH, "Create_dynamic")
        view = exported_bytes(memory, writable=True)
        with window.engine.entered():
            window.exposure.attach(address_of(view), view)

    def Detach(self, memory: Any) -> None:
        window = self._of_flavor(WIN_FLAVOR_DYNAMIC, errors.ERR_RMA_ATTACH, "Create_dynamic")
        if view := exported_bytes(memory):
            with window.engine.entered():
                window.exposure.detach(address_of(view))

    def _of_flavor(self, flavor: int, error_class: int, maker: str) -> WindowState:
        window: WindowState = self._live_state()
        if window.flavor != flavor:
            raise MPIError(error_class, f"this call needs a window from Win.{maker}")
        return window

    # Inquiries.

    def tomemory(self) -> buffer:
        return buffer._over(self._live_state().memory, self)

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self._state.memory if self else NO_BYTES)

    def Get_group(self) -> Group:
        return Group._of(tuple(self._live_state().context.members))

    def Get_info(self) -> Info:
        return Info.Create(self._live_state().hints)

    def Set_info(self, info: Info) -> None:
        self._live_state().hints.update(checked_state(info, Info, "info").hints)

    def _predefined_attributes(self) -> dict[int, Any]:
        window = self._live_state()
        return {
            constants.WIN_BASE: address_of(window.memory),
            constants.WIN_SIZE: len(window.memory),
            constants.WIN_DISP_UNIT: window.disp_units[window.context.rank],
            constants.WIN_CREATE_FLAVOR: window.flavor,
            constants.WIN_MODEL: constants.WIN_UNIFIED,
        }

    info = method_property("Get_info", "Set_info")
    group = method_property("Get_group")
    group_size = property(lambda self: self._live_state().context.size)
    group_rank = property(lambda self: self._live_state().context.rank)
    attrs = property(lambda self: tuple(self._predefined_attributes().values())[:3])
    flavor = property(lambda self: self.Get_attr(constants.WIN_CREATE_FLAVOR))
    model = property(lambda self: self.Get_attr(constants.WIN_MODEL))

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Any, int], None]) -> Errhandler:
        return Errhandler._calling(errhandler_fn)

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._live_state().errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        error_handlers.set_errhandler(self, errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        self._live_state()
        error_handlers.report(self, MPIError(errorcode))

    # Active-target synchronization, in which the target takes part.

    def Fence(self, assertion: int = 0) -> None:
        window = self._live_state()
        assertion = _checked_assertion(
            assertion, MODE_NOSTORE | MODE_NOPUT | MODE_NOPRECEDE | MODE_NOSUCCEED, "Fence"
        )
        window.epochs.fence(is_last=bool(assertion & MODE_NOSUCCEED))
        window.wait_until_executed()
        run_collective(window.comm, "Win.Fence()", dissemination)
        window.raise_remote_errors()

    def Post(self, group: Group, assertion: int = 0) -> None:
        window, origins = self._live_state(), self._ranks_of(group)
        _checked_assertion(assertion, MODE_NOCHECK | MODE_NOSTORE | MODE_NOPUT, "Post")
        with window.engine.entered():
            window.epochs.post(origins)
            for origin in origins:
                window.send_control(origin, POST)

    def Start(self, group: Group, assertion: int = 0) -> None:
        """Open an access epoch, without waiting. Each access waits for its own target's Post."""
        window, targets = self._live_state(), self._ranks_of(group)
        _checked_assertion(assertion, MODE_NOCHECK, "Start")
        with window.engine.entered():
            window.epochs.start(targets)

    def Complete(self) -> None:
        window = self._live_state()
        with window.engine.entered():
            targets = window.epochs.to_complete()
            for target in targets:
                window.send_control(target, COMPLETE)
        window.wait_until_executed(targets)
        window.epochs.complete()
        window.raise_remote_errors(targets)

    def Wait(self) -> None:
        window = self._live_state()
        while not self._test():
            window.engine.wait(
                lambda: not window.epochs.incomplete(),
                lambda: f"for ranks {window.epochs.incomplete()} to Complete",
            )

    def Test(self) -> bool:
        self._live_state().engine.progress()
        return self._test()

    def _test(self) -> bool:
        with self._state.engine.entered():
            return bool(self._state.epochs.try_to_end_exposure())

    def _ranks_of(self, group: Group) -> list[int]:
        members, ranks = checked_state(group, Group, "group").members, self._state.context.ranks
        if strangers := [member for member in members if member not in ranks]:
            raise MPIError(errors.ERR_GROUP, f"world ranks {strangers} are not in this window")
        return [ranks[member] for member in members]

    # Passive-target synchronization, in which the target makes no call.

    def Lock(self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0) -> None:
        window = self._live_state()
        rank = window.comm._rank(rank)
        if (lock_type := as_int(lock_type)) not in (LOCK_EXCLUSIVE, LOCK_SHARED):
            raise MPIError(errors.ERR_LOCKTYPE, f"{lock_type!r} is not a LOCK_ constant")
        assertion = _checked_assertion(assertion, MODE_NOCHECK, "Lock")
        with window.engine.entered():
            window.epochs.lock(rank, is_asked=not assertion)
        if not assertion:
            window.acquire(rank, lock_type == LOCK_EXCLUSIVE)

    def Unlock(self, rank: int) -> None:
        window = self._live_state()
        rank = window.comm._rank(rank)
        window.epochs.check_unlock(rank)
        window.release([rank])

    def Lock_all(self, assertion: int = 0) -> None:
        window = self._live_state()
        assertion = _checked_assertion(assertion, MODE_NOCHECK, "Lock_all")
        with window.engine.entered():
            window.epochs.lock_all(window.context.size, is_asked=not assertion)
        # Locks are taken in rank order. Otherwise two such calls could deadlock, each with a lock
        # for which a writer ahead of the other is waiting.
        for rank in range(0 if assertion else window.context.size):
            window.acquire(rank, False)

    def Unlock_all(self) -> None:
        window = self._live_state()
        window.epochs.check_unlock_all()
        window.release(list(window.epochs.locked))

    def Flush(self, rank: int) -> None:
        window = self._live_state()
        if rank != PROC_NULL:
            rank = window.comm._rank(rank)
            window.epochs.check_access(rank, "Flush")
            if rank == window.context.rank:
                window.engine.progress()
            window.flush([rank])

    def Flush_all(self) -> None:
        window = self._live_state()
        window.epochs.check_any_access("Flush_all")
        window.engine.progress()
        window.flush()

    def Flush_local(self, rank: int) -> None:
        window = self._live_state()
        if rank != PROC_NULL:
            rank = window.comm._rank(rank)
            window.epochs.check_access(rank, "Flush_local")
            window.flush_locally([rank])

    def Flush_local_all(self) -> None:
        window = self._live_state()
        window.epochs.check_any_access("Flush_local_all")
        window.flush_locally(range(window.context.size))

    def Sync(self) -> None:
        """Memory has only one copy, so this just polls. Taking the lock is a memory barrier."""
        self._live_state().engine.progress()


def _size(size: int) -> int:
    if (size := as_count(size)) < 0:
        raise MPIError(errors.ERR_SIZE, f"a window cannot have {size} bytes")
    return size


def _checked_assertion(assertion: int, allowed: int, call: str) -> int:
    if (assertion := as_int(assertion)) & ~allowed:
        raise MPIError(errors.ERR_ASSERT, f"{call} takes no assertion {assertion & ~allowed}")
    return assertion


WIN_NULL = predefine(Win(), "WIN_NULL")

__all__ = ["WIN_NULL", "Win"]
