from phoenix._protocol.heartbeat import HeartbeatMonitor


def test_a_silent_peer_is_asked_once_and_evicted_once():
    vigil = HeartbeatMonitor()
    ticks = [vigil.tick(now, 5, {1}) for now in range(10)]
    assert [now for now, (asked, _) in enumerate(ticks) if asked] == [0]
    assert [now for now, (_, evicted) in enumerate(ticks) if evicted] == [7]


def test_a_watcher_that_was_itself_stopped_reads_the_answer_first():
    vigil = HeartbeatMonitor()
    for now in range(0, 10_000, 1000):
        assert vigil.tick(now, 5, {1}) == ([1], [])
        assert vigil.tick(now + 999, 5, {1}) == ([], [])
        vigil.answered(1)


def test_a_peer_that_is_no_longer_watched_is_forgotten():
    vigil = HeartbeatMonitor()
    vigil.tick(0, 5, {1})
    assert [vigil.tick(now, 5, set()) for now in range(5, 10)] == [([], [])] * 5
