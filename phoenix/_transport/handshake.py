"""The handshake, in which both ends prove that they know the job's token. It does no I/O.

Nothing else is decoded until this challenge-response exchange is complete:

    dialler                                       acceptor
    hello: preamble, nonce, from, to, terms, mac  ->
                                              <-  challenge: preamble, verdict, terms, nonce, mac
                         the handshake of TLS, if either end wants it
    response: greeting, mac                       ->
                                              <-  welcome: greeting, mac

Each mac is an HMAC, keyed with the token, of all that was said before it. So nobody in between can
change the terms, such as whether TLS is used. Only the preamble is the same in every version of the
protocol. Up to the challenge every message has a fixed size, so a dialler without the token can
neither choose the size of an allocation nor reach the TLS library.
"""

import hmac
import os
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, NamedTuple

from phoenix import _limits
from phoenix.errors import ProtocolError

if TYPE_CHECKING:
    from phoenix._transport.tls import Cipher

VERSION: Final = 8
# As a hello's source: the dialler is not a peer. As its target: whoever listens at that address.
CLIENT: Final = -1
CONTROL_LINK: Final = -2  # as a hello's source: the connection is a control link for relaying
HOP: Final = b"\x8a"  # in place of a hello: the connection is a hop of a circuit; a ticket follows
HOP_BYTES: Final = 33
NAMELESS: Final = bytes(16)  # in place of the name of a link's end that is not known
NO_MARK: Final = bytes(16)  # the mark of a connection that leaves its machine
NO_SEGMENT: Final = bytes(24)  # in place of the name of a segment of shared memory

# The purposes of a connection: it stands alone and is never made again; it carries a link; it is a
# link's keepalive connection; or each end will pass it on to a rank (see tcp/brokered.py).
ONE_SHOT, LINK, KEEPALIVE, FOR_RANKS = range(4)
# Stances on TLS. An end is merely WILLING if it sees the connection stay on its machine.
NO_TLS, WILLING, WANTS_TLS = range(3)
# Answers in a welcome: go on; this process has ended that link; this process never had it.
OPEN, GIVEN_UP, UNKNOWN_LINK = range(3)

_MAGIC: Final = b"\x89PHOENIX"
_PREAMBLE: Final = struct.Struct("<8sH")  # magic, version
_NONCE_BYTES: Final = 32
_MAC_BYTES: Final = 32
# nonce, from, to, purpose, stance, port, mark
_HELLO: Final = struct.Struct(f"<{_NONCE_BYTES}sqqBBH{len(NO_MARK)}s")
_CHALLENGE: Final = struct.Struct(f"<??{_NONCE_BYTES}s")  # uses TLS, is direct, nonce
_GREETING: Final = struct.Struct(f"<16s16sQHB{len(NO_SEGMENT)}s")
_RECORD_HEAD: Final = struct.Struct(">3xH")  # of a TLS record, which gives its length
_GO_ON, _WRONG_TOKEN, _WRONG_PEER, _NEEDS_TLS, _LACKS_TLS = b"\0", b"\1", b"\2", b"\3", b"\4"
_SAME_TLS: Final = "give --no-tls to every launcher of a job, or to none"


class LinkGreeting(NamedTuple):
    """What each end says about the link that the connection is for, so that the link can resume."""

    name: bytes = NAMELESS  # of the sender's end of the link
    partner: bytes = NAMELESS  # the name of the other end, if the sender knows it
    received: int = 0  # how many of the link's bytes the sender has, from all connections
    port: int = 0  # the port at which the sender listens
    answer: int = OPEN
    segment: bytes = NO_SEGMENT  # shared memory that the dialler offers, or the acceptor accepts


NO_LINK: Final = LinkGreeting()


class HandshakeRefusal(ProtocolError):
    """The acceptor refuses a dialler. The caller should send `reply`, and then hang up."""

    def __init__(self, reason: str, reply: bytes = b"") -> None:
        super().__init__(reason)
        self.reply = reply


