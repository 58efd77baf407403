"""The type of a network address, and the form in which messages show one."""

from typing import TypeAlias

Address: TypeAlias = tuple[str, int]


def show_address(address: Address) -> str:
    """The address as `host:port`, with brackets around an IPv6 host."""
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
