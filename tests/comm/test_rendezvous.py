import pytest

from phoenix._comm.endpoint import Endpoint
from phoenix._comm.rendezvous import BufferReceive, Rendezvous
from phoenix._comm.spill_store import SpillStore

DATA = bytes(range(200))


class Loopback:
    """A driver whose rank sends to itself. Answers wait until the test calls `finish`."""

    def __init__(self):
        spill_store = SpillStore()
        self.context = Endpoint(self, 0, spill_store).context(0)
        self.rendezvous = Rendezvous(self, spill_store)
        self.answers = []

    def send_offer(self, context, dest, tag, number, size, is_synchronous):
        self.rendezvous.on_offer(0, number, size, is_synchronous)
        context.matcher.arrive(0, tag, number)

    def send_answer(self, dest, number, buffer, on_filled, helps):
        self.answers.append((number, buffer, on_filled))

    def write(self, dest, key, data):
        self.answers[key][1][:] = data

    def send(self, synchronous=False):
        return self.rendezvous.offer(self.context, 0, 5, memoryview(DATA), synchronous)

    def receive(self, room):
        request = BufferReceive(self.context, 0, 5, memoryview(bytearray(room)), room)
        self.context.matcher.post(request)
        return request

    def finish(self):
        [(number, buffer, on_filled)] = self.answers
        self.rendezvous.on_answer(0, number, 0, len(buffer))
        on_filled()


@pytest.mark.parametrize("room", [200, 50])
def test_the_bytes_that_fit_are_written_straight_into_the_receive(room):
    driver = Loopback()
    send, receive = driver.send(), driver.receive(room)
    assert driver.answers[0][1].obj is receive.buffer.obj
    assert not (send.is_done() or receive.is_done())
    driver.finish()
    assert send.is_done() and receive.is_done()
    assert (receive.buffer, receive.size) == (DATA[:room], 200)


@pytest.mark.parametrize("matched_in_mid_pull", [False, True])
def test_a_pulled_offer_reaches_a_later_receive(matched_in_mid_pull):
    driver = Loopback()
    send = driver.send()
    driver.rendezvous.pull_offers()
    receive = driver.receive(200) if matched_in_mid_pull else None
    driver.finish()
    assert send.is_done()
    receive = receive or driver.receive(200)
    assert receive.is_done() and receive.buffer == DATA


def test_a_synchronous_offer_is_never_pulled():
    driver = Loopback()
    send = driver.send(synchronous=True)
    driver.rendezvous.pull_offers(at_any_cost=True)
    assert not (driver.answers or send.is_done())
