"""Addresses as people read them."""

from typing import TypeAlias

Address: TypeAlias = tuple[str, int]


def show_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
