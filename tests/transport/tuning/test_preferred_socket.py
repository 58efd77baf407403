import math

from phoenix._transport.tcp.tuning import SharedTuning


class Watched:
    def __init__(self, is_readable):
        self.is_readable, self.probes = is_readable, 0
        self.probe = self._probe

    def _probe(self, _):
        self.probes += 1
        return self.is_readable


def tuning_after(*links):
    tuning = SharedTuning()
    for link in links:
        tuning.prefer(link.probe, lambda: True)
    tuning.renew_preferred(math.inf)
    return tuning


def test_a_link_that_always_has_bytes_gives_way_to_a_full_poll():
    tuning = tuning_after(Watched(True))
    reads = [tuning.on_wait(True) for _ in range(100)]
    assert reads[0] and not any(reads[20:])


def test_only_a_link_that_keeps_being_next_is_waited_for():
    one, other, steady = Watched(False), Watched(False), Watched(False)
    assert not tuning_after(*[other, one] * 5).on_wait(True)
    assert not tuning_after(*[steady] * 10).on_wait(False)
    assert one.probes == steady.probes == 1
    assert not tuning_after(*[steady] * 10).on_wait(True)
    assert steady.probes > 10


def test_a_forgotten_link_is_not_probed():
    link = Watched(True)
    tuning = tuning_after(link)
    tuning.forget_preferred()
    assert not tuning.on_wait(True)
    assert not link.probes
