"""Writes checkpoints to `--checkpoint-dir` in the background, while the job goes on.

Each peer writes its own part into a draft folder. When all have, the leader adds the result log and
the manifest, and renames the folder. The modules that touch the disk are imported on first use,
since most jobs have no need of them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import trio

from phoenix._locks import needs_lock
from phoenix._protocol import checkpoint_messages as c
from phoenix._protocol.member import Membership
from phoenix._runtime.checkpoints.output_files import OutputFiles
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.host.machine import Machine
from phoenix._runtime.launch_settings import Launch
from phoenix._runtime.waiting import Waiting
from phoenix._storage.result_log import ResultLog
from phoenix._storage.state_blocks import Block

if TYPE_CHECKING:
    from phoenix._storage.checkpoint_folder import CheckpointFolder
    from phoenix._storage.results_files import ResultsWriter

# A finished job waits no longer than this for the removal of the draft that it was writing.
_DISCARD_S = 2.0


class CheckpointWriter:
    """Writes this peer's part of each checkpoint and, on the leader, commits the whole."""

    def __init__(
        self,
        result_log: ResultLog,
        membership: Membership,
        dispatcher: Dispatcher,
        waiting: Waiting,
        files: OutputFiles,
        launch: Launch,
        machine: Machine,
    ) -> None:
        self._lock = dispatcher.lock
        self._result_log, self._membership = result_log, membership
        self._dispatcher, self._waiting = dispatcher, waiting
        self._files, self._launch, self._machine = files, launch, machine
        self._unwritten: list[Block] = []  # this peer's part, once the work has gone on
        self._new_tasks: list[Callable[[], Awaitable[None]]] = []
        self._has_new_tasks = trio.Event()
        self._answers: dict[int, c.PartWritten] = {}  # on the leader, by peer
        self._awaited_answers = 0
        self._all_answered = trio.Event()
        dispatcher.on(c.WriteCheckpoint, self._on_write_checkpoint)
        dispatcher.on(c.PartWritten, self._on_written)

    @cached_property
    def _folder(self) -> CheckpointFolder:
        from phoenix._storage.checkpoint_folder import CheckpointFolder

        assert self._membership.settings.folder is not None
        return CheckpointFolder(self._membership.settings.folder)

    @cached_property
    def _results(self) -> ResultsWriter:
        from phoenix._storage.results_files import ResultsWriter

        return ResultsWriter(partial(self._read_log, self._membership.generation))

    async def run(self) -> None:
        """Run for ever, starting the disk tasks that message handlers on any thread queue."""
        async with trio.open_nursery() as nursery:
            while True:
                self._has_new_tasks = trio.Event()
                with self._lock:
                    while self._new_tasks:
                        nursery.start_soon(self._new_tasks.pop(0))
                await self._has_new_tasks.wait()

    @needs_lock
    def keep_until_written(self, part: list[Block]) -> None:
        self._unwritten = part

    @needs_lock
    def write_part(self, leader: int, name: str | None, held_part: list[Block]) -> None:
        """Start to write this peer's part into the draft `name`. If `name` is None, free it.

        The part is normally the one given to `keep_until_written`. A stopping job never resumes
        after its last checkpoint, so that part was not handed over, and comes as `held_part`.
        """
        blocks, self._unwritten = self._unwritten or held_part, []
        if name is not None:
            self._start(partial(self._write, leader, name, deque(blocks)))

    def _start(self, task: Callable[[], Awaitable[None]]) -> None:
        self._new_tasks.append(task)
        self._waiting.on_trio_thread(lambda: self._has_new_tasks.set())

    def _on_write_checkpoint(self, _: int, order: c.WriteCheckpoint) -> None:
        self._result_log.call_being_written = order.manifest.call
        self._start(partial(self._commit, order.manifest, self._results))

    def _on_written(self, sender: int, written: c.PartWritten) -> None:
        self._answers[sender] = written
        if len(self._answers) == self._awaited_answers:
            self._waiting.on_trio_thread(self._all_answered.set)

    @needs_lock
    def note_on_disk(self, on_disk: c.OnDisk) -> None:
        self._membership.replicas.note_on_disk(on_disk.names)
        if on_disk.number is not None:
            self._launch.observer.note_on_disk(on_disk.number)
            self._files.note_on_disk(on_disk.round)
        if on_disk.number is not None and not self._membership.settings.recover:
            self._launch.observer.note("checkpoint done", number=on_disk.number)

    async def _write(self, leader: int, name: str, blocks: deque[Block]) -> None:
        from phoenix._storage import checkpoint_io

        def write() -> Any:
            self._files.sync()
            # Each block is freed as soon as it is written, unless it is kept in memory too.
            in_turn = (blocks.popleft() for _ in range(len(blocks)))
            return checkpoint_io.write_part(self._folder, name, self._membership.me, in_turn)

        written = c.PartWritten(*await self._attempt(write))
        with self._lock:
            self._dispatcher.tell(leader, written)

    async def _commit(self, manifest: c.Manifest, results: ResultsWriter) -> None:
        """On the leader: have every peer write its part to disk, and commit the checkpoint."""
        from phoenix._runtime.checkpoints.folder_claim import make_room
        from phoenix._storage import checkpoint_io

        folder, settings = self._folder, self._membership.settings

        def begin() -> str:
            make_room(folder, settings, self._membership.replicas.on_disk, self._launch.say)
            return folder.new_name()

        def finish() -> None:
            receipts = {part: each.receipt for part, each in self._answers.items()}
            files = results.write(folder, name, manifest.call)
            contents = manifest, self._launch.program, files, receipts
            checkpoint_io.commit(folder, name, *contents, settings)

        name, trouble = await self._attempt(begin)
        with self._lock:
            self._answers, self._awaited_answers = {}, len(manifest.parts)
            self._all_answered = trio.Event()
            self._dispatcher.announce([(tuple(manifest.parts), c.WritePart(name))])
        if trouble is None:
            await self._await_parts(name)
            trouble = next(filter(None, (each.trouble for each in self._answers.values())), None)
        if trouble is None:
            _, trouble = await self._attempt(finish)
        if trouble is not None and name is not None:
            await self._attempt(partial(folder.discard, name))
        with self._lock:
            self._result_log.call_being_written = None
            path = str(folder.folder / (name or ""))
            self._dispatcher.request(
                c.CheckpointWritten(manifest.number, path, trouble, manifest.round)
            )

    async def _await_parts(self, name: str) -> None:
        try:
            await self._all_answered.wait()
        except trio.Cancelled:
            # After any other end, the job may go on elsewhere and use the name again.
            ending = self._membership.ending
            if ending is not None and ending.outcome == "finished":
                with trio.move_on_after(_DISCARD_S) as scope:
                    scope.shield = True
                    await self._attempt(partial(self._folder.discard, name))
            raise

    async def _attempt(self, work: Callable[[], Any]) -> tuple[Any, str | None]:
        """Run `work` on a thread. Return `(result, None)`, or `(None, text)` if it fails."""
        try:
            return await self._machine.blocking(work), None
        except OSError as error:
            return None, error.strerror or str(error)
        except MemoryError:
            return None, "there is no memory to write it"

    @contextmanager
    def _read_log(self, generation: int) -> Iterator[ResultLog]:
        """Lend the result log to the thread that writes."""
        with self._lock:
            if not self._membership.is_live or self._membership.generation != generation:
                raise OSError("the job has gone back")  # a recovery may be rewriting the log
            yield self._result_log