class _HandshakeEnd:
    """What the dialler and the acceptor share: a state machine that is fed bytes.

    Each step names the size of the next message and the method that handles it (see `_expect`).
    """

    def __init__(self, token: str, version: int) -> None:
        self.proved = False  # the other end knows the token
        self.greeting = NO_LINK  # the other end's
        self.cipher: Cipher | None = None
        self.is_direct = False  # both ends see the same port and mark, so no proxy is in between
        self._key = token.encode(errors="surrogateescape")
        self._version = version
        self._preamble = _PREAMBLE.pack(_MAGIC, version)
        self._transcript = b""
        self._heard = b""
        self._record, self._record_bytes = b"", _RECORD_HEAD.size
        self._tls_bytes = 0
        self._expect(_PREAMBLE.size, self._on_preamble)

    @property
    def needed(self) -> int:
        """The most bytes that the caller may read next. Bytes after the handshake belong to the
        link.
        """
        if self.cipher is not None:
            return self._record_bytes - len(self._record)
        return self._size - len(self._heard)

    def receive(self, data: bytes) -> bytes:
        """Take at most `needed` bytes, and return the bytes to send. Raises ProtocolError.

        Once TLS has begun, the bytes are gathered into whole TLS records, first the header and then
        the rest, so that nothing beyond the handshake is ever read.
        """
        if self.cipher is None:
            return self._hear(data)
        self._record += data
        if len(self._record) == _RECORD_HEAD.size and data:
            self._record_bytes += _RECORD_HEAD.unpack(self._record)[0]
            self._tls_bytes += self._record_bytes
            if self._tls_bytes > _limits.HANDSHAKE_BYTES:
                raise HandshakeRefusal(
                    f"its handshake is longer than {_limits.HANDSHAKE_BYTES:,} bytes"
                )
        if self.needed:
            return b""
        record, self._record, self._record_bytes = self._record, b"", _RECORD_HEAD.size
        try:
            was_ready = self.cipher.is_ready
            content = self.cipher.shake(record)
            is_news = self.cipher.is_ready and not was_ready
            return self.cipher.seal(self._on_secured() if is_news else self._hear(content))
        except OSError as error:
            raise HandshakeRefusal(f"its TLS handshake failed: {error}") from None

    def _hear(self, data: bytes) -> bytes:
        """Gather plain bytes until the expected message is complete, and then run its step."""
        self._heard += data
        if self._step == self._on_preamble and not _MAGIC.startswith(self._heard[: len(_MAGIC)]):
            raise HandshakeRefusal("it does not speak Phoenix's protocol")
        if len(self._heard) > self._size:
            raise HandshakeRefusal("it sent more than the handshake holds")
        if len(self._heard) < self._size:
            return b""
        message, self._heard = self._heard, b""
        return self._step(message)

    def _expect(self, size: int, step: Callable[[bytes], bytes]) -> None:
        self._size, self._step = size, step

    def _on_preamble(self, message: bytes) -> bytes:
        raise NotImplementedError

    def _on_secured(self) -> bytes:
        return b""

    def _start_tls(self, *, accepting: bool) -> bytes:
        from phoenix._transport.tls import Cipher  # commands start sooner without `ssl`

        self.cipher = Cipher(self._key, accepting=accepting)
        self.cipher.shake(b"")
        return self.cipher.seal(b"")

    def _signed(self, label: bytes, said: bytes) -> bytes:
        """Add the message `said` to the transcript, and return the message with a mac appended.

        The mac covers the whole transcript, and `label`, which names the step of the handshake.
        """
        self._transcript += said
        return said + hmac.digest(self._key, label + b"\0" + self._transcript, "sha256")

    def _is_signed(self, label: bytes, message: bytes) -> bool:
        return hmac.compare_digest(message, self._signed(label, message[:-_MAC_BYTES]))


class Dialler(_HandshakeEnd):
    """The handshake of the end that made the connection.

    Send `hello` first. Once `proved` is true, the connection carries chunks, through `cipher` if
    there is one. `port` is this end's own port, or 0 if the connection is known not to be direct.
    `mark` comes from `sockets.mark`. The acceptor compares both with what it sees, to detect a
    proxy or a tunnel.
    """

    def __init__(
        self,
        token: str,
        source: int = CLIENT,
        target: int = CLIENT,
        version: int = VERSION,
        *,
        purpose: int = ONE_SHOT,
        stance: int = WILLING,
        port: int = 0,
        mark: bytes = NO_MARK,
        greeting: LinkGreeting = NO_LINK,
    ) -> None:
        super().__init__(token, version)
        self._target, self._stance, self._own_greeting = target, stance, greeting
        fields = _HELLO.pack(os.urandom(_NONCE_BYTES), source, target, purpose, stance, port, mark)
        self.hello = self._signed(b"hello", self._preamble + fields)

    def _on_preamble(self, message: bytes) -> bytes:
        _, version = _PREAMBLE.unpack(message)
        if version != self._version:
            raise ProtocolError(
                f"it runs protocol {version} and this process runs {self._version}; "
                "install the same version of Phoenix on both"
            )
        self._expect(1, self._on_verdict)
        return b""

    def _on_verdict(self, verdict: bytes) -> bytes:
        if verdict != _GO_ON:
            complaints = {
                _WRONG_TOKEN: "it refused the token; use the job's file, or its PHOENIX_TOKEN",
                _WRONG_PEER: f"it is another peer of this job, not peer {self._target}",
                _NEEDS_TLS: f"it requires TLS, which the caller has turned off; {_SAME_TLS}",
                _LACKS_TLS: f"it has turned off TLS, which the caller requires; {_SAME_TLS}",
            }
            raise ProtocolError(
                complaints.get(verdict, f"it gave the unknown verdict {verdict[0]}")
            )
        self._transcript += self._preamble + verdict
        self._expect(_CHALLENGE.size + _MAC_BYTES, self._on_challenge)
        return b""

    def _on_challenge(self, message: bytes) -> bytes:
        self._require(b"challenge", message)
        uses_tls, self.is_direct, _ = _CHALLENGE.unpack_from(message)
        if self._stance == WANTS_TLS and not uses_tls:
            raise ProtocolError(f"it offered a connection without TLS; {_SAME_TLS}")
        self._expect(_GREETING.size + _MAC_BYTES, self._on_welcome)
        return self._start_tls(accepting=False) if uses_tls else self._on_secured()

    def _on_secured(self) -> bytes:
        return self._signed(b"response", _GREETING.pack(*self._own_greeting))

    def _on_welcome(self, message: bytes) -> bytes:
        self._require(b"welcome", message)
        self.greeting, self.proved = LinkGreeting(*_GREETING.unpack_from(message)), True
        return b""

    def _require(self, label: bytes, message: bytes) -> None:
        if not self._is_signed(label, message):
            raise ProtocolError("it could not prove that it knows the job's token")


