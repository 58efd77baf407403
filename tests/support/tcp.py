"""TCP transports on loopback, each with an owner that records the events."""

import socket
import threading
import time
from collections import deque
from contextlib import asynccontextmanager, contextmanager

import trio

from phoenix._locks import new_lock
from phoenix._transport.frame import DATA, USER, Frame
from phoenix._transport.handshake import Dialler
from phoenix._transport.interface import LinkClosed, LinkLost, RelayLeaving, SendsWritten
from phoenix._transport.tcp.transport import TcpTransport

TOKEN = "a token for tests"
PATIENCE_S = 20


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def note(text, dest=0):
    return Frame(USER, 0, dest, text.encode(), ())


def hung_up(connection):
    """Read until the other end closes, and give what it said."""
    heard = b""
    try:
        while data := connection.recv(4096):
            heard += data
    except ConnectionResetError:
        pass
    return heard


def proved_connection(address, token=TOKEN):
    connection = socket.create_connection(address, PATIENCE_S)
    handshake = Dialler(token)
    connection.sendall(handshake.hello)
    while not handshake.proved:
        connection.sendall(handshake.receive(connection.recv(handshake.needed)))
    return connection


class Owner:
    """Records a transport's events. `lock` stands for the peer's: holding it stops the pump."""

    def __init__(self, transport, number, address):
        self.transport, self.number, self.address = transport, number, address
        self.events, self.lock = deque(), new_lock()
        self._arrivals = threading.Semaphore(0)
        transport.identify(number)
        transport.start(self._pump)

    def call(self, method, *arguments):
        with self.lock:
            return getattr(self.transport, method)(*arguments)

    def send(self, peer, frame, lane=DATA):
        return self.call("send", peer, lane, frame)

    def hear(self):
        """Blocks, as computing does: on trio's thread, only the progress threads move bytes."""
        assert self._arrivals.acquire(timeout=PATIENCE_S), "nothing arrived"
        return self.events.popleft()

    def _keep(self, *event):
        self.events.append(event)
        self._arrivals.release()

    def on_frame(self, peer, frame):
        self._keep("frame", peer, frame)

    def _pump(self):
        self.poll(False)

    def poll(self, attentive, patient=False):
        with self.lock:
            return self._poll(attentive, patient)

    def _poll(self, attentive, patient):
        moved = self.transport.poll(attentive, patient)
        while self.transport.events:
            match self.transport.events.popleft():
                case peer, LinkLost(reason):
                    self._keep("lost", peer, reason)
                case peer, LinkClosed():
                    self._keep("goodbye", peer)
                case peer, RelayLeaving():
                    self.on_relay_leaving(peer)
                case _, SendsWritten():
                    self._keep("written")
                case _, Exception() as error:
                    self._keep("error", error)
                case peer, frame:
                    self.on_frame(peer, frame)
        return moved

    def on_relay_leaving(self, peer):
        self._keep("relay leaving", peer)


class End(Owner):
    """The owner of a TCP transport that listens on loopback."""

    def __init__(self, number, host="127.0.0.1", token=TOKEN, port=0, **options):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
        address = listener.getsockname()[:2]
        transport = TcpTransport(token, listener_fd=listener.detach(), **options)
        super().__init__(transport, number, address)

    @contextmanager
    def inside(self):
        """Hold the transport's lock too, as a test must in order to call the transport's parts."""
        with self.lock, self.transport._lock:
            yield


@asynccontextmanager
async def ends(count, host="127.0.0.1", **options):
    made = [End(number, host, **options) for number in range(count)]
    for end in made:
        for other in made:
            end.call("introduce", other.number, other.address)
    async with trio.open_nursery() as nursery:
        for end in made:
            nursery.start_soon(end.transport.serve)
        try:
            yield made
        finally:
            for end in made:
                await end.transport.close(0)
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def web(count, dials, *, stranger_listens=False):
    """Ends of which only the pairs in `dials` can be dialled, first to second, as joiners."""
    with socket.socket() as stranger:
        stranger.bind(("127.0.0.1", 0))
        if stranger_listens:
            stranger.listen()
        async with ends(count) as made:
            for end in made:
                end.relay_leaving = set()
                end.on_relay_leaving = end.relay_leaving.add
                for other in made:
                    if (end.number, other.number) not in dials and other is not end:
                        end.call("introduce", other.number, stranger.getsockname())
            for caller, contact in dict(reversed(dials)).items():
                made[caller].call("introduce", -1, made[contact].address)
                made[caller].send(-1, note("may I join?"))
                made[contact].hear()
            yield made


def pretend_hosts_differ(monkeypatch):
    """Treat loopback as a network: links get TLS and keepalives, and refusals prove nothing."""
    monkeypatch.setattr("phoenix._transport.tcp.sockets.is_local", lambda _: False)


async def until(condition):
    with trio.fail_after(PATIENCE_S):
        while not condition():
            await trio.sleep(0.001)


def block_until(condition):
    """Only progress threads move bytes meanwhile, so an end whose lock is held does nothing."""
    deadline_s = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(0.001)


def in_trio(test):
    """pytest finds the test's fixtures through `__wrapped__`."""

    def run(**fixtures):
        trio.run(lambda: test(**fixtures))

    run.__wrapped__ = test
    return run
