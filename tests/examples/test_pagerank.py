import importlib

import numpy as np
import pytest

from phoenix.testing._simulation import Simulation
from tests.support.jobs import EXAMPLES


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("pagerank")


def in_numpy(example, pages, links, rounds):
    """The textbook iteration, with the whole transition matrix."""
    matrix = np.zeros((pages, pages))
    for number in range(example.BLOCKS):
        if example.pages_of(number, pages):
            sources, targets = example.links_of(number, pages, links)
            np.add.at(matrix, (targets, sources), 1)
    assert matrix.sum() == links
    has_no_links = ~matrix.any(axis=0)
    assert has_no_links.any()
    matrix[:, has_no_links] = 1
    ranks = np.full(pages, 1 / pages)
    for _ in range(rounds):
        ranks = 0.15 / pages + 0.85 * (matrix / matrix.sum(axis=0)) @ ranks
    return dict(enumerate(ranks))


@pytest.mark.parametrize(("pages", "links"), [(5, 3), (203, 500)])
def test_every_rank_is_right_through_moves_and_crashes(example, pages, links):
    job = Simulation(3, churn=True, seed=1, crashes=True, limit_s=60)
    ranks = dict(job.run(example.main, pages, links, 4, pages))
    assert ranks == pytest.approx(in_numpy(example, pages, links, 4), rel=1e-12)
    assert job.moves and job.recoveries


def test_real_peers_print_the_best_pages(example, jobs):
    sizes = "--pages", 1000, "--links", 3000, "--rounds", 5, "--top", 3
    lines = jobs.run("-n", 2, EXAMPLES / "pagerank.py", *sizes).stdout.splitlines()
    printed = {int(page): float(rank) for rank, _, page in map(str.split, lines)}
    best = sorted(in_numpy(example, 1000, 3000, 5).items(), key=lambda pair: -pair[1])[:3]
    assert printed == pytest.approx(dict(best), rel=1e-8)
