"""`python -m phoenix.testing`: runs the project's seeded trials of the guarantees."""

import argparse
import sys
import traceback
from collections import Counter

from phoenix.testing._trials.fault_free_trial import trial


def _plain(seed: int) -> Counter[str]:
    simulation = trial(seed)
    return Counter(joins=simulation.joins, leaves=simulation.leaves, moves=simulation.moves)


def _with_faults(seed: int) -> Counter[str]:
    from phoenix.testing._trials.fault_trial import FaultTrial  # it needs SciPy

    fault_trial = FaultTrial(seed)
    fault_trial.run()
    simulation = fault_trial.simulation
    counts = Counter(f"x {kind}" for kind, _ in fault_trial.injector.injected)
    counts.update(joins=simulation.joins, leaves=simulation.leaves)
    counts.update({"recoveries": simulation.recoveries, f"ended with {fault_trial.outcome}": 1})
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m phoenix.testing",
        description="Check Phoenix's guarantees on seeded, simulated jobs whose peers come and go.",
    )
    parser.add_argument("--seeds", type=int, default=1000, help="how many (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the first (default: %(default)s)")
    parser.add_argument(
        "--faults", action="store_true", help="try recovery from crashes, resets and partitions"
    )
    arguments = parser.parse_args()
    totals: Counter[str] = Counter()
    failed = []
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        try:
            totals.update(_with_faults(seed) if arguments.faults else _plain(seed))
        except Exception:
            traceback.print_exc()
            failed.append(seed)
    counts = [f"{len(failed)} failures", *(f"{n} {name}" for name, n in sorted(totals.items()))]
    print(f"{arguments.seeds} seeds:", ", ".join(counts))
    if failed:
        print("failed:", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
