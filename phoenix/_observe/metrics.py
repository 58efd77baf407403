"""Serves a job's status over HTTP as Prometheus metrics. Needs prometheus-client."""

import socket
from collections.abc import Callable, Iterator
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from phoenix._address import Address
from phoenix._observe.status_views import Status
from phoenix._terminal import plain

_REQUEST_SECONDS = 10.0

# The metrics that each peer has: the type, the name, the key in the status, and the help text.
_PEER_METRICS = (
    (GaugeMetricFamily, "share_ratio", "share", "Its fraction of the vps"),
    (GaugeMetricFamily, "memory_bytes", "memory_bytes", "Resident memory"),
    (GaugeMetricFamily, "mailbox_messages", "mailbox", "Messages that wait to be received"),
    (CounterMetricFamily, "busy_seconds", "busy_s", "Time in which the program did not wait"),
    (CounterMetricFamily, "cpu_seconds", "cpu_s", "Processor time, polling included"),
    (CounterMetricFamily, "sent_bytes", "sent_bytes", "Bytes sent to other peers"),
    (CounterMetricFamily, "received_bytes", "received_bytes", "Bytes received from other peers"),
)


class _JobCollector(Collector):
    """Fetches the job's status on each scrape. `status` returns None if no peer answers."""

    def __init__(self, status: Callable[[], Status | None]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("phoenix_up", "Whether any peer answered", status is not None)
        if status is not None:
            yield from families(status)


def families(status: Status) -> Iterator[Metric]:
    """Convert a job's status to Prometheus metric families."""
    about = GaugeMetricFamily("phoenix_job_info", "What the job runs", labels=["program"])
    about.add_metric([plain(status["program"])], 1)
    yield about
    yield GaugeMetricFamily("phoenix_peers", "Members of the job", len(status["peers"]))
    yield GaugeMetricFamily("phoenix_relayed_links", "Links through relays", len(status["relayed"]))
    yield CounterMetricFamily("phoenix_calls", "Finished job-wide calls", status["finished_calls"])
    yield CounterMetricFamily("phoenix_recoveries", "Returns to a checkpoint", status["recoveries"])
    if checkpoint := status["checkpoint"]:
        text = "Time since the last checkpoint was whole"
        yield GaugeMetricFamily("phoenix_checkpoint_age_seconds", text, checkpoint["age_s"])
    peers = [peer | {"answers": peer["state"] != "unresponsive"} for peer in status["peers"]]
    answers = GaugeMetricFamily, "responsive", "answers", "Whether it answered in time"
    for kind, name, key, text in (answers, *_PEER_METRICS):
        family = kind(f"phoenix_peer_{name}", text, labels=["peer", "host"])
        for peer in peers:
            if key in peer:
                family.add_metric([str(peer["id"]), plain(peer["host"])], peer[key])
        yield family


class MetricsServer:
    """The HTTP server that Prometheus scrapes.

    It binds its port when it is created, so that a port in use is reported before any peer starts.
    """

    def __init__(self, family: socket.AddressFamily, address: Address) -> None:
        self._registry = CollectorRegistry()

        class ScrapeHandler(MetricsHandler):
            registry, timeout = self._registry, _REQUEST_SECONDS

        class ScrapeListener(ThreadingHTTPServer):
            address_family = family

            def server_bind(self) -> None:
                """Bind without the DNS look-up of this host's name that HTTPServer makes."""
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self.socket.bind(self.server_address)

            def handle_error(self, *_: object) -> None:
                """Print nothing, so that a scraper that hangs up does not clutter stderr."""

        self._listener = ScrapeListener(address, ScrapeHandler)
        self.address: Address = self._listener.socket.getsockname()[:2]

    def serve(self, status: Callable[[], Status | None]) -> None:
        """Answer scrapes for ever, calling `status` for each. Run this on a thread of its own."""
        self._registry.register(_JobCollector(status))
        self._listener.serve_forever(poll_interval=3600)
