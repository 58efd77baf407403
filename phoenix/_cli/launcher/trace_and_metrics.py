"""The launcher's side of --trace and --metrics.

The modules that these need are imported only when the flags are given.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

from phoenix._address import Address, show_address
from phoenix._cli.running_job import fetch_status
from phoenix._cli.signals import HANDLED_SIGNALS
from phoenix.errors import PhoenixError, UsageError


def check_trace(path: str, inputs: Iterable[str]) -> None:
    """Refuse a --trace path that cannot be written or that holds something other than a trace.

    The file is not changed. `inputs` are the words of the command that may name files which the job
    needs, and which the trace must not overwrite.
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
    """Write the lines of a peer's "trace" event to the trace file on the launcher's machine.

    Founders report their lines as events, so the file is complete even if they run on other hosts.
    """
    from phoenix._observe.tracefile import TraceFile

    try:
        TraceFile(path, event["job"]).add(event["lines"].encode(), claim=True)
    except OSError as error:
        say(f"the trace is incomplete: cannot write {path}: {error.strerror}; the job goes on")


class MetricsEndpoint:
    """An HTTP server that gives Prometheus the status of the whole job.

    It asks the job only when it is scraped, so the peers do no work for it in between.
    """

    def __init__(self, address: Address) -> None:
        try:
            from phoenix._observe.metrics import MetricsServer
        except ImportError:
            raise UsageError(
                "--metrics needs prometheus-client; pip install 'phoenix-runtime[metrics]'"
            ) from None
        try:
            family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
            self._server = MetricsServer(family, address)
        except OSError as error:
            raise UsageError(
                f"--metrics: cannot listen at {show_address(address)}: {error.strerror}; "
                "give a free port, or 0 for any"
            ) from None

    def serve(
        self, token: str, addresses: Callable[[], list[Address]], say: Callable[[str], None]
    ) -> None:
        """Start serving in a thread. Each scrape calls `addresses` to find the job's peers."""

        def status() -> dict[str, Any] | None:
            try:
                return fetch_status(addresses(), token, "load")
            except (OSError, PhoenixError):
                return None

        def run() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
            self._server.serve(status)

        threading.Thread(target=run, name="metrics", daemon=True).start()
        say(f"metrics are at http://{show_address(self._server.address)}/metrics")
