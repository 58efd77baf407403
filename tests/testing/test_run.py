import pytest
import trio

import phoenix
import phoenix.testing
from phoenix.testing._simulation import Simulation


async def count_words(text):
    async def read():
        for word in text.split():
            await phoenix.P_send(phoenix.vp_of(word), word)

    counts = phoenix.Store("counts")
    await phoenix.once(read)
    async for vp, word in phoenix.messages():
        counts[vp] = (word, counts.get(vp, (word, 0))[1] + 1)
    parts = await phoenix.gather(lambda vps: [pair for _, pair in counts.items(vps)])
    return dict(pair for part in parts for pair in part)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("peers", [1, 3])
def test_the_result_is_mains(peers, seed):
    counted = phoenix.testing.run(count_words, "a b a c a b", peers=peers, churn=True, seed=seed)
    assert counted == {"a": 3, "b": 2, "c": 1}


def test_a_job_can_end_on_peers_none_of_which_saw_it_start():
    async def main():
        return [await count_words("a b") for _ in range(6)][-1]

    simulation = Simulation(2, churn=True, seed=1)
    assert simulation.run(main) == {"a": 6, "b": 6}
    assert [peer.membership.ending.outcome for peer in simulation.everyone[:2]] == ["left", "left"]


def test_an_error_keeps_its_type_and_names_the_seed():
    async def main():
        raise KeyError("k")

    with pytest.raises(KeyError) as raised:
        phoenix.testing.run(main, seed=7)
    assert "seed=7" in raised.value.__notes__[-1]


def test_sleeping_takes_virtual_time():
    simulation = Simulation(2)
    simulation.run(trio.sleep, 100)
    assert 100 <= simulation.seconds < 101


def test_a_peer_that_polls_does_not_stop_the_clock():
    async def main():
        while trio.current_time() < 0.05:
            await phoenix.safe_point()
        return await phoenix.once(int)

    assert phoenix.testing.run(main, churn=True) == 0


def test_logs_are_shown_once_and_not_replayed(capsys):
    async def main():
        for step in range(20):
            await phoenix.once(phoenix.log, f"step {step}")

    phoenix.testing.run(main, churn=True, seed=3)
    assert capsys.readouterr().err.splitlines() == [f"step {step}" for step in range(20)]


def test_a_program_that_joiners_cannot_replay_draws_a_warning():
    async def main():
        if phoenix.P_get_assigned_vps():
            await phoenix.once(int)
        for _ in range(30):
            await phoenix.once(trio.sleep, 1e-3)

    with pytest.warns(UserWarning, match="cannot catch up"):
        phoenix.testing.run(main, churn=True, seed=2)


def test_a_job_needs_a_peer():
    with pytest.raises(ValueError, match="at least 1 peer"):
        phoenix.testing.run(trio.sleep, 0, peers=0)
