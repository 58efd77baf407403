"""How a peer gets back to its checkpoint, after a crash or on `--resume`.

Like a joiner, it runs `main` from the top while owning no vps, and takes the results of finished
job-wide calls from the result log. But it has the log already, and it stops at the call in which
its checkpoint was cut. A peer uses its `Replayer` through the same methods as a `Joiner`.
"""

from typing import Any, NamedTuple, NoReturn

import trio

from phoenix._protocol import messages as m
from phoenix._protocol.checkpoint_messages import Manifest
from phoenix._protocol.held_vps import ENTERED, OPEN, place_of
from phoenix._protocol.member import Membership
from phoenix._runtime.call_tracker import CallTracker
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.launch_settings import Launch
from phoenix._runtime.migration import Migration
from phoenix._runtime.waiting import Waiting
from phoenix._space.vpset import VpSet
from phoenix._storage.state_blocks import Block
from phoenix._transport.frame import Frame
from phoenix.errors import MismatchError

# A replay of at least this long, through this many calls, comes with advice on how to shorten it.
_SLOW_S, _MANY_CALLS = 2.0, 10


class SavedParts(NamedTuple):
    """The parts of a checkpoint that one peer must restore, after a crash or on `--resume`."""

    manifest: Manifest
    parts: dict[int, list[Block]]  # by the id of the peer that saved each
    are_replicas: bool  # the blocks are still needed as a checkpoint, so the program gets copies


class Replayer:
    """Replays `main` from the result log until it reaches the checkpoint's call.

    The peer then reports that it is ready. When all have, the leader starts the job, and the saved
    parts are installed as if they had moved here.
    """

    def __init__(
        self,
        saved: SavedParts,
        membership: Membership,
        dispatcher: Dispatcher,
        waiting: Waiting,
        calls: CallTracker,
        migration: Migration,
        launch: Launch,
    ) -> None:
        self._saved, self._membership, self._dispatcher = saved, membership, dispatcher
        self._waiting, self._calls = waiting, calls
        self._migration, self._launch = migration, launch
        self._began_at, self._calls_replayed = trio.current_time(), 0

    async def catch_up(self, signature: m.Signature | None = None) -> None:
        """Check that the replayed job-wide call `signature` is the one that was made before.

        At the call in which the checkpoint was taken, also wait until all peers have got there.
        """
        membership, calls, until = self._membership, self._calls, self._waiting.until
        if signature is None:
            return
        if (saved := self._saved_signature()) is None:
            await self.refuse(f"it makes the job-wide call {signature} where a steps loop began")
        if not saved.matches(signature):
            await self.refuse(self._difference(signature, saved))
        if calls.is_closed:
            self._calls_replayed += 1
            return
        # Tasks that were pinned had ended by the checkpoint, so what they send now is a repeat.
        await trio.lowlevel.checkpoint()
        await until(lambda: not self._migration.pins, "replays a pinned task", safe=False)
        with self._dispatcher.lock:
            self._dispatcher.apply(membership.report_ready())
        await until(lambda: membership.is_active, None, safe=False)
        # Ranks that are processes have a replay of their own to come, and report on that. A cluster
        # has nothing to replay.
        is_news = signature.name not in (m.RANK_PROCESSES, m.SAVE_RUN)
        if membership.roster.leader == membership.me and is_news:
            with self._dispatcher.lock:
                self._dispatcher.apply(membership.show({"event": "say", "text": self._summary()}))

    async def fetch_snapshots(self, loop: int, iteration_s: float | None) -> None:
        """Do nothing, since the result log already has every snapshot that this replay can use."""

    async def refuse(self, cause: str) -> NoReturn:
        """End the job, because `main` does not take the way that it took before."""
        text = f"the program does not replay to its checkpoint: {cause}; {self._advice()}"
        self._dispatcher.fail(MismatchError(text))
        await trio.sleep_forever()

    def _saved_signature(self) -> m.Signature | None:
        """The call that `main` made here before, or None if a snapshot has replaced it."""
        with self._dispatcher.lock:
            log, call = self._calls.result_log, self._calls.finished
            if not self._calls.is_closed:
                return self._saved.manifest.signature
            return log[call].signature if call in log else None

    def _summary(self) -> str:
        """The line that tells the user that the work goes on."""
        seconds, recoveries = trio.current_time() - self._began_at, self._membership.recoveries
        since = f"recovery {recoveries}" if recoveries else "loading the checkpoint"
        text = f"work goes on, {seconds:.1f} s after {since}"
        if seconds >= _SLOW_S and self._calls_replayed >= _MANY_CALLS:
            text += (
                f"; main had to run again through {self._calls_replayed:,} job-wide calls, which "
                "it can skip if you mark its long loop with phoenix.steps"
            )
        return text

    def _difference(self, now: m.Signature, then: m.Signature) -> str:
        how = f"is now {now}, and was {then}"
        if str(now) == str(then):
            how = f"is still {now}, but its arguments differ in a part that is not shown here"
        return f"its job-wide call {self._calls.finished + 1} {how}"

    def _advice(self) -> str:
        if self._membership.settings.allow_changed:
            return (
                "--allow-changed needs the same calls up to the checkpoint, so undo that change, "
                "or leave out both it and --resume to start afresh"
            )
        return "compute with `once` whatever could differ between two runs"

    def defer(self, what: Frame | VpSet | dict[str, Any]) -> None:
        """Drop a message, claim or log line, since the checkpoint already has its effect."""

    def stuck(self, waits: list[str]) -> None:
        """Restart the job from the beginning, as the replay waits for a message in vain."""
        self._launch.say(
            f"warning: the program cannot be replayed to its checkpoint, since it {waits[0]} for a "
            "message that was already received; it starts again, and takes no more checkpoints; "
            "receive in messages() instead"
        )
        self._dispatcher.apply(self._membership.halt(replay_failed=True))

    def initial_vps(self, share: VpSet) -> VpSet:
        """Queue the checkpoint's parts to be installed, and return an empty set.

        This peer gets its whole `share` later, when those parts are installed.
        """
        manifest, parts, are_replicas = self._saved
        place = place_of(manifest.call, OPEN if manifest.is_open else ENTERED)
        while parts:
            part, blocks = parts.popitem()
            begin = m.MoveBegin(0, manifest.parts[part].vps, place, adopt=True)
            self._migration.add_saved_part(part, begin, blocks, are_replicas)
        return VpSet.empty()

    def send_deferred(self) -> None:
        """Do nothing, since `defer` keeps nothing during a replay."""
