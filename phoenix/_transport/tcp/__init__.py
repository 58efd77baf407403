"""The network over TCP: the only part of a peer that touches sockets."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phoenix._transport.tcp.transport import TcpTransport

__all__ = ["TcpTransport"]


def __getattr__(name: str) -> Any:
    """Commands use this package's sockets, and start sooner without trio."""
    if name != "TcpTransport":
        raise AttributeError(name)
    from phoenix._transport.tcp.transport import TcpTransport

    return TcpTransport
