"""A process's whole time in a job: one `Peer` after another, on one network."""

from collections.abc import Awaitable, Callable
from typing import Any

from phoenix.runtime.failure import Ending
from phoenix.runtime.launch import Launch
from phoenix.runtime.machine import Machine
from phoenix.runtime.network import Network
from phoenix.runtime.peer import Peer


class Life:
    def __init__(
        self,
        launch: Launch,
        connect: Callable[[], Network],
        machine: Machine,
        make_peer: Callable[[Launch, Network, Machine], Peer] = Peer,
    ) -> None:
        self.network = connect()
        self.peer = make_peer(launch, self.network, machine)

    @property
    def ending(self) -> Ending | None:
        return self.peer.ending

    async def run(self, main: Callable[[], Awaitable[Any]]) -> Ending:
        return await self.peer.run(main)

    def leave(self) -> None:
        self.peer.leave()

    def end(self, ending: Ending) -> None:
        self.peer.end(ending)
