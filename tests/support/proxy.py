"""A TCP proxy on loopback that loses bytes which it has acknowledged, and resets connections."""

import select
import socket
import threading
from contextlib import suppress

from phoenix._transport.tcp.sockets import abort


class Proxy:
    """`budget()` gives the bytes, both ways together, after which a new connection is cut."""

    def __init__(self, target, budget=lambda: float("inf"), *, cut_in_order=False, keeps=False):
        self.target, self.budget = target, budget
        self.cuts = self.calls = self.swallowed_bytes = 0
        self.seen = bytearray()
        self.is_swallowing = False
        self.alter = lambda data: data
        self._close = socket.socket.close if cut_in_order else abort
        self._keeps = keeps
        self._era = 0
        self._threads = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self._start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def reset(self):
        """Cut the present connections, and carry later ones faithfully."""
        self._era += 1
        self.is_swallowing = False

    def stop(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self._listener.close()
        self.reset()

    def _start(self, work, *arguments):
        self._threads.append(threading.Thread(target=work, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._start(self._carry, self._listener.accept()[0], self._era, self.budget())
                self.calls += 1

    def _carry(self, near, era, budget):
        far = socket.socket()
        other, held = {near: far, far: near}, {near: b"", far: b""}  # by where they are bound
        with suppress(OSError):
            far.connect(self.target)
            for end in other:
                end.setblocking(False)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while budget > 0:
                sources = [end for end in other if not held[other[end]]]
                readable, writable, _ = select.select(sources, filter(held.get, other), [], 0.01)
                is_swallowing = self.is_swallowing
                if era != self._era:
                    break
                for end in writable:
                    count = end.send(held[end][: min(budget, 1 << 20)])
                    held[end], budget = held[end][count:], budget - count
                for end in readable:
                    if not (data := end.recv(1 << 18)):
                        raise ConnectionError
                    if self._keeps:
                        self.seen += data
                    if is_swallowing:
                        self.swallowed_bytes += len(data)
                    else:
                        held[other[end]] = self.alter(data)
        self.cuts += 1
        self._close(near)
        self._close(far)
