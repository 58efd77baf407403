import math

from phoenix._transport.tcp.preferred_socket import Hunch


class Watched:
    def __init__(self, is_readable):
        self.is_readable, self.looks = is_readable, 0
        self.look = self._look

    def _look(self, _):
        self.looks += 1
        return self.is_readable


def hunch_after(*links):
    hunch = Hunch()
    for link in links:
        hunch.note(link.look, lambda: True)
    hunch.renew(math.inf)
    return hunch


def test_a_link_that_always_has_bytes_gives_way_to_a_whole_poll():
    hunch = hunch_after(Watched(True))
    reads = [hunch.follow(True) for _ in range(100)]
    assert reads[0] and not any(reads[20:])


def test_only_a_link_that_keeps_being_next_is_waited_for():
    one, other, steady = Watched(False), Watched(False), Watched(False)
    assert not hunch_after(*[other, one] * 5).follow(True)
    assert not hunch_after(*[steady] * 10).follow(False)
    assert one.looks == steady.looks == 1
    assert not hunch_after(*[steady] * 10).follow(True)
    assert steady.looks > 10


def test_a_forgotten_link_is_not_looked_at():
    link = Watched(True)
    hunch = hunch_after(link)
    hunch.forget()
    assert not hunch.follow(True)
    assert not link.looks
