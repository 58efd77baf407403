"""The TCP transport. `transport.py` holds the table of links, and `link.py` moves their bytes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phoenix._transport.tcp.transport import TcpTransport

__all__ = ["TcpTransport"]


def __getattr__(name: str) -> Any:
    """Import the transport late. Commands need only the sockets, and start sooner without trio."""
    if name != "TcpTransport":
        raise AttributeError(name)
    from phoenix._transport.tcp.transport import TcpTransport

    return TcpTransport