class Acceptor(_HandshakeEnd):
    """The handshake of the end that accepted the connection. It raises only HandshakeRefusal.

    Once `proved` is true, send `welcome()` to open the connection. `port` and `mark` are the
    dialler's, as this end sees them.
    """

    def __init__(
        self,
        token: str,
        number: int = CLIENT,
        version: int = VERSION,
        *,
        stance: int = WILLING,
        port: int = 0,
        mark: bytes = NO_MARK,
    ) -> None:
        super().__init__(token, version)
        self._number, self._stance, self._port, self._mark = number, stance, port, mark
        # The hello was made with the token. It could be a replay, so it only lifts the deadline.
        self.has_signed_hello = False
        self.source = CLIENT
        self.purpose = ONE_SHOT

    def welcome(self, greeting: LinkGreeting = NO_LINK) -> bytes:
        message = self._signed(b"welcome", _GREETING.pack(*greeting))
        return message if self.cipher is None else self.cipher.seal(message)

    def _on_preamble(self, message: bytes) -> bytes:
        _, version = _PREAMBLE.unpack(message)
        if version != self._version:
            raise HandshakeRefusal(
                f"it runs protocol {version}, not {self._version}", self._preamble
            )
        self._transcript = message
        self._expect(_HELLO.size + _MAC_BYTES, self._on_hello)
        return b""

    def _on_hello(self, message: bytes) -> bytes:
        if not self._is_signed(b"hello", message):
            raise HandshakeRefusal("it has another token", self._preamble + _WRONG_TOKEN)
        _, self.source, target, self.purpose, stance, port, mark = _HELLO.unpack_from(message)
        if target not in (CLIENT, self._number):
            raise HandshakeRefusal(f"it wants peer {target}", self._preamble + _WRONG_PEER)
        if self.purpose > FOR_RANKS or stance > WANTS_TLS:
            raise HandshakeRefusal("its terms are unknown")
        if stance == NO_TLS and self._stance != NO_TLS:
            raise HandshakeRefusal("it has turned off TLS", self._preamble + _NEEDS_TLS)
        if stance != NO_TLS and self._stance == NO_TLS and self.purpose != ONE_SHOT:
            raise HandshakeRefusal("it requires TLS", self._preamble + _LACKS_TLS)
        self.has_signed_hello = True
        marks_agree = mark == self._mark or NO_MARK in (mark, self._mark)
        self.is_direct = port != 0 and port == self._port and marks_agree
        # A tunnel looks local from both ends, even if it crosses a network, so it gets TLS.
        is_tunnelled = port != 0 and not self.is_direct and self._stance != NO_TLS
        uses_tls = is_tunnelled or WANTS_TLS in (stance, self._stance)
        self._expect(_GREETING.size + _MAC_BYTES, self._on_response)
        terms = _CHALLENGE.pack(uses_tls, self.is_direct, os.urandom(_NONCE_BYTES))
        if uses_tls:
            self._start_tls(accepting=True)
        return self._signed(b"challenge", self._preamble + _GO_ON + terms)

    def _on_response(self, message: bytes) -> bytes:
        if not self._is_signed(b"response", message):
            raise HandshakeRefusal("it failed the challenge")
        self.greeting, self.proved = LinkGreeting(*_GREETING.unpack_from(message)), True
        return b""
