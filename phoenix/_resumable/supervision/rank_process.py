"""One rank's process, as its peer sees it: starting it, its output, its channels and its end."""

import math
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import trio

from phoenix import _limits
from phoenix._resumable.supervision import channel
from phoenix._resumable.supervision.ready_memory import ReadyMemory
from phoenix._transport.tcp import brokered

# How long to go on reading after the process has exited. Its children may keep the stream open.
_LAST_MESSAGES_S = 0.2
_LONGEST_LINE_BYTES = _limits.MIB
_PROMPT_S = 0.1  # an unfinished line is passed on after this long, since it may be a prompt


@dataclass(frozen=True)
class RankCommand:
    """How the launcher's code starts a rank, and cleans up after one."""

    argv: Sequence[str]  # the descriptors of the two channels are added
    config: bytes  # for `RankSetup`
    has_stdin: bool  # this peer has the launcher's standard input
    kill_marked: Callable[[str], None]  # kills every process that has this variable


class RankProcess:
    """A child process that runs one rank. Nothing is read or written until `serve` is called."""

    def __init__(self, command: RankCommand, fixed: Mapping[str, str | None], has_stdin: bool):
        """`fixed` overrides this peer's environment, and removes a variable that is None."""
        self.is_killed = False  # on purpose
        self.ready_memory: ReadyMemory | None = None  # for the next snapshot that it sends
        self._kill_marked = command.kill_marked
        self._marker = f"_PHOENIX_RANK_{os.urandom(8).hex()}"
        self._stream, far_stream = socket.socketpair()
        self.broker, far_broker = socket.socketpair(type=socket.SOCK_DGRAM)
        self.broker.setblocking(False)
        self._outbox, self._unsent = trio.open_memory_channel[object](math.inf)
        environment = {**os.environ, **fixed, self._marker: ""}
        fds = far_stream.fileno(), far_broker.fileno()
        with far_stream, far_broker:
            # The rank starts with signals blocked, so that none can come before its handler exists.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                self._child = subprocess.Popen(
                    [*command.argv, ",".join(map(str, (*fds, os.getpid())))],
                    env={name: text for name, text in environment.items() if text is not None},
                    stdin=None if has_stdin else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=fds,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pid = self._child.pid
        self._has_closed = trio.Event()

    def send(self, message: object) -> None:
        self._outbox.send_nowait(message)

    def send_signal(self, number: int) -> None:
        self._child.send_signal(number)

    def is_suspended(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped the process."""
        try:
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return False

    def kill(self) -> None:
        self.is_killed = True
        self._child.kill()

    async def serve(
        self, on_message: Callable[[Any], None], on_request: Callable[[int], None]
    ) -> int:
        """Serve the process until it has ended, and return its code. If cancelled, kill it.

        `on_request` gets each rank to which the process wants a connection.
        """
        child, stream = self._child, trio.socket.from_stdlib_socket(self._stream)
        assert child.stdout is not None and child.stderr is not None
        outputs = [_Output(child.stdout.fileno(), 1), _Output(child.stderr.fileno(), 2)]
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write_messages, stream)
                nursery.start_soon(self._read_messages, stream, on_message)
                nursery.start_soon(self._read_requests, on_request)
                for output in outputs:
                    nursery.start_soon(output.forward)
                # Trio's shared limiter has only 40 threads, and writing checkpoints needs those.
                await trio.to_thread.run_sync(
                    self._wait_for_exit, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
                )
                with trio.move_on_after(_LAST_MESSAGES_S):
                    await self._has_closed.wait()
                nursery.cancel_scope.cancel()
        finally:
            child.kill()
            if child.wait():
                self._kill_marked(self._marker)
            for output in outputs:
                output.drain()
            for each in (stream, self.broker, child.stdout, child.stderr):
                each.close()
        return child.returncode

    def _wait_for_exit(self) -> None:
        """Wait without reaping, so that the pid stays this child's for as long as it is used."""
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    async def _write_messages(self, stream: trio.socket.SocketType) -> None:
        with suppress(ConnectionError):
            while True:
                for piece in channel.pieces_of(await self._unsent.receive()):
                    while piece:
                        piece = piece[await stream.send(piece) :]

    async def _read_messages(
        self, stream: trio.socket.SocketType, on_message: Callable[[Any], None]
    ) -> None:
        with suppress(ConnectionError):
            while True:
                on_message(await _receive(stream, self._buffer_for))
        self._has_closed.set()

    def _buffer_for(self, size_bytes: int) -> memoryview:
        return (self.ready_memory.take if self.ready_memory else channel.new_buffer)(size_bytes)

    async def _read_requests(self, on_request: Callable[[int], None]) -> None:
        while True:
            await trio.lowlevel.wait_readable(self.broker)
            try:
                request = self.broker.recv(brokered.REQUEST.size)
            except BlockingIOError:
                continue
            except ConnectionError:
                return
            on_request(*brokered.REQUEST.unpack(request))


async def _receive(stream: trio.socket.SocketType, buffer_for: Callable[[int], memoryview]) -> Any:
    steps = channel.reading(buffer_for)
    while True:
        try:
            room = next(steps)
        except StopIteration as stop:
            return stop.value
        while room:
            if not (count := await stream.recv_into(room)):
                raise ConnectionError
            room = room[count:]


class _Output:
    """Copies one of a rank's pipes to the peer's own, in whole lines, since ranks share it."""

    def __init__(self, source: int, destination: int) -> None:
        self._source, self._destination = source, destination
        self._unfinished = b""
        os.set_blocking(source, False)

    async def forward(self) -> None:
        while True:
            with trio.move_on_after(_PROMPT_S if self._unfinished else math.inf) as pause:
                await trio.lowlevel.wait_readable(self._source)
            if pause.cancelled_caught or len(self._unfinished) > _LONGEST_LINE_BYTES:
                self._write(len(self._unfinished))
            elif self._read() == 0:
                return

    def drain(self) -> None:
        self._read()
        self._write(len(self._unfinished))

    def _read(self) -> int | None:
        """Empty the pipe, pass on the whole lines, and return how many bytes there were."""
        try:
            data = os.read(self._source, _limits.MIB)
        except BlockingIOError:
            return None
        self._unfinished += data
        self._write(self._unfinished.rfind(b"\n") + 1)
        return len(data)

    def _write(self, count: int) -> None:
        data, self._unfinished = self._unfinished[:count], self._unfinished[count:]
        while data:
            data = data[os.write(self._destination, data) :]
