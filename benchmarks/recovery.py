"""What `--recover` gives and costs.

    python benchmarks/recovery.py [crash] [lu] [heat] [--rounds N]

crash: from SIGKILL of one peer in three until all survivors compute, with 256 MiB a peer.
lu:    examples/lu.py at n = 16384 on two peers, with `--recover` and without.
heat:  the same for examples/heat.py. Both runs last longer than the default interval.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np

import phoenix

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))
import heat  # noqa: E402

PEERS, RANKS, MIB_A_PEER = 3, 12, 256
CHECKPOINT = "checkpoint 1"


class Ballast(phoenix.Rank):
    """Steps until every rank has come back from a checkpoint, on fewer peers."""

    async def setup(self) -> None:
        self.state = np.full(MIB_A_PEER * PEERS // RANKS << 17, float(self.comm.rank))

    async def step(self) -> bool:
        time.sleep(0.001)
        pids = await self.comm.allgather(os.getpid())
        return len(set(pids)) == PEERS

    async def finish(self) -> float:
        now = time.monotonic()
        assert (self.state == self.comm.rank).all()
        return now


async def run_ballast() -> None:
    print(f"peer {'first' if 0 in phoenix.P_get_assigned_vps() else 'other'} {os.getpid()}")
    await phoenix.once(harness.report, {"at": min(await phoenix.run_ranks(Ballast, size=RANKS))})


async def run_heat(size: int, steps: int) -> None:
    started = time.monotonic()
    await phoenix.run_ranks(heat.Heat, size, steps, size=16)
    await phoenix.once(lambda: harness.report({"seconds": time.monotonic() - started}))


def start(peers: int, *arguments: object) -> subprocess.Popen:
    command = harness.phoenix_command(peers, "-vv", *arguments)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def crash(victim: str) -> harness.Figures:
    with start(PEERS, "--recover", "--checkpoint-every", 3, __file__, "--role=ballast") as job:
        for line in job.stdout:
            if line.startswith(f"peer {victim}"):
                pid = int(line.split()[-1])
            elif f"{CHECKPOINT} is whole" in line:
                break
        killed_at = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        output = job.stdout.read()
    if f"from {CHECKPOINT}" not in output:
        sys.exit(f"the job did not recover from its checkpoint:\n{output}")
    return {"seconds": harness.last_report(output)["at"] - killed_at}


def timed(*arguments: object) -> harness.Figures:
    """Runs differ by more than a checkpoint costs, so each checkpoint is timed too."""
    output, begun, spans = "", {}, []
    with start(2, *arguments) as job:
        for line in job.stdout:
            output += line
            if match := re.search(r"checkpoint (\d+) begins", line):
                begun[match[1]] = time.monotonic()
            elif match := re.search(r"checkpoint (\d+) is whole", line):
                spans.append(time.monotonic() - begun[match[1]])
    if job.returncode:
        sys.exit(output)
    return {
        "seconds": harness.last_report(output)["seconds"],
        "checkpoints": len(spans),
        "the longest, from begun to whole, s": max(spans, default=0),
    }


def cost(rounds: int, *program: object) -> str:
    contenders = {
        "--recover": partial(timed, "--recover", *program),
        "plain": partial(timed, *program),
    }
    return harness.comparison(harness.alternate(contenders, rounds), *contenders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", default=["crash", "lu", "heat"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500, help="of heat")
    parser.add_argument("--role", choices=["ballast", "heat"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role == "ballast":
        return phoenix.run(run_ballast)
    if options.role == "heat":
        return phoenix.run(run_heat, 4096, options.steps)
    print(harness.hardware())
    if "crash" in options.rows:
        contenders = {f"{victim} peer": partial(crash, victim) for victim in ("first", "other")}
        print(
            "crash",
            harness.comparison(harness.alternate(contenders, options.rounds), *contenders),
            sep="\n",
        )
    if "lu" in options.rows:
        print("lu", cost(options.rounds, EXAMPLES / "lu.py", "--size=16384", "--json"), sep="\n")
    if "heat" in options.rows:
        print(
            "heat",
            cost(options.rounds, __file__, "--role=heat", f"--steps={options.steps}"),
            sep="\n",
        )


if __name__ == "__main__":
    main()
