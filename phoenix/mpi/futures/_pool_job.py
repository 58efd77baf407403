"""One process of a pool job. It is a peer of a cluster, on a thread beside the script's.

The first peer is the *master*: it runs the script, and is the cluster's client. A worker runs the
script only if that uses `MPICommExecutor`, and then waits inside each such block while it serves.
"""

import math
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from phoenix._api import run
from phoenix._cluster.peer.service import ClusterService
from phoenix._runtime.launch_settings import Launch
from phoenix.mpi import MPI
from phoenix.mpi.futures._peer_workers import PeerWorkers, WorldOfPeers
from phoenix.mpi.futures._workers import process

_MASTER = 0
_CLEAN_UP_S = 5.0  # for the script, after its own failure or Ctrl-C


class PoolJob:
    def __init__(
        self, launch: Launch, contact: dict[str, Any], *, is_world: bool, all_run_script: bool
    ) -> None:
        """With `is_world`, the script expects the workers to be in its own `COMM_WORLD`."""
        self.is_master = bool(launch.founders) and launch.number == _MASTER
        self.all_run_script = all_run_script
        self._launch, self._contact, self._is_world = launch, contact, is_world
        self._service = ClusterService(client_peer=_MASTER)
        self._thread = threading.Thread(target=self._serve, name="phoenix peer", daemon=True)
        self._changed = threading.Condition()
        self._blocks = 0  # that the script has entered
        self._wanted_block: float = 0  # the latest that the master is known to have entered
        self._has_script_ended = self._has_failed = False

    def run(self, run_script: Callable[[], None]) -> None:
        process.pool_job = self
        if self.is_master:
            self._launch.report({"event": "essential"})
        self._thread.start()
        self._service.has_begun.wait()
        self._make_world()
        try:
            if self.is_master:
                process.shared = PeerWorkers(None, self._contact)
                if len(self._service.peer.membership.roster.members) == 1:
                    self._launch.say(
                        "warning: the pool has no workers until a peer joins, so its tasks run one "
                        "by one beside the script; with --recover, -n counts the workers too"
                    )
            try:
                run_script()
            except SystemExit as exit:
                if exit.code:
                    raise
            self._finish()
        except BaseException as error:
            if run._launched and run._launched.is_interrupted:
                self._has_failed = True
            else:
                # If the job has ended already, that is the cause, and `_serve` ends the process.
                self._has_failed = self._service.peer.membership.ending is None
                self._service.peer.dispatcher.fail(error, even_if_halted=True)
                self._thread.join()
            raise

    def pass_block(self) -> int:
        with self._changed:
            self._blocks += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.is_master or self._wanted_block > self._blocks)
        return self._blocks

    def await_block(self, number: int) -> None:
        with self._changed:
            self._wanted_block = max(self._wanted_block, number)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._blocks >= number or self._has_script_ended)

    def _make_world(self) -> None:
        peer = self._service.peer
        size = len(self._launch.founders or peer.membership.roster.members)
        if self._is_world:
            MPI.COMM_WORLD = WorldOfPeers(rank=peer.me, size=size)
        elif not self.is_master:
            MPI.COMM_WORLD = WorldOfPeers(rank=peer.me - 1, size=size - 1)
        process.comm_workers = WorldOfPeers(rank=max(peer.me - 1, 0), size=max(size - 1, 1))

    def _finish(self) -> None:
        with self._changed:
            self._has_script_ended = True
            self._changed.notify_all()
        if process.shared is not None:
            self._warn_of_lost_ranks()
            process.shared.close(wait=True)
        self._thread.join()

    def _warn_of_lost_ranks(self) -> None:
        members = self._service.peer.membership.roster.members
        lost = [str(each.id) for each in self._launch.founders if each.id not in members]
        if lost and self._blocks:
            self._launch.say(
                "warning: these ranks have gone, and so do not run what follows the block of "
                f"MPICommExecutor: {', '.join(lost)}; if the workers have work there, give --ranks"
            )

    def _serve(self) -> None:
        """Be a peer. If that ends in any way but the job's finish, end the process too."""
        status: Any = 0
        try:
            self._service.serve()
            if self._launch.founders:
                with self._changed:
                    self._wanted_block = math.inf
                    self._changed.notify_all()
                return
        except SystemExit as exit:
            status = exit.code
        except BaseException:
            status = 1  # the launcher has been told why
        if self._has_failed:
            return
        if run._launched and run._launched.is_interrupted:
            threading.Event().wait(_CLEAN_UP_S)
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(status if isinstance(status, int) else 1)
