import itertools
import threading
from collections import Counter

import numpy as np
import pytest
import trio

import phoenix
import phoenix.testing
from phoenix._runtime.work import Call
from phoenix._space.ownership import Ownership
from phoenix.errors import MismatchError, NotSendableError
from phoenix.testing._simulation import Simulation
from tests.support.ranks import full_text

seeds = pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 30))]
)


@pytest.mark.parametrize("peers", [1, 2, 5])
@pytest.mark.parametrize("count", [0, 1, 3, 100])
def test_results_come_in_order(peers, count):
    async def main():
        return await phoenix.map(lambda item: item * item, (item for item in range(count)))

    assert phoenix.testing.run(main, peers=peers) == [item * item for item in range(count)]


@seeds
def test_each_item_runs_exactly_once_under_churn(seed):
    runs = Counter()

    async def task(item):
        runs[item] += 1
        held = phoenix.P_get_assigned_vps()
        await trio.sleep(0.01 if item < 20 else 0.001)
        assert held <= phoenix.P_get_assigned_vps()
        return -item

    simulation = Simulation(3, churn=True, seed=seed)
    assert simulation.run(phoenix.map, task, range(150)) == [-item for item in range(150)]
    assert runs == Counter(range(150))
    assert simulation.moves > 0


@pytest.mark.parametrize("peers", [2, 5, 12])
def test_idle_peers_take_the_work_of_a_busy_one(peers):
    costs = [1.0] * 20 * peers + [0.0] * 20 * peers * (peers - 1)
    simulation = Simulation(peers)
    simulation.run(phoenix.map, trio.sleep, costs)
    assert simulation.seconds <= 22.5  # virtual; the ideal is 20


def test_items_queued_behind_a_long_async_one_are_taken():
    simulation = Simulation(2)
    simulation.run(phoenix.map, trio.sleep, [10] + [1] * 7)
    assert simulation.seconds < 10.5


@seeds
def test_the_function_may_send_and_use_stores(seed):
    async def main():
        seen = phoenix.Store("seen")

        async def task(item):
            vp = phoenix.P_get_assigned_vps().intervals()[0][0]
            await phoenix.P_send(phoenix.vp_of(item), item)
            await trio.sleep(0.001)
            seen[vp] = seen.get(vp, 0) + 1

        await phoenix.map(task, range(60))
        async for vp, _ in phoenix.messages():
            seen[vp] = seen.get(vp, 0) + 100
        return sum(await phoenix.gather(lambda vps: sum(n for _, n in seen.items(vps))))

    assert phoenix.testing.run(main, churn=True, seed=seed) == 60 * 101


@pytest.mark.parametrize("news", ["ownership", "wanted"])
def test_news_of_a_move_may_come_at_any_moment_of_asking_for_work(monkeypatch, news):
    """In a real job another thread takes it in. Here it comes between any two reads."""
    usual, reads = getattr(Call, news).fget, itertools.count()

    def changing(call):
        if next(reads) % 2 == 0:
            return usual(call)
        return call.held if news == "wanted" else Ownership((0,), (call.me,))

    monkeypatch.setattr(Call, news, property(changing))
    assert phoenix.testing.run(phoenix.map, abs, range(-9, 0)) == [*range(9, 0, -1)]


def test_a_result_is_taken_before_the_next_item_can_change_it():
    scratch = np.zeros(5000)

    def fill(item):
        scratch[:] = item
        return scratch

    results = phoenix.testing.run(phoenix.map, fill, range(6), peers=2)
    assert [set(result.tolist()) for result in results] == [{item} for item in range(6)]


def test_an_exception_names_its_item_and_the_job_can_go_on():
    async def main():
        with pytest.raises(ZeroDivisionError) as caught:
            await phoenix.map(lambda item: 1 / item, [3, 2, 0, 1])
        assert "raised by item 2 of map, 0" in full_text(caught.value)
        return await phoenix.map(abs, [-1, -2])

    assert phoenix.testing.run(main) == [1, 2]


def test_an_unsendable_result_is_named():
    with pytest.raises(NotSendableError, match="lock"):
        phoenix.testing.run(phoenix.map, lambda _: threading.Lock(), [1])


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="a function and then the items"):
        phoenix.testing.run(phoenix.map, [1, 2], abs)


@pytest.mark.parametrize("other", [[], [2]])
def test_peers_that_disagree_on_the_items_get_an_error(other):
    async def main():
        await phoenix.map(abs, [1] if 0 in phoenix.P_get_assigned_vps() else other)

    with pytest.raises(MismatchError, match="map"):
        phoenix.testing.run(main, peers=2)
