import pytest

from phoenix import _codec as codec
from phoenix._cli import job_client
from phoenix._transport.client import ask
from phoenix._transport.frame import PROTOCOL, Frame
from phoenix.errors import ProtocolError
from tests.support.frames import plain
from tests.support.tcp import PATIENCE_S, TOKEN, ends, in_trio, note


@in_trio
async def test_a_client_gets_its_answer_and_says_goodbye():
    question = Frame(PROTOCOL, 0, 0, bytes(3_000_000), [memoryview(b"beside")])
    async with ends(1) as (a,):
        a.on_frame = a.send
        assert plain(ask(a.address, TOKEN, question, PATIENCE_S)) == plain(question)
        assert a.hear() == ("goodbye", -1000)


@in_trio
async def test_a_client_learns_why_it_gets_no_answer():
    async with ends(1) as (a,):
        with pytest.raises(ProtocolError, match=rf"{a.address[1]}: it refused the token"):
            ask(a.address, "wrong", note("?"), PATIENCE_S)
        with pytest.raises(TimeoutError):
            ask(a.address, TOKEN, note("?"), 0.05)
        a.on_frame = lambda peer, frame: a.call("disconnect", peer)
        with pytest.raises(ConnectionError, match="without answering"):
            ask(a.address, TOKEN, note("?"), PATIENCE_S)
    with pytest.raises(ConnectionRefusedError):
        ask(a.address, TOKEN, note("?"), PATIENCE_S)


def test_a_wrong_answer_names_an_ipv6_peer_as_people_write_it(monkeypatch):
    monkeypatch.setattr(job_client, "ask", lambda *_: Frame(PROTOCOL, 0, 0, *codec.encode("what?")))
    with pytest.raises(ProtocolError, match=r"the peer at \[::1\]:7400 gave no answer"):
        job_client.status(("::1", 7400), TOKEN)
