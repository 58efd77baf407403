"""The cost model's prices and predictions, and what `auto` chooses by them."""

import pytest

from phoenix._comm.collectives import ALGORITHMS
from phoenix._comm.collectives.cost_model import VARIABLE, CostModel, job_parameters, network
from phoenix._limits import MIB
from phoenix.errors import UsageError

ETHERNET = "latency=30e-6,overhead=10e-6,gap=12e-6,byte=8e-9"


def test_prices_survive_being_written_out():
    model = CostModel(latency=1.5e-5, byte=8e-9)
    assert CostModel.parse(str(model)) == model
    assert CostModel.parse(" byte = 8e-9, latency=1.5e-5,") == model


@pytest.mark.parametrize("text", ["speed=1", "byte", "byte=fast", "gap=-1", "gap=nan", "gap=inf"])
def test_a_bad_price_is_named(text, monkeypatch):
    monkeypatch.setenv(VARIABLE, f"latency=1e-6,{text}")
    with pytest.raises(UsageError, match=f"{VARIABLE}.*'{text}'.*latency, overhead"):
        job_parameters()


def test_the_two_models_price_a_flat_broadcast_as_the_textbooks_do():
    plan = network(9, "latency=5,overhead=2,gap=3,byte=0.5")
    flat = ALGORITHMS["bcast"].by_name["flat"]
    assert flat.seconds(9, 10, plan, hockney=True) == 8 * (9 + 10 * 0.5)
    assert flat.seconds(9, 10, plan) == 5 + 2 * 2 + 7 * 3 + 8 * 10 * 0.5


@pytest.mark.parametrize(
    ("collective", "size", "peers", "nbytes", "choices"),
    [
        ("allreduce", 64, 64, 8, {"butterfly"}),
        ("allreduce", 64, 64, 16 * MIB, {"rabenseifner"}),
        ("allreduce", 64, 3, MIB, {"reduce_bcast"}),
        ("reduce", 64, 64, 8, {"binomial"}),
        ("reduce", 64, 64, 16 * MIB, {"reduce_scatter_gather"}),
        ("bcast", 64, 64, 8, {"binomial", "range"}),
        ("bcast", 64, 64, 16 * MIB, {"pipelined_chain", "scatter_allgather"}),
        ("bcast", 64, 3, MIB // 8, {"range"}),
        ("allgather", 48, 48, 1024, {"bruck"}),
        ("alltoall", 256, 256, 8, {"bruck"}),
        ("alltoall", 256, 256, MIB, {"all_at_once"}),
    ],
)
def test_auto_makes_the_classic_choices(collective, size, peers, nbytes, choices):
    chosen = ALGORITHMS[collective].choose("auto", size, nbytes, network(peers, ETHERNET))
    assert chosen.name in choices
