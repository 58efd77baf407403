"""A model and its optimizer as the state of a `steps` loop."""

import pytest
import trio

import phoenix
import phoenix.testing
from phoenix.testing._simulation import Simulation, _SimulatedMachine

torch = pytest.importorskip("torch")


async def train():
    model = torch.nn.Linear(3, 1)
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    async for i in phoenix.steps(range(20), {"model": model, "optimizer": optimizer}):
        batch = torch.tensor(await phoenix.once(list, (1.0, i / 10, -i / 5)))
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()
        await phoenix.once(trio.sleep, 0.002)
    return model.weight.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_training_has_the_same_result_with_crashes(seed):
    expected = phoenix.testing.run(train, peers=1)
    assert phoenix.testing.run(train, crashes=True, churn=True, seed=seed) == expected


@pytest.mark.parametrize("is_seeded", [False, True])
def test_a_real_job_warns_of_dropout_unless_each_iteration_seeds_it(monkeypatch, is_seeded):
    async def unseeded():
        state, batch = {"model": torch.nn.Dropout()}, torch.ones(3)
        async for i in phoenix.steps(range(3), state):
            state["model"](batch * await phoenix.once(abs, i))

    async def seeded():
        state, batch = {"model": torch.nn.Dropout()}, torch.ones(3)
        async for i in phoenix.steps(range(3), state):
            torch.manual_seed(i)
            state["model"](batch * await phoenix.once(abs, i))

    monkeypatch.setattr(_SimulatedMachine, "is_strict", False)
    job = Simulation(1)
    job.run(seeded if is_seeded else unseeded)
    warnings = ["carries PyTorch's global generator from" in each for each in job.notices]
    assert warnings == ([] if is_seeded else [True])
