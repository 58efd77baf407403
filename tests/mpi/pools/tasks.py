"""Uses every part of an executor and of a Pool. Its argument is `comm` or `pool`."""

import os
import sys
import threading

import numpy as np
from mpi4py import MPI, futures
from mpi4py.util.pool import Pool, ThreadPool

SCALE = None


class Refusal(Exception):
    pass


class Point:
    def __init__(self, x):
        self.x = x


def start(scale):
    global SCALE
    SCALE = scale


def scaled(x, power=1):
    return SCALE * x**power + globals().get("OFFSET", 0)


def moved(point):
    return Point(point.x + 1)


def refuse(text):
    raise Refusal(text)


def variable(name):
    return os.environ.get(name)


def outcome(action):
    try:
        return action()
    except Exception as error:
        is_ours = type(error).__module__.startswith("phoenix")
        return (type(error).__bases__[-1] if is_ours else type(error)).__name__


def use_executor(executor):
    print(executor.num_workers, executor.submit(scaled, 2, power=3).result())
    print(list(executor.map(scaled, range(7))), list(executor.map(scaled, [2, 3], [2, 2, 2])))
    print(list(executor.starmap(pow, [(2, n) for n in range(7)], chunksize=3, buffersize=1)))
    print(sorted(executor.map(abs, range(-5, 0), unordered=True, chunksize=2)))
    point = executor.submit(moved, Point(1)).result()
    print(
        type(point) is Point, point.x, executor.submit(np.negative, np.ones(10**5)).result().sum()
    )
    error = executor.submit(refuse, "no").exception()
    print(type(error) is Refusal, error.args, executor.submit(variable, "FLAVOUR").result())
    print(outcome(executor.submit(abs, threading.Lock()).result))
    print(outcome(executor.submit(threading.Lock).result))
    print(outcome(lambda: executor.map(abs, [1], chunksize=0)))
    results = futures.collect([executor.submit(abs, -n) for n in range(3)])
    print(futures.compose(results, sum).result(), futures.collect([]).result())
    failed = futures.collect([executor.submit(abs, 1), executor.submit(refuse, "this")])
    print(outcome(failed.result), futures.compose(failed, None, str).result())


def use_pool(pool):
    print(pool.map(abs, range(-9, 0)), pool.starmap(pow, [(2, 3), (3, 2)]), pool.map(abs, []))
    print(list(pool.imap(abs, [-1, -2])), sorted(pool.istarmap_unordered(pow, [(2, 3), (3, 2)])))
    seen = []
    result = pool.apply_async(scaled, (2,), {"power": 2}, seen.append)
    print(result.get(), result.successful(), seen)
    result = pool.map_async(refuse, ["a"], error_callback=seen.append)
    print(outcome(result.get), result.ready(), result.successful(), repr(seen[1]))
    pool.close()
    pool.join()
    print(outcome(lambda: pool.apply(abs, (1,))))


def main(how):
    options = {"initializer": start, "initargs": (10,), "env": {"FLAVOUR": "salt"}}
    if how == "comm":
        with futures.MPICommExecutor(MPI.COMM_WORLD, root=0, **options) as executor:
            if executor is not None:
                use_executor(executor)
        return
    with futures.MPIPoolExecutor(2, globals={"OFFSET": 1}, **options) as executor:
        use_executor(executor)
    print(outcome(lambda: executor.submit(abs, 1)), outcome(lambda: futures.MPIPoolExecutor(0)))
    with futures.MPIPoolExecutor(1, refuse, ("to start",)) as executor:
        print(outcome(executor.submit(abs, 1).result), outcome(lambda: executor.submit(abs, 1)))
    with futures.MPIPoolExecutor(1, refuse, ("to start",)) as executor:
        tasks = [outcome(lambda: executor.submit(abs, 1)) for _ in range(6)]
        print({each if isinstance(each, str) else outcome(each.result) for each in tasks})
    use_pool(Pool(1, start, (3,)))
    use_pool(ThreadPool(2, start, (4,)))


if __name__ == "__main__":
    main(sys.argv[1])
