"""The costed simulation of the LU, with fixed costs."""

import dataclasses
import itertools

import cost_model
import costed_lu
import lu_kernel_models as models
import numpy as np
import pytest
from costed_simulation import FLUSH, MESSAGES, ONE_HOST, TASKS, CostedSimulation, Costs, Network

from phoenix._space.vpset import SPACE
from phoenix.linalg import _tiles
from phoenix.linalg._dataflow import Dataflow, task_action
from phoenix.linalg._lu import kernels

LAYOUTS = "cyclic", "cyclic-2d"
KERNEL = {"call": 5e-6, "mnk": 5e-11, "kkn": 5e-11, "mkk": 1e-10, "element": 1e-9}
MESSAGE = {"frame": 50e-6, "array": 5e-6, "byte": 3e-10}
COSTS = Costs(
    kernels=dict.fromkeys(models.MODELS, KERNEL),
    python={"any task": {"once": 50e-6, "item applied": 5e-6}, FLUSH: {"once": 10e-6}},
    turn_s=20e-6,
    send=MESSAGE,
    receive=MESSAGE,
    copy_s=1e-10,
    touch_s=1e-10,
)
FREE = Costs({}, {}, 0.0, {}, {}, 0.0, 0.0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_without_arithmetic_is_like_one_with_it(layout):
    real, blank = (
        costed_lu.simulate(COSTS, 750, 4, 48, layout, arithmetic=arithmetic)
        for arithmetic in (True, False)
    )
    assert real.bytes > 750**2 * 8 / 2
    assert blank.bytes == pytest.approx(real.bytes, rel=0.03)
    assert blank.messages == pytest.approx(real.messages, rel=0.1)
    assert blank.tasks.total() == pytest.approx(real.tasks.total(), rel=0.1)
    assert blank.seconds == pytest.approx(real.seconds, rel=0.1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_without_arithmetic_writes_no_tile(layout, monkeypatch):
    make_slab = _tiles._slab

    def read_only_slab(*arguments):
        parts = make_slab(*arguments)
        for part in parts:
            part.flags.writeable = False
            slabs.append(part)
        return parts

    slabs = []
    monkeypatch.setattr(_tiles, "_slab", read_only_slab)
    costed_lu.simulate(COSTS, 512, 3, 64, layout)
    assert sum(part.size for part in slabs) >= 512**2
    assert not any(part.any() for part in slabs)
    assert not np.frombuffer(models.VOID, np.uint8, 1 << 22).any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_peer_pays_for_every_product_and_task_and_never_waits(layout):
    n, block = 256, 32
    only_products = {name: {"mnk": 1e-6} for name in models.MODELS}
    costs = dataclasses.replace(FREE, kernels=only_products, turn_s=1)
    run = costed_lu.simulate(costs, n, 1, block, layout)
    products_s = 1e-6 * sum(rest**2 * block for rest in range(block, n, block))
    assert run.spent[models.GEMM] == pytest.approx(products_s)
    assert run.spent[TASKS] == run.tasks.total()
    assert run.seconds == pytest.approx(products_s + run.tasks.total(), abs=0.01)


def test_a_run_repeats_exactly_and_leaves_the_library_as_it_was():
    before = dict(vars(kernels)), dict(vars(Dataflow))
    first, second = (costed_lu.simulate(COSTS, 256, 3, 32, "cyclic-2d") for _ in range(2))
    assert first.seconds == pytest.approx(second.seconds, rel=1e-3)
    assert first.spent[MESSAGES] > first.messages * 2 * MESSAGE["frame"] / 3
    assert (vars(kernels), vars(Dataflow)) == before


class Transfers(Dataflow):
    """Sends a megabyte for each pair of (sender, receiver), which are among four peers."""

    def __init__(self, pairs):
        super().__init__()
        self.pairs = [[peer * SPACE // 4 + 1000 for peer in pair] for pair in pairs]

    def start(self, vps):
        for number, (sender, receiver) in enumerate(self.pairs):
            if sender in vps:
                self.send([receiver], number, np.zeros(10**6, np.uint8))
            if receiver in vps:
                self.schedule(receiver, (0,), self.arrived, number, needs=[number])

    @task_action("arrived")
    def arrived(self, vp, number):
        self.call.report(number, None)


def seconds_of_transfers(pairs, costs, network):
    async def main():
        await Transfers(pairs).perform("transfers", (), len(pairs))

    simulation = CostedSimulation(4, costs, network)
    simulation.run(main)
    return simulation.seconds


@pytest.mark.parametrize(
    ("pairs", "turns"),
    [([(0, 1), (2, 3), (1, 0)], 1), ([(0, 1), (0, 2), (0, 3)], 3), ([(1, 0), (2, 0), (3, 0)], 3)],
)
def test_a_peers_transfers_share_its_link_and_its_processor(pairs, turns):
    slow_link = Network(bytes_per_s=1e6)
    assert seconds_of_transfers(pairs, FREE, slow_link) == pytest.approx(turns, abs=0.05)
    side = "send" if pairs[1][0] == 0 else "receive"
    slow_copies = dataclasses.replace(FREE, **{side: {"byte": 1e-6}})
    assert seconds_of_transfers(pairs, slow_copies, ONE_HOST) == pytest.approx(turns, abs=0.05)


def test_a_kernel_without_a_model_is_refused(monkeypatch):
    monkeypatch.setattr(kernels, "__all__", [*kernels.__all__, "novel"])
    with pytest.raises(LookupError, match=r"add the kernels \['novel'\] to MODELS"):
        costed_lu.simulate(COSTS, 64, 1, 32)


def test_every_form_that_the_lu_calls_is_timed_in_that_form():
    simulations = [costed_lu.LuSimulation(peers, FREE, ONE_HOST) for peers in (1, 4, 4)]
    for simulation, layout in zip(simulations, ["cyclic-2d", *LAYOUTS], strict=True):
        simulation.factor(256, 16, layout)
    operands = models.Operands()
    for form in set().union(*(simulation.forms for simulation in simulations)):
        name, orders = form.split(" ")
        operands.orders = iter(orders)
        arguments = models.MODELS[name].example(operands, 256, 128, 32)
        assert models.form_of(name, arguments) == form
        result = getattr(models.MODELS[name].module, name)(*arguments)
        if name != "factor":
            stand_in = models.MODELS[name].result(*arguments)
            assert np.shape(stand_in) == np.shape(result)


def test_a_fit_finds_the_cost_of_each_term():
    cost = {"frame": 5e-5, "byte": 2e-10, "array": 0.0}
    cases = itertools.product([1, 3], [10, 1e4, 1e7], [1, 8])
    terms = [dict(zip(cost, case, strict=True)) for case in cases]
    fitted = cost_model.fit([(each, cost_model.seconds_for(cost, each)) for each in terms])
    assert fitted == pytest.approx(cost, rel=1e-6, abs=1e-15)
