"""The checkpoints that one process keeps in memory, where they survive a recovery."""

from typing import Any

from phoenix._protocol.checkpoint_messages import Manifest


class ReplicaStore:
    """This process's replicas: its own part of a checkpoint, and copies of other peers' parts."""

    def __init__(self) -> None:
        self.manifest: Manifest | None = None  # of the newest checkpoint known to be whole
        self.copies: dict[tuple[int, int], list[Any]] = {}  # blocks, by checkpoint number and part
        # By number, the job-wide call of each checkpoint that a recovery may yet go back to. The
        # result log keeps what a replay needs to get there.
        self.calls: dict[int, int] = {}
        self.on_disk: list[str] = []  # the paths of the job's first and newest checkpoint there

    def add(self, number: int, part: int, blocks: list[Any]) -> None:
        self.copies[number, part] = blocks

    def keep_only(self, manifest: Manifest | None) -> None:
        """Free the replicas of every other checkpoint."""
        self.manifest = manifest
        number = manifest.number if manifest else None
        self.copies = {key: blocks for key, blocks in self.copies.items() if key[0] == number}
        later = {n: call for n, call in self.calls.items() if number is not None and n > number}
        self.calls = later | ({manifest.number: manifest.call} if manifest else {})

    def commit(self, manifest: Manifest) -> None:
        """Free the replicas of earlier checkpoints.

        One of a later checkpoint stays. It came from another peer, and overtook the leader's news.
        """
        later = {key: blocks for key, blocks in self.copies.items() if key[0] > manifest.number}
        self.keep_only(manifest)
        self.copies |= later

    def committed_parts(self) -> dict[int, list[Any]]:
        """The blocks that this process has of the newest whole checkpoint, by part."""
        number = self.manifest.number if self.manifest else None
        return {part: blocks for (n, part), blocks in self.copies.items() if n == number}

    def discard(self, number: int) -> None:
        """Free the replicas of a checkpoint that will never be committed."""
        self.copies = {key: blocks for key, blocks in self.copies.items() if key[0] != number}
        self.calls.pop(number, None)

    def note_on_disk(self, paths: list[str]) -> None:
        self.on_disk = paths
