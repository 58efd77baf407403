import pytest

from phoenix._transport import tls
from phoenix._transport.handshake import (
    LINK,
    NO_TLS,
    ONE_SHOT,
    VERSION,
    WANTS_TLS,
    WILLING,
    Acceptor,
    Dialler,
    HandshakeRefusal,
    LinkGreeting,
)
from phoenix.errors import ProtocolError

TOKEN = "correct horse battery staple"


def tell(end, data):
    """A byte at a time, which covers every cut."""
    return b"".join(end.receive(bytes([byte])) for byte in data)


def converse(dialler, acceptor, alter=lambda step, message: message):
    said = [dialler.hello]
    try:
        said.append(tell(acceptor, alter(0, said[0])))
    except HandshakeRefusal as refusal:
        tell(dialler, refusal.reply)
        raise
    said.append(tell(dialler, alter(1, said[1])))
    tell(acceptor, alter(2, said[2]))
    said.append(acceptor.welcome())
    tell(dialler, alter(3, said[3]))
    return said


@pytest.mark.parametrize(("source", "target", "number"), [(3, 5, 5), (-1, -1, 5), (-1, -1, -1)])
def test_both_ends_prove_the_token_without_showing_it(source, target, number):
    dialler, acceptor = Dialler(TOKEN, source, target), Acceptor(TOKEN, number)
    said = converse(dialler, acceptor)
    assert (dialler.proved, acceptor.proved, acceptor.source) == (True, True, source)
    assert [len(message) for message in said] == [110, 77, 99, 99]
    assert TOKEN.encode() not in b"".join(said)


@pytest.mark.parametrize(
    ("acceptor", "complaint"),
    [
        (Acceptor("another"), "refused the token"),
        (Acceptor(TOKEN, 6), "not peer 5"),
        (Acceptor(TOKEN), "not peer 5"),
        (Acceptor(TOKEN, version=99), f"runs protocol 99 and this process runs {VERSION}"),
    ],
)
def test_the_dialler_learns_why_it_is_refused(acceptor, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        converse(Dialler(TOKEN, 3, 5), acceptor)
    assert not acceptor.has_signed_hello


@pytest.mark.parametrize(("step", "size"), list(enumerate([94, 77, 75, 75])))
def test_any_altered_byte_fails_the_handshake(step, size):
    for position in range(size):

        def alter(current, message, position=position):
            altered = bytearray(message)
            if current == step:
                altered[position] ^= 1
            return altered

        with pytest.raises(ProtocolError):
            converse(Dialler(TOKEN), Acceptor(TOKEN), alter)


def test_a_recording_proves_nothing_to_either_end():
    hello, challenge, response, _ = converse(Dialler(TOKEN), Acceptor(TOKEN))
    with pytest.raises(HandshakeRefusal, match="failed the challenge"):
        tell(Acceptor(TOKEN), hello + response)
    with pytest.raises(ProtocolError, match="could not prove"):
        tell(Dialler(TOKEN), challenge)


def test_another_protocol_is_refused_at_its_first_byte_and_told_nothing():
    with pytest.raises(HandshakeRefusal) as refusal:
        Acceptor(TOKEN).receive(b"G")
    assert refusal.value.reply == b""


def shake(dialler, acceptor):
    """Run a handshake of any length, and give all that crossed the wire."""
    wire = said = dialler.hello
    while not dialler.proved:
        try:
            answer = tell(acceptor, said)
        except HandshakeRefusal as refusal:
            tell(dialler, refusal.reply)
            raise
        if acceptor.proved:
            answer += acceptor.welcome(LinkGreeting(b"the acceptor end", received=9))
        said = tell(dialler, answer)
        wire += answer + said
    return wire


@pytest.mark.parametrize(
    ("dialler", "acceptor", "purpose", "seen_port", "outcome"),
    [
        (WILLING, WILLING, LINK, 7, False),
        (WILLING, WILLING, LINK, 8, True),
        (WILLING, WANTS_TLS, LINK, 7, True),
        (WANTS_TLS, WILLING, LINK, 7, True),
        (NO_TLS, NO_TLS, LINK, 8, False),
        (WANTS_TLS, NO_TLS, ONE_SHOT, 7, True),
        (WILLING, NO_TLS, ONE_SHOT, 7, False),
        (NO_TLS, WANTS_TLS, ONE_SHOT, 7, "it requires TLS"),
        (NO_TLS, WILLING, LINK, 7, "it requires TLS"),
        (WANTS_TLS, NO_TLS, LINK, 7, "it has turned off TLS"),
    ],
)
def test_tls_is_used_if_either_end_wants_it(dialler, acceptor, purpose, seen_port, outcome):
    greeting = LinkGreeting(b"the dialling end", received=5)
    dialler = Dialler(TOKEN, purpose=purpose, stance=dialler, port=7, greeting=greeting)
    acceptor = Acceptor(TOKEN, stance=acceptor, port=seen_port)
    if isinstance(outcome, str):
        with pytest.raises(ProtocolError, match=f"{outcome}.*--no-tls"):
            shake(dialler, acceptor)
        return
    wire = shake(dialler, acceptor)
    assert (acceptor.greeting, dialler.greeting.received) == (greeting, 9)
    assert (greeting.name not in wire) == outcome
    for end in (dialler, acceptor):
        assert end.is_direct == (seen_port == 7)
        assert (end.cipher and end.cipher.session.version()) == ("TLSv1.3" if outcome else None)


def test_a_dialler_that_wants_tls_takes_no_less():
    dialler, acceptor = Dialler(TOKEN), Acceptor(TOKEN)
    dialler._stance = WANTS_TLS  # the acceptor has not heard so
    with pytest.raises(ProtocolError, match="without TLS"):
        shake(dialler, acceptor)


@pytest.mark.parametrize("impostor", ["dialler", "acceptor"])
def test_tls_itself_refuses_the_key_of_another_token(impostor, monkeypatch):
    real = tls.make_context

    def context(key, accepting):
        if accepting != (impostor == "acceptor"):
            return real(key, accepting)
        gullible = real.__wrapped__(b"another token", accepting)
        gullible.load_verify_locations(cadata=tls._identity(key)[0].decode())
        return gullible

    monkeypatch.setattr(tls, "make_context", context)
    with pytest.raises(ProtocolError, match="certificate verify failed"):
        shake(Dialler(TOKEN, stance=WANTS_TLS), Acceptor(TOKEN))


@pytest.mark.parametrize(
    ("record", "complaint"),
    [(b"\x16\x03\x03\xff\xff", "longer than"), (b"\x63\x03\x03\x00\x01x", "TLS handshake failed")],
)
def test_a_tls_handshake_that_is_too_long_or_broken_is_refused(record, complaint):
    acceptor = Acceptor(TOKEN)
    tell(acceptor, Dialler(TOKEN, stance=WANTS_TLS).hello)
    with pytest.raises(HandshakeRefusal, match=complaint):
        tell(acceptor, record)


@pytest.mark.parametrize("seen_mark", [b"a" * 16, b"b" * 16])
def test_a_tunnel_whose_halves_have_the_same_port_is_encrypted(seen_mark):
    dialler = Dialler(TOKEN, port=7, mark=b"a" * 16)
    shake(dialler, Acceptor(TOKEN, port=7, mark=seen_mark))
    assert dialler.is_direct == (dialler.cipher is None) == (seen_mark == b"a" * 16)
