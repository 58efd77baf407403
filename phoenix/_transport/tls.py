"""TLS 1.3 between processes that hold the same token.

Each process derives the same key and self-signed certificate from the token. It presents that
certificate and trusts no other. TLS runs over buffers in memory, so it works on any connection,
relayed ones included.

The handshake always runs here. Afterwards the C extension's `TlsChannel` takes the session over if
it can, and otherwise `TlsSocket` does.
"""

from __future__ import annotations

import _ssl
import datetime
import os
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Final

from phoenix import _limits, _native
from phoenix._transport.flat_frame import Piece

if _native.IS_COMPILED:
    from phoenix._native import _datapath

_IGNORE_DATES: Final = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` does not name
# A block holds many records for each system call, yet few enough to stay in the processor's cache.
_BLOCK_BYTES: Final = 128 * _limits.KIB
_RECORD_BYTES: Final = 16 * _limits.KIB


class Cipher:
    """One end of a TLS session, without a socket.

    Encrypted records go into `incoming` and come out of `outgoing`. Plain bytes are read from and
    written to `session`.
    """

    def __init__(self, key: bytes, *, accepting: bool) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session = make_context(key, accepting).wrap_bio(
            self.incoming, self.outgoing, accepting
        )
        self.is_ready = False

    def shake(self, record: bytes) -> bytes:
        """Process one TLS record that arrives during Phoenix's handshake. Raises OSError.

        Until TLS is set up, the record advances TLS's own handshake and the result is empty. After
        that, the result is the record's decrypted content.
        """
        self.incoming.write(record)
        try:
            if self.is_ready:
                return self.session.read(len(record))
            self.session.do_handshake()
            self.is_ready = True
        except ssl.SSLWantReadError:
            pass
        return b""

    def seal(self, data: bytes) -> bytes:
        """Encrypt `data`, and return all the records that are waiting to be sent."""
        if data:
            self.session.write(data)
        return self.outgoing.read()


def encrypted_channel(raw: socket.socket, cipher: Cipher) -> _datapath.TlsChannel | TlsSocket:
    """Return the channel for a connection whose handshake is over. Do not use `cipher` again."""
    is_drained = not (cipher.incoming.pending or cipher.outgoing.pending)
    if is_drained and not raw.getblocking() and _has_libssl():
        with suppress(AttributeError, ValueError):  # this Python's `ssl` is built in another way
            inner = cipher.session._sslobj  # type: ignore[attr-defined]
            return _datapath.TlsChannel(raw, inner, cipher.session.context)
    return TlsSocket(raw, cipher)


@cache
def _has_libssl() -> bool:
    if not _native.IS_COMPILED:
        return False
    path = getattr(_ssl, "__file__", None)
    return _datapath.load_libssl(path) if path else _datapath.load_libssl()


class TlsSocket:
    """A `ByteChannel` that encrypts what passes through a socket.

    It differs from a plain socket in two ways. After a send that took less than it was given, the
    next send must begin with the rest. And a reader must keep reading while `has_buffered()` is
    true, since the kernel does not know of those bytes and will not report them.
    """

    def __init__(self, raw: socket.socket, cipher: Cipher) -> None:
        self.raw = raw
        self._incoming, self._outgoing = cipher.incoming, cipher.outgoing
        self._session = cipher.session
        self._unsent: Piece = b""  # records that the kernel has not taken
        self._sealed_bytes = 0  # how many plain bytes those records hold

    def has_buffered(self) -> bool:
        return bool(self._incoming.pending or self._session.pending())

    def send(self, data: Piece, flags: int = 0) -> int:
        return self.sendmsg([data], (), flags)

    def sendmsg(self, pieces: Sequence[Piece], _: tuple[()], flags: int) -> int:
        """Encrypt and send. Bytes count as sent only when the kernel has their whole records."""
        done, total = 0, sum(map(len, pieces))
        try:
            while done < total:
                if not self._sealed_bytes:
                    self._seal(pieces, done)
                while (count := self.raw.send(self._unsent, flags)) < len(self._unsent):
                    self._unsent = memoryview(self._unsent)[count:]
                done += self._sealed_bytes
                self._unsent, self._sealed_bytes = b"", 0
        except BlockingIOError:
            if not done:
                raise
        return done

    def recv(self, most_bytes: int) -> bytes:
        while self.has_buffered() or self._pull():
            try:
                return self._session.read(min(most_bytes, _RECORD_BYTES))
            except ssl.SSLWantReadError:
                pass
        return b""

    def recv_into(self, gap: memoryview) -> int:
        read, done, size = self._session.read, 0, len(gap)
        while not done and (self.has_buffered() or self._pull()):
            try:
                while done < size:
                    count: int = read(size - done, gap[done:])  # type: ignore[assignment]
                    if not count:
                        return done
                    done += count
            except ssl.SSLWantReadError:
                pass
        return done

    def _pull(self) -> bool:
        """Read more records from the socket. Return False at the end of the connection."""
        return bool(self._incoming.write(self.raw.recv(_BLOCK_BYTES)))

    def _seal(self, pieces: Sequence[Piece], skipped: int) -> None:
        """Encrypt the next block of `pieces`, after the first `skipped` bytes, into `_unsent`."""
        room = _BLOCK_BYTES
        small: list[Piece] = []  # small pieces are joined, so that they share a record
        for piece in pieces:
            if skipped >= len(piece):
                skipped -= len(piece)
                continue
            part = memoryview(piece)[skipped : skipped + room]
            skipped, room = 0, room - len(part)
            if len(part) < _RECORD_BYTES:
                small.append(part)
            else:
                self._write_together(small)
                self._session.write(part)
            if not room:
                break
        self._write_together(small)
        self._unsent, self._sealed_bytes = self._outgoing.read(), _BLOCK_BYTES - room

    def _write_together(self, pieces: list[Piece]) -> None:
        if pieces:
            self._session.write(b"".join(pieces))
            pieces.clear()


@lru_cache(maxsize=8)
def make_context(key: bytes, accepting: bool) -> ssl.SSLContext:
    """A TLS context that presents the token's certificate, and requires the same in return."""
    certificate, private_key = _identity(key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if accepting else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= _IGNORE_DATES
    if accepting:
        context.num_tickets = 0
    context.load_verify_locations(cadata=certificate.decode())
    with _as_path(certificate) as certificate_path, _as_path(private_key) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    return context


def _identity(key: bytes) -> tuple[bytes, bytes]:
    """Derive the certificate and its private key from the token, and return both as PEM."""
    # These imports take a tenth of a second, which a job on one machine need not pay.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    seed = HKDF(SHA256(), 32, salt=None, info=b"phoenix tls key 1").derive(key)
    private_key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "phoenix")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(private_key.public_key())
        .serial_number(1)
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .sign(private_key, None)
    )
    return (
        certificate.public_bytes(Encoding.PEM),
        private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


@contextmanager
def _as_path(content: bytes) -> Iterator[str]:
    """Offer `content` under a path, as `ssl` requires. A pipe keeps the key off the disk."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
