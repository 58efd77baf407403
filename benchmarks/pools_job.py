"""Times one pool of two workers, for pools.py.

python pools_job.py phoenix|processes|mpi|dask|ray|growth [--quick]
"""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import harness
import isolation
import numpy as np

RATE = "Empty tasks a second"
ROUND_TRIP = "One empty task's round trip, µs"
ARRAY = "A task with a 64 MiB array in and out, ms"
START = "From making the pool to its first result, ms"
GROWTH_TIME = "Ten times the tasks: time, as a multiple"
GROWTH_MEMORY = "Ten times the tasks: peak memory of all processes, as a multiple"

# A pool's two ways to be used: one call, and many calls whose results are all awaited.
Pool = tuple[Callable[[Any], Any], Callable[[Iterable[Any]], list[Any]]]


def echo(value: Any) -> Any:
    return value


@contextmanager
def executor_pool(executor: Any) -> Iterator[Pool]:
    """Every task is submitted alone, so no pool is helped by a `chunksize`."""

    def many(values: Iterable[Any]) -> list[Any]:
        return [future.result() for future in [executor.submit(echo, each) for each in values]]

    with executor:
        yield (lambda value: executor.submit(echo, value).result()), many


@contextmanager
def dask_pool(distributed: Any) -> Iterator[Pool]:
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": "ERROR"}
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options)
    with cluster, distributed.Client(cluster) as client:

        def one(value: Any) -> Any:
            if isinstance(value, np.ndarray):  # as Dask advises for large data
                value = client.scatter(value, direct=True, hash=False)
            return client.gather(client.submit(echo, value, pure=False), direct=True)

        yield one, lambda values: client.gather(client.map(echo, list(values), pure=False))


@contextmanager
def ray_pool(ray: Any) -> Iterator[Pool]:
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=40)
    remote = ray.remote(echo).remote
    try:
        yield (lambda value: ray.get(remote(value))), lambda values: ray.get([*map(remote, values)])
    finally:
        ray.shutdown()


def pool_maker(name: str) -> Callable[[], Any]:
    """Do the imports, which are not timed, and return the function that makes the pool."""
    if name == "phoenix":
        from phoenix import Cluster

        return lambda: executor_pool(Cluster(peers=2))
    if name == "processes":
        from concurrent.futures import ProcessPoolExecutor

        return lambda: executor_pool(ProcessPoolExecutor(2))
    if name == "mpi":
        from mpi4py.futures import MPIPoolExecutor

        return lambda: executor_pool(MPIPoolExecutor(use_pkl5=True))
    isolation.enter()
    if name == "dask":
        import distributed

        return lambda: dask_pool(distributed)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    return lambda: ray_pool(ray)


def median_s(action: Callable[[], object], count: int) -> float:
    for _ in (batches := harness.Batches(count)):
        action()
    return batches.median_s


def time_pool(name: str, quick: bool) -> harness.Figures:
    make, tasks = pool_maker(name), 100 if quick else 1000 if name == "dask" else 5000
    array = np.arange((1 if quick else 64) * harness.MIB // 8, dtype=float)
    began = time.perf_counter()
    with make() as (one, many):
        one(0)
        figures = {START: (time.perf_counter() - began) * 1e3} if name != "mpi" else {}
        if many(range(tasks)) != list(range(tasks)) or not np.array_equal(one(array), array):
            raise ArithmeticError("the pool's results are wrong")
        return figures | {
            RATE: tasks / median_s(lambda: many(range(tasks)), 3),
            ROUND_TRIP: median_s(lambda: one(0), tasks // 10) * 1e6,
            ARRAY: median_s(lambda: one(array), 5) * 1e3,
        }


def time_growth(quick: bool) -> harness.Figures:
    """Consume the results of a `map`, each of 1 KiB, and then those of ten times as many tasks."""
    from phoenix import Cluster

    def peak_bytes(pid: int) -> int:
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    found = []
    with Cluster(peers=2) as cluster:
        pids = [os.getpid(), *(peer.pid for peer in cluster.peers)]
        for tasks in (200, 2000) if quick else (30_000, 300_000):
            began = time.perf_counter()
            sizes = (1024 for _ in range(tasks))
            if sum(map(len, cluster.map(bytes, sizes, buffersize=2000))) != 1024 * tasks:
                raise ArithmeticError("the pool's results are wrong")
            found.append((time.perf_counter() - began, sum(map(peak_bytes, pids))))
    (few_s, few_bytes), (many_s, many_bytes) = found
    return {GROWTH_TIME: many_s / few_s, GROWTH_MEMORY: many_bytes / few_bytes}


if __name__ == "__main__":
    name, quick = sys.argv[1], "--quick" in sys.argv
    harness.report(time_growth(quick) if name == "growth" else time_pool(name, quick))
