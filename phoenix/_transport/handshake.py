"""Both ends prove that they know the job's token, before anything else is decoded.

    dialler                                       acceptor
    hello: preamble, nonce, from, to, terms, mac  ->
                                              <-  challenge: preamble, verdict, terms, nonce, mac
                         the handshake of TLS, if either end wants it
    response: greeting, mac                       ->
                                              <-  welcome: greeting, mac

Each mac covers all that was said before it, so nobody in between can change the terms. Only the
preamble is the same in every version. Up to the challenge every message has a fixed size, so a
stranger chooses no allocation and never reaches the TLS library.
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

VERSION: Final = 4
CLIENT: Final = -1  # in a hello, from: not a peer; to: whoever listens there
CONTROL_LINK: Final = -2  # in a hello, from: a peer that calls about relaying
HOP: Final = b"\x8a"  # in place of a hello: a relay's ticket follows
HOP_BYTES: Final = 33
NAMELESS: Final = bytes(16)
NO_MARK: Final = bytes(16)  # of a connection that leaves its machine

# Purposes: a connection that stands alone, one that carries a link, and a link's sentinel.
ONE_SHOT, LINK, KEEPALIVE = range(3)
# Stances on TLS. An end is willing where it sees the connection stay on its machine.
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
_GREETING: Final = struct.Struct("<16s16sQHB")
_RECORD_HEAD: Final = struct.Struct(">3xH")  # of TLS: the length
_GO_ON, _WRONG_TOKEN, _WRONG_PEER, _NEEDS_TLS, _LACKS_TLS = b"\0", b"\1", b"\2", b"\3", b"\4"
_SAME_TLS: Final = "give --no-tls to every launcher of a job, or to none"


class LinkGreeting(NamedTuple):
    """What an end says of the link that the connection is for."""

    name: bytes = NAMELESS  # of its own end
    partner: bytes = NAMELESS  # the other end's name, if it has heard it
    received: int = 0  # bytes, over all earlier connections
    port: int = 0  # at which it listens
    answer: int = OPEN


NO_LINK: Final = LinkGreeting()


class HandshakeRefusal(ProtocolError):
    """The acceptor turns a dialler away, and should send `reply` before it hangs up."""

    def __init__(self, reason: str, reply: bytes = b"") -> None:
        super().__init__(reason)
        self.reply = reply


class _HandshakeEnd:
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
        """Read no more than this: what follows the handshake is not ours."""
        if self.cipher is not None:
            return self._record_bytes - len(self._record)
        return self._size - len(self._heard)

    def receive(self, data: bytes) -> bytes:
        """Take at most `needed` bytes, and give what to send. Raises ProtocolError."""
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
        self._transcript += said
        return said + hmac.digest(self._key, label + b"\0" + self._transcript, "sha256")

    def _is_signed(self, label: bytes, message: bytes) -> bool:
        return hmac.compare_digest(message, self._signed(label, message[:-_MAC_BYTES]))


class Dialler(_HandshakeEnd):
    """Send `hello` first. Once `proved`, the connection carries chunks, through any `cipher`.

    `port` is this end's own, or 0 if the connection is known not to be direct. `mark` tells
    it from every other connection within a machine.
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
    """Once `proved`, send `welcome()` to open the connection. Raises only Refusal.

    `port` and `mark` are the caller's, as this end sees them.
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
        # The hello was made with the token. It could be a replay, so it earns only patience.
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
        if self.purpose > KEEPALIVE or stance > WANTS_TLS:
            raise HandshakeRefusal("its terms are unknown")
        if stance == NO_TLS and self._stance != NO_TLS:
            raise HandshakeRefusal("it has turned off TLS", self._preamble + _NEEDS_TLS)
        if stance != NO_TLS and self._stance == NO_TLS and self.purpose != ONE_SHOT:
            raise HandshakeRefusal("it requires TLS", self._preamble + _LACKS_TLS)
        self.has_signed_hello = True
        marks_agree = mark == self._mark or NO_MARK in (mark, self._mark)
        self.is_direct = port != 0 and port == self._port and marks_agree
        # A tunnel looks local from both ends, wherever it leads.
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
