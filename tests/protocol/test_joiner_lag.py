from phoenix._protocol.joiner_lag import LagWatch


def warnings(replayed_per_s, lag=150, set_up_s=0):
    watch = LagWatch()
    replayed = (max(now - set_up_s, 0) * replayed_per_s for now in range(20))
    said = (
        watch.observe(now, min(n, lag + 10 * now), lag + 10 * now) for now, n in enumerate(replayed)
    )
    return list(filter(None, said))


def test_a_joiner_that_is_no_faster_than_the_job_says_so_once():
    [warning] = warnings(10)
    assert "150 job-wide calls behind the job, and is not catching up" in warning
    assert "phoenix.steps" in warning


def test_a_slow_joiner_says_how_long_it_needs():
    assert "needs about 146 s" in warnings(11)[0]


def test_a_joiner_that_soon_catches_up_says_nothing_however_long_its_set_up():
    assert warnings(40) == warnings(40, set_up_s=8) == []
