"""Has a checkpoint written to disk, in the background: each peer its part, and then the lead the
record and the manifest. Methods that are not async need the network's lock."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio

from phoenix._protocol import checkpoint_messages as s
from phoenix._protocol import messages as m
from phoenix._runtime.parts import Block

if TYPE_CHECKING:
    from phoenix._runtime.peer import Peer
    from phoenix._storage.checkpoint_folder import CheckpointFolder

# A finished job waits no longer for the removal of the checkpoint that it was writing.
_DISCARD_S = 2.0


class Clerk:
    def __init__(
        self,
        peer: Peer,
        start: Callable[[Callable[[], Awaitable[None]]], None],
        held_part: Callable[[], list[Block]],
    ) -> None:
        self.unwritten: list[Block] = []  # of a hold that has ended; the job's last never does
        self._peer, self._start, self._held_part = peer, start, held_part
        self._answers: dict[int, s.Written] = {}
        self._awaited = 0
        self._answered = trio.Event()
        peer.control.handlers |= {
            s.File: lambda _, file: start(partial(self._file, file.manifest)),
            s.Write: self._on_write,
            s.Written: self._on_written,
            s.OnDisk: self._on_disk,
        }

    @cached_property
    def _archive(self) -> CheckpointFolder:
        from phoenix._storage.checkpoint_folder import (
            CheckpointFolder,  # most jobs have no use for it
        )

        assert self._peer.life.terms.folder is not None
        return CheckpointFolder(self._peer.life.terms.folder)

    async def warn_of_an_earlier_run(self) -> None:
        folder = Path(self._peer.life.terms.folder or "")
        with suppress(OSError):
            if await self._peer.machine.blocking(lambda: any(folder.glob("checkpoint-*[0-9]"))):
                self._peer.life.say(
                    f"warning: {folder} holds checkpoints of an earlier run, which this job's will "
                    "replace; give --resume to go on from them"
                )

    def _on_write(self, sender: int, write: s.Write) -> None:
        blocks, self.unwritten = self.unwritten or self._held_part(), []
        if write.name is not None:
            self._start(partial(self._write, sender, write.name, blocks))

    def _on_written(self, sender: int, written: s.Written) -> None:
        self._answers[sender] = written
        if len(self._answers) == self._awaited:
            self._peer.waiting.on_trio_thread(self._answered.set)

    def _on_disk(self, _: int, on_disk: s.OnDisk) -> None:
        peer = self._peer
        peer.life.replicas.on_disk = on_disk.names
        if on_disk.number is not None and not peer.life.terms.recover:
            peer.observer.note("checkpoint done", number=on_disk.number)

    async def _write(self, asker: int, name: str, blocks: list[Block]) -> None:
        from phoenix._storage import checkpoint_io

        peer = self._peer
        write = partial(checkpoint_io.write_part, self._archive, name, peer.me, blocks)
        written = s.Written(*await self._attempt(write))
        with peer.lock:
            peer.control.tell(asker, written)

    async def _file(self, manifest: s.Manifest) -> None:
        from phoenix._storage import checkpoint_io

        peer, archive = self._peer, self._archive
        name, trouble = await self._attempt(archive.new_name)
        with peer.lock:
            self._answers, self._awaited, self._answered = {}, len(manifest.parts), trio.Event()
            peer.control.emit([(tuple(manifest.parts), s.Write(name))])
        if trouble is None:
            await self._await_parts(name)
            trouble = next(filter(None, (each.trouble for each in self._answers.values())), None)
        if trouble is None:
            receipts = {part: each.receipt for part, each in self._answers.items()}
            contents = manifest, peer.launch.program, self._outcomes(manifest.call), receipts
            _, trouble = await self._attempt(
                partial(checkpoint_io.commit, archive, name, *contents)
            )
        if trouble is not None and name is not None:
            await self._attempt(partial(archive.discard, name))
        with peer.lock:
            path = str(archive.folder / (name or ""))
            peer.control.request(s.Filed(manifest.number, path, trouble))

    async def _await_parts(self, name: str) -> None:
        try:
            await self._answered.wait()
        except trio.Cancelled:
            # After any other end, the job may go on elsewhere and use the name again.
            ending = self._peer.life.ending
            if ending is not None and ending.outcome == "finished":
                with trio.move_on_after(_DISCARD_S) as scope:
                    scope.shield = True
                    await self._attempt(partial(self._archive.discard, name))
            raise

    async def _attempt(self, work: Callable[[], Any]) -> tuple[Any, str | None]:
        try:
            return await self._peer.machine.blocking(work), None
        except OSError as error:
            return None, error.strerror or str(error)

    def _outcomes(self, count: int) -> Iterator[list[m.Outcome]]:
        peer, done = self._peer, 0
        while done < count:
            with peer.lock:
                if peer.ending is not None:  # a recovery may be rewriting the record
                    raise OSError("the job has gone back")
                some = peer.calls.result_log.batch(done)[: count - done]
            done += len(some)
            yield some
