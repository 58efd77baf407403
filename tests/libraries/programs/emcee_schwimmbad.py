"""Samples a Gaussian with emcee, whose likelihoods are computed by schwimmbad's pool of ranks."""

import sys

import emcee
import numpy as np
from mpi4py import MPI
from reporting import report
from schwimmbad import MPIPool


def log_probability(x):
    return -0.5 * float(np.sum((x - [1, 2, 3]) ** 2)), MPI.COMM_WORLD.rank


with MPIPool() as pool:
    if not pool.is_master():
        pool.wait()
        sys.exit(0)
    np.random.seed(1)
    sampler = emcee.EnsembleSampler(12, 3, log_probability, pool=pool)
    sampler.run_mcmc(np.random.randn(12, 3), 60)
    ranks = sorted({int(rank) for rank in sampler.get_blobs().flat})
    report({"ranks": ranks, "chain": sampler.get_chain()[-1].tolist()})
