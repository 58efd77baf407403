"""A model and its optimizer as the state of a `steps` loop."""

import pytest
import trio

import phoenix
import phoenix.testing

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
