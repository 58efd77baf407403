import socket
import struct

from phoenix import _limits
from phoenix._transport.handshake import Dialler
from tests.support.tcp import PATIENCE_S, TOKEN, ends, hung_up, in_trio, note, proved_connection


@in_trio
async def test_a_silent_caller_is_hung_up_on_but_a_busy_peer_is_not(monkeypatch):
    monkeypatch.setattr(_limits, "HANDSHAKE_SECONDS", 0.1)
    async with ends(2) as (a, b):
        with b.lock:
            busy, handshake = socket.create_connection(b.address, PATIENCE_S), Dialler(TOKEN)
            busy.sendall(handshake.hello)
        with busy, socket.create_connection(b.address, PATIENCE_S) as silent:
            assert hung_up(silent) == b""
            while not handshake.proved:
                data = busy.recv(handshake.needed)
                assert data
                busy.sendall(handshake.receive(data))
            assert not a.events and not b.events


@in_trio
async def test_a_dialler_too_busy_to_say_hello_in_time_dials_again(monkeypatch):
    monkeypatch.setattr(_limits, "HANDSHAKE_SECONDS", 0.1)
    async with ends(2) as (a, b):
        with a.lock:
            a.send(1, note("late"))
            with socket.create_connection(b.address, PATIENCE_S) as later:
                hung_up(later)
        assert b.hear() == ("frame", 0, note("late"))


@in_trio
async def test_a_crowd_of_silent_callers_pushes_out_its_oldest(monkeypatch):
    monkeypatch.setattr(_limits, "UNPROVED_CONNECTIONS", 4)
    monkeypatch.setattr(_limits, "HANDSHAKE_SECONDS", 1000)
    async with ends(2) as (a, b):
        crowd = [socket.create_connection(b.address, PATIENCE_S) for _ in range(10)]
        assert [hung_up(caller) for caller in crowd[:6]] == [b""] * 6
        a.send(1, note("through"))
        assert b.hear() == ("frame", 0, note("through"))
        for caller in crowd:
            caller.close()


@in_trio
async def test_nonsense_after_the_handshake_costs_only_that_connection():
    async with ends(2) as (a, b):
        with proved_connection(b.address) as client:
            client.sendall(struct.pack("<BI", 1, 2**32 - 1))
            hung_up(client)
        assert b.hear() == ("lost", -1000, "unexpected chunk of type 1 and 4,294,967,295 bytes")
        a.send(1, note("unharmed"))
        assert b.hear() == ("frame", 0, note("unharmed"))


@in_trio
async def test_a_server_that_always_hangs_up_is_given_up_on():
    async with ends(1) as (a,):
        with socket.create_server(("127.0.0.1", 0)) as rude:
            a.call("introduce", -1, rude.getsockname())
            a.send(-1, note("hello"))
            for _ in range(_limits.DIAL_ATTEMPTS):
                rude.accept()[0].close()
            assert "hangs up during the handshake" in a.hear()[2]
