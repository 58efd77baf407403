"""A launcher's part in --trace and --metrics. What they need loads only when they are given."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

from phoenix._address import Address, show_address
from phoenix._cli.contact import fetch_status
from phoenix._cli.signals import HANDLED_SIGNALS
from phoenix.errors import PhoenixError, UsageError


def check_trace(path: str, inputs: Iterable[str]) -> None:
    """Refuse a path that cannot be written or holds something else, and leave it as it is.

    `inputs` are the words of the command that may name files which the job needs.
    """
    import tempfile

    from phoenix._observe.tracefile import OPENING

    folder = os.path.dirname(os.path.realpath(path))
    if path.endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
        raise UsageError(f"--trace: {path} is not an ordinary file; name one, such as trace.json")
    try:
        try:
            with open(path, "r+b") as file:
                start = file.read(len(OPENING))
        except FileNotFoundError:
            start = b""
            if not os.path.isdir(folder):
                raise UsageError(f"--trace: the folder of {path} does not exist") from None
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"--trace: cannot write {path}: {error.strerror}; name another file"
        ) from None
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise UsageError(f"--trace: the job itself uses {path}; name another file")
    if start not in (b"", OPENING) and not path.lower().endswith(".json"):
        raise UsageError(
            f"--trace: {path} is not a trace, and would be overwritten; name another file, such "
            "as trace.json"
        )


def add_to_trace(path: str, event: dict[str, Any], say: Callable[[str], None]) -> None:
    """Write the lines that a starting peer has reported, wherever that peer runs."""
    from phoenix._observe.tracefile import TraceFile

    try:
        TraceFile(path, event["job"]).add(event["lines"].encode(), claim=True)
    except OSError as error:
        say(f"the trace is incomplete: cannot write {path}: {error.strerror}; the job goes on")


class MetricsEndpoint:
    """Serves the whole job's status to Prometheus. Peers do nothing between scrapes."""

    def __init__(self, address: Address) -> None:
        try:
            from phoenix._observe.metrics import Server
        except ImportError:
            raise UsageError(
                "--metrics needs prometheus-client; pip install 'phoenix-runtime[metrics]'"
            ) from None
        try:
            family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
            self._server = Server(family, address)
        except OSError as error:
            raise UsageError(
                f"--metrics: cannot listen at {show_address(address)}: {error.strerror}; "
                "give a free port, or 0 for any"
            ) from None

    def serve(
        self, token: str, addresses: Callable[[], list[Address]], say: Callable[[str], None]
    ) -> None:
        def status() -> dict[str, Any] | None:
            try:
                return fetch_status(addresses(), token, "load")
            except (OSError, PhoenixError):
                return None

        def run() -> None:
            signal.pthread_sigmask(
                signal.SIG_BLOCK, HANDLED_SIGNALS
            )  # they are for the main thread
            self._server.serve(status)

        threading.Thread(target=run, name="metrics", daemon=True).start()
        say(f"metrics are at http://{show_address(self._server.address)}/metrics")
