"""Finds the evidence of a Gaussian by nested sampling, on a pool of ranks."""

import sys

import dynesty
import numpy as np
from reporting import report
from schwimmbad import MPIPool


def log_likelihood(x):
    return -0.5 * float(x @ x)


def prior(u):
    return 10 * u - 5


with MPIPool() as pool:
    if not pool.is_master():
        pool.wait()
        sys.exit(0)
    sampler = dynesty.NestedSampler(
        log_likelihood,
        prior,
        2,
        nlive=40,
        pool=pool,
        queue_size=pool.size,
        rstate=np.random.default_rng(1),
    )
    sampler.run_nested(dlogz=0.5, print_progress=False)
    found = sampler.results
    result = {"workers": pool.size, "evidence": found.logz[-1], "samples": found.samples.tolist()}
    report(result)
