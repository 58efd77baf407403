"""On loopback: a peer that cannot be dialled is one whose address is given wrongly."""

import os
import socket
import time
from threading import RLock

import psutil
import trio

from phoenix._transport.frame import USER, Frame
from phoenix._transport.handshake import CLIENT, HOP, HOP_BYTES
from phoenix._transport.interface import Exited
from phoenix._transport.poller import Poller
from phoenix._transport.relay.splices import Splice, Splices
from tests.support.tcp import PATIENCE_S, End, block_until, ends, hung_up, in_trio, note, until, web


def next_from(end, sender):
    while (event := end.hear())[:2] != ("frame", sender):
        assert event[0] in ("goodbye", "written") or event[1] < 0, event
    return event[2]


def exchange(one, other):
    for sender, receiver in ((one, other), (other, one)):
        sender.send(receiver.number, note("hello"))
        assert next_from(receiver, sender.number) == note("hello")


@in_trio
async def test_a_peer_that_cannot_be_dialled_dials_back():
    async with web(2, [(1, 0)]) as (public, hidden):
        exchange(public, hidden)
        assert public.call("stats").relayed == hidden.call("stats").relayed == {}


@in_trio
async def test_a_starting_peer_on_another_host_that_cannot_be_dialled_is_found(monkeypatch):
    monkeypatch.setattr("phoenix._transport.relay.relays.Relays.is_on_loopback", lambda *_: False)
    async with web(3, []) as starting_peers:
        for end in starting_peers:
            end.call("introduce", 1, starting_peers[1].address)
            with end.inside():
                end.transport.relays.start()
        exchange(starting_peers[0], starting_peers[2])


@in_trio
async def test_a_stranger_that_listens_at_a_private_address_is_passed_by():
    async with web(2, [(1, 0)], stranger_listens=True) as (public, hidden):
        exchange(public, hidden)


@in_trio
async def test_progress_threads_relay_over_several_hops_whichever_way_those_were_dialled():
    async with web(4, [(0, 1), (2, 1), (3, 2)]) as (first, _, _, last):
        payload = os.urandom(8 << 20)
        first.send(3, Frame(USER, 0, 0, b"", [memoryview(payload)]))
        assert next_from(last, 0).buffers[0] == payload
        assert (first.call("stats").relayed, last.call("stats").relayed) == (
            {3: [1, 2]},
            {0: [2, 1]},
        )


@in_trio
async def test_a_leaving_relay_waits_until_links_have_moved_and_nothing_is_lost():
    async with web(4, [(1, 0), (2, 0), (3, 0), (1, 3), (2, 3)]) as (leaver, left, right, _):
        exchange(left, right)
        assert left.call("stats").relayed == {2: [0]}
        sent = 0

        async def keep_sending():
            nonlocal sent
            while True:
                left.send(2, note(str(sent)))
                sent += 1
                await trio.sleep(0.001)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_sending)
            with trio.fail_after(PATIENCE_S):
                await leaver.transport.close(2 * PATIENCE_S)
            await until(lambda: left.call("stats").relayed == {2: [3]})
            nursery.cancel_scope.cancel()
        assert [next_from(right, 1) for _ in range(sent)] == [note(str(n)) for n in range(sent)]


@in_trio
async def test_both_ends_are_told_when_their_only_relay_is_leaving(monkeypatch):
    monkeypatch.setattr("phoenix._transport.relay.relays._NO_OTHER_ROUTE_S", 0.1)
    async with web(3, [(1, 0), (2, 0)]) as (leaver, left, right), trio.open_nursery() as nursery:
        exchange(left, right)
        nursery.start_soon(leaver.transport.close, PATIENCE_S)
        await until(lambda: (left.relay_leaving, right.relay_leaving) == ({2}, {1}))
        right.send(1, note("my state"))
        await right.transport.close(PATIENCE_S)
        assert next_from(left, 2) == note("my state")


@in_trio
async def test_a_relay_that_is_stuck_is_gone_round_once_it_is_dropped(monkeypatch):
    # The extension's thread would go on copying, so that the relay would not be stuck.
    monkeypatch.setattr(Splices, "join", lambda self, *rest: Splice(self._poller, *rest))
    async with web(4, [(1, 0), (2, 0), (3, 0), (1, 3), (2, 3)]) as (stuck, left, right, spare):
        exchange(left, right)
        with stuck.lock:
            left.send(2, note("held up"))
            for end in (left, right, spare):
                end.call("drop", 0)
            assert next_from(right, 1) == note("held up")
        assert right.call("stats").relayed == {1: [3]}


