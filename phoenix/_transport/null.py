"""The null transport, for a job that has one peer and can have no more."""

from typing import Any, NoReturn

from phoenix._transport.interface import Transport
from phoenix.errors import InternalError


def _no_others(*_: Any, **__: Any) -> NoReturn:
    raise InternalError("a job started without a launcher has no other peers")


class NullTransport(Transport):
    """A transport with no links, which therefore needs no sockets and no threads."""

    send = stream = introduce = disconnect = drop = address_toward = _no_others

    def identify(self, peer: int) -> None:
        pass
