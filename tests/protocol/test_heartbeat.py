from phoenix._protocol.heartbeat import HeartbeatMonitor


def test_a_silent_peer_is_pinged_once_and_evicted_once():
    monitor = HeartbeatMonitor()
    ticks = [monitor.tick(now, 5, {1}) for now in range(10)]
    assert [now for now, (asked, _) in enumerate(ticks) if asked] == [0]
    assert [now for now, (_, evicted) in enumerate(ticks) if evicted] == [7]


def test_a_monitor_that_was_itself_stopped_reads_the_answer_first():
    monitor = HeartbeatMonitor()
    for now in range(0, 10_000, 1000):
        assert monitor.tick(now, 5, {1}) == ([1], [])
        assert monitor.tick(now + 999, 5, {1}) == ([], [])
        monitor.answered(1)


def test_a_peer_that_is_no_longer_watched_is_forgotten():
    monitor = HeartbeatMonitor()
    monitor.tick(0, 5, {1})
    assert [monitor.tick(now, 5, set()) for now in range(5, 10)] == [([], [])] * 5
