"""TLS 1.3 between holders of one token, over bytes in memory.

Every holder derives the same key and self-signed certificate, presents it, and trusts no other.
"""

import datetime
import os
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Final

from phoenix import _limits
from phoenix._transport.flat_frame import Piece

_IGNORE_DATES: Final = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` does not name
# A block holds many records for each system call, yet few enough to stay in the processor's cache.
_BLOCK_BYTES: Final = 128 * _limits.KIB
_RECORD_BYTES: Final = 16 * _limits.KIB


class Cipher:
    """Records go into `incoming` and come out of `outgoing`; `session` has the plain side."""

    def __init__(self, key: bytes, *, accepting: bool) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session = make_context(key, accepting).wrap_bio(
            self.incoming, self.outgoing, accepting
        )
        self.is_ready = False

    def shake(self, record: bytes) -> bytes:
        """Take a record of the handshake, or a later one and give its content. Raises OSError."""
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
        """All records that wait to be sent, ending with those of `data`."""
        if data:
            self.session.write(data)
        return self.outgoing.read()


class TlsSocket:
    def __init__(self, raw: socket.socket, cipher: Cipher) -> None:
        self.raw = raw
        self._incoming, self._outgoing = cipher.incoming, cipher.outgoing
        self._session = cipher.session
        self._unsent: Piece = b""  # records that the kernel has not taken
        self._sealed_bytes = 0  # what those stand for

    def has_buffered(self) -> bool:
        return bool(self._incoming.pending or self._session.pending())

    def send(self, data: Piece, flags: int = 0) -> int:
        return self.sendmsg([data], (), flags)

    def sendmsg(self, pieces: Sequence[Piece], _: tuple[()], flags: int) -> int:
        """Bytes count as sent only when their records are wholly with the kernel."""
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
        """False at the end of the connection."""
        return bool(self._incoming.write(self.raw.recv(_BLOCK_BYTES)))

    def _seal(self, pieces: Sequence[Piece], skipped: int) -> None:
        room = _BLOCK_BYTES
        small: list[Piece] = []  # to share records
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
    """The certificate and its private key, in PEM."""
    # These take a tenth of a second, which a job on one machine need not pay.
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
    """`ssl` loads keys only from paths. A pipe has one, and touches no disk."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