@in_trio
async def test_a_peer_finds_its_way_back_by_its_first_contact():
    async with web(2, []) as (public, hidden):
        hidden.call("introduce", -1, public.address)
        hidden.send(-1, note("may I join?"))
        public.hear()
        exchange(public, hidden)
        with public.inside():
            for link in list(public.transport.relays.mesh.links):
                link.abort()
            public.transport.reset(1)
        exchange(public, hidden)


@in_trio
async def test_an_exit_beyond_a_relay_is_told_from_silence():
    async with web(3, [(1, 0), (2, 0)]) as (relay, left, right):
        exchange(left, right)
        # All at once, as its kernel would, and with no news unread: that would reset the link.
        with relay.lock, right.inside():
            right.poll(False)
            right.transport.relays.close()
            for reconnector in right.transport._reconnectors.values():
                reconnector.link.cut()
        await right.transport.close(0)
        event, peer, reason = left.hear()
        assert (event, peer, type(reason)) == ("lost", 2, Exited)


@in_trio
async def test_a_hop_without_a_ticket_is_hung_up_on():
    async with web(3, [(1, 0), (2, 0)]) as (relay, left, right):
        with socket.create_connection(relay.address, PATIENCE_S) as caller:
            caller.sendall(HOP)
            exchange(left, right)
            caller.sendall(bytes(HOP_BYTES - 1))
            assert hung_up(caller) == b""


@in_trio
async def test_relaying_leaves_no_descriptor_behind():
    before = psutil.Process().num_fds()
    async with web(3, [(1, 0), (2, 0)]) as (_, left, right):
        for _ in range(5):
            exchange(left, right)
            left.call("reset", 2)
    assert psutil.Process().num_fds() <= before


def test_a_splice_stops_reading_for_a_slow_receiver_and_passes_on_the_last_words():
    (sender, one), (other, receiver) = socket.socketpair(), socket.socketpair()
    for each in (sender, one, other, receiver):
        each.setblocking(False)
    poller, ended = Poller(RLock()), []
    poller.lock.acquire()
    Splice(poller, one, other, ended.append)

    def pump():
        while events := poller.ready(0):
            for fd, mask in events:
                poller.handlers.get(fd, lambda _: None)(mask)

    payload, sent, heard = os.urandom(16 << 20), 0, b""
    try:
        while True:
            sent += sender.send(payload[sent : sent + 65536])
            assert sent < len(payload) / 2
            pump()
    except BlockingIOError:
        sender.close()
    deadline_s = time.monotonic() + PATIENCE_S
    while (data := receiver.recv(1 << 20)) and time.monotonic() < deadline_s:
        heard += data
        pump()
    assert heard == payload[:sent]
    receiver.close()
    pump()
    assert len(ended) == 1
    poller.close()


@in_trio
async def test_silence_that_a_relay_saw_counts_even_if_its_hang_up_comes_first():
    async with web(3, [(1, 0), (2, 0)]) as (relay, left, right):
        exchange(left, right)
        mesh, reconnector = relay.transport.relays.mesh, left.transport._reconnectors[2]
        await until(lambda: left.transport.relays._routes[2].was_intact)
        with right.lock:
            with relay.inside():
                while link := mesh._link_to(right.transport.relays.mesh.table.node):
                    mesh.table.declare(silent=[link.node])
                    link.abort()
                block_until(lambda: reconnector._attempt)
                broken_at_s = time.monotonic()
            block_until(lambda: reconnector._heard_at_s < broken_at_s - mesh.silent_s / 2)


@in_trio
async def test_a_joiner_remembers_each_contact_and_keeps_dialling_while_it_tries_again():
    async with ends(1) as (a,):
        with socket.create_server(("127.0.0.1", 0)) as busy:
            joiner, contact = End(CLIENT), busy.getsockname()
            mesh = joiner.transport.relays.mesh
            ids = {a.address: 0, contact: 5}
            await joiner.transport.address_toward(a.address, ids)
            assert mesh.addresses == {0: a.address, 5: contact}
            with joiner.inside():
                mesh._dial(5, contact)
            await joiner.transport.address_toward(contact, ids)
            assert 5 in mesh._dials
            await joiner.transport.address_toward(
                contact, {a.address: 0}
            )  # its id is no longer known
            assert mesh.addresses == {0: a.address} and not mesh._dials
            await joiner.transport.close(0)
