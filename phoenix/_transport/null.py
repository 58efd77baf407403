"""The network of a job that has one peer, and can have no more."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

import trio

from phoenix._address import Address
from phoenix._transport.frame import Frame, Lane
from phoenix._transport.interface import Receiver


class NullTransport:
    def __init__(self) -> None:
        self.lock: AbstractContextManager[object] = threading.RLock()

    def start(self, receiver: Receiver) -> None:
        pass

    def identify(self, peer: int) -> None:
        pass

    def expect(self, whose: dict[Address, int]) -> None:
        pass

    def introduce(self, peer: int, address: Address) -> None:
        raise _no_others()

    def send(self, peer: int, lane: Lane, frame: Frame) -> None:
        raise _no_others()

    def stream(self, peer: int, frames: Iterator[Frame]) -> None:
        raise _no_others()

    def disconnect(self, peer: int) -> None:
        raise _no_others()

    def drop(self, peer: int) -> None:
        raise _no_others()

    def relayed(self) -> dict[int, list[int]]:
        return {}

    def traffic(self) -> dict[int, tuple[int, int]]:
        return {}

    def poll(self, attentive: bool, patient: bool = False) -> bool:
        return False

    async def address_toward(self, contact: Address) -> Address:
        raise _no_others()

    async def serve(self) -> None:
        await trio.sleep_forever()

    async def close(self, patience_s: float) -> None:
        pass


def _no_others() -> RuntimeError:
    return RuntimeError("a job started without a launcher has no other peers")
