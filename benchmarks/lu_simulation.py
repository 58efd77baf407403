"""Runs the library's LU on simulated peers, and says how long it takes and where the time goes.

python benchmarks/lu_simulation.py --size 2048 --block 64 --layout cyclic-2d --peers 16
"""

import argparse
import itertools
import math
import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a peer has one core

import harness
import lu_calibration
from costed_lu import Outcome, breakdown, simulate
from costed_simulation import ONE_HOST, Network


def by_action(runs: list[Outcome]) -> str:
    def cell(run: Outcome, action: str) -> str:
        return f"{run.tasks[action]:,} / {run.python_s[action] / run.peers * 1e3:,.1f}"

    actions = dict.fromkeys(action for run in runs for action in run.python_s)
    lines = [[action, *(cell(run, action) for run in runs)] for action in actions]
    return harness.table(["Tasks / ms of Python on a peer", *runs], lines)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Every combination of the values is run."
    )
    parser.add_argument("--size", type=int, nargs="+", default=[2048])
    parser.add_argument("--block", type=int, nargs="+", default=[None])
    parser.add_argument("--layout", nargs="+", default=["auto"])
    parser.add_argument("--peers", type=int, nargs="+", default=[16])
    parser.add_argument("--gbits", type=float, default=10, help="of each peer's link")
    parser.add_argument("--latency-us", type=float, default=50)
    parser.add_argument("--one-host", action="store_true", help="shared memory, not TCP and links")
    parser.add_argument("--arithmetic", action="store_true", help="really factor a matrix")
    parser.add_argument("--calibrate", action="store_true", help="measure the saved costs again")
    given = parser.parse_args()
    if min(*given.size, *given.peers, given.gbits) <= 0 or not 0 < given.latency_us < math.inf:
        parser.error("sizes, peers, the bandwidth and the latency must be over 0")
    costs = lu_calibration.saved(shared_memory=given.one_host, again=given.calibrate)
    network = Network(given.latency_us * 1e-6, given.gbits * 1e9 / 8)
    network = ONE_HOST if given.one_host else network
    runs = []
    for case in itertools.product(given.size, given.peers, given.block, given.layout):
        runs.append(run := simulate(costs, *case, network, arithmetic=given.arithmetic))
        rate = 2 / 3 * run.size**3 / run.seconds / 1e9 / run.peers
        print(f"{run}: {run.seconds:.4f} simulated s, {rate:.1f} GFlop/s a peer", flush=True)
    print(f"\n{breakdown(runs)}\n\n{by_action(runs)}")


if __name__ == "__main__":
    main()
