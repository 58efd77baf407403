"""Answers the `phoenix` command, which connects to any member as a client."""

from time import monotonic
from typing import Any

from phoenix._address import show_address
from phoenix._locks import needs_lock
from phoenix._protocol import messages as m
from phoenix._protocol.lifecycle import Ending
from phoenix._protocol.member import Membership
from phoenix._runtime.call_tracker import CallTracker
from phoenix._runtime.delivery import Delivery
from phoenix._runtime.dispatcher import Dispatcher
from phoenix._runtime.launch_settings import Launch
from phoenix._space.vpset import SPACE


class CommandServer:
    """Answers queries for the job's status or program, and commands to leave or to stop."""

    def __init__(
        self,
        membership: Membership,
        dispatcher: Dispatcher,
        delivery: Delivery,
        calls: CallTracker,
        launch: Launch,
    ) -> None:
        self._lock = dispatcher.lock
        self._membership, self._dispatcher = membership, dispatcher
        self._delivery, self._calls, self._launch = delivery, calls, launch
        dispatcher.on_client(m.ClientQuery, self.answer)
        dispatcher.on_client(m.LeaveCommand, self._on_please_leave)
        dispatcher.on_client(m.Abort, self._on_abort)

    @needs_lock
    def answer(self, client: int, inquiry: m.ClientQuery) -> None:
        if inquiry.topic == "status":
            self._dispatcher.tell(client, m.ClientReply(self.status()))
        elif inquiry.topic == "program":
            self._dispatcher.tell(
                client, m.ClientReply((self._launch.program, self._launch.source))
            )

    @needs_lock
    def status(self) -> dict[str, Any]:
        """What `phoenix status` shows, as far as this peer knows it without asking the others."""
        membership, launch, signature = self._membership, self._launch, self._calls.signature
        roster = membership.roster
        sizes = self._delivery.router.ownership.sizes() if membership.is_active else {}
        states = dict.fromkeys(roster.joining, "joining") | dict.fromkeys(roster.leaving, "leaving")
        peers = [
            {
                "id": member.id,
                "host": member.host,
                "pid": member.pid,
                "address": show_address(member.address),
                "share": sizes.get(member.id, 0) / SPACE,
                "leaving": member.id in roster.leaving,
                "state": states.get(member.id, "running"),
                "pure_python": member.why_pure_python,
            }
            for member in roster.members.values()
        ]
        is_resumable = launch.observer.describe_ranks is not None
        ranks = {"ranks": self.own_ranks(), "rank_links": []} if is_resumable else {}
        return {
            "peers": peers,
            **ranks,
            **({"cluster": True} if launch.is_cluster else {}),
            "lead": roster.leader,
            "started": membership.is_active,
            "program": launch.program.name,
            "arguments": list(launch.program.arguments),
            "mpi4py": launch.mpi4py,
            "finished_calls": self._calls.result_log.length,
            "call": str(signature) if signature else None,
            "recovering": not membership.is_live,
            "links": [],
            "relayed": [],
            "applicants": [],
            "progress": self.progress(),
            **self.history(),
        }

    @needs_lock
    def history(self) -> dict[str, Any]:
        """The part of the status that tells of the past: checkpoints, recoveries and events."""
        observer, now = self._launch.observer, monotonic()
        checkpoint = None
        if observer.checkpoint is not None:
            when, number = observer.checkpoint
            on_disk = number == observer.checkpoint_on_disk
            checkpoint = {"number": number, "age_s": now - when, "on_disk": on_disk}
        return {
            "checkpoint": checkpoint,
            "recoveries": self._membership.recoveries + observer.rank_recoveries,
            "events": [{"age_s": now - when, "text": text} for when, text in observer.events],
        }

    def own_ranks(self) -> list[dict[str, int]]:
        """This peer's entries in the status of a resumable mpi4py job."""
        describe, me = self._launch.observer.describe_ranks, self._membership.me
        ranks = describe() if describe else []
        return [{"rank": each["rank"], "pid": each["pid"], "peer": me} for each in ranks]

    def progress(self) -> dict[str, float] | None:
        """What this peer's program last passed to `phoenix.progress`, and how long ago."""
        if (last := self._launch.observer.progress) is None:
            return None
        return {"done": last[1], "total": last[2], "age_s": monotonic() - last[0]}

    def _on_please_leave(self, client: int, request: m.LeaveCommand) -> None:
        members = self._membership.roster.members
        self._dispatcher.tell(
            client, m.ClientReply(None if request.peer in members else list(members))
        )
        if request.peer in members:
            self._dispatcher.tell(request.peer, request)

    def _on_abort(self, client: int, abort: m.Abort) -> None:
        self._dispatcher.tell(client, m.ClientReply(None))
        self._dispatcher.apply(self._membership.abort(Ending.of_abort(abort), abort, is_first=True))
