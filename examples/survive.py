"""A plain mpi4py program loses a rank, gains a peer, loses its first peer, and ends the same.

python examples/survive.py
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

PHOENIX = [sys.executable, "-m", "phoenix"]  # the command, whatever PATH holds
WAVES = Path(__file__).resolve().with_name("mpi_waves.py")
RANKS = 3


def watch(folder: Path, launcher: subprocess.Popen, is_due: Callable[[dict], bool]) -> dict:
    """Follow `phoenix status` until every rank runs and `is_due(status)`, and return that."""
    while launcher.poll() is None:
        command = [*PHOENIX, "status", "--json", folder / "job.json"]
        status = json.loads(subprocess.run(command, capture_output=True).stdout or "{}")
        if len(status.get("ranks", [])) == RANKS and is_due(status):
            return status
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(0.1)
    print((folder / "log").read_text(), file=sys.stderr)
    sys.exit(launcher.returncode or "the waves ended before the story did; try more --steps")


def show(folder: Path, launcher: subprocess.Popen, is_due: Callable[[dict], bool]) -> dict:
    """Wait for `is_due(status)` and then for a new checkpoint, and show where the ranks are."""
    before = watch(folder, launcher, is_due)["checkpoint"] or 0
    status = watch(folder, launcher, lambda now: (now["checkpoint"] or 0) > before + 1)
    places = sorted((each["rank"], each["peer"]) for each in status["ranks"])
    where = ", ".join(f"rank {rank} on peer {peer}" for rank, peer in places)
    print(f"  checkpoint {status['checkpoint']}: {where}", flush=True)
    return status


def of_ranks(status: dict, key: str) -> set[int]:
    return {each[key] for each in status["ranks"]}


def result(folder: Path) -> tuple[str, bytes, bytes]:
    lines = (folder / "log").read_text().splitlines()
    checksum = next(line for line in lines if line.startswith("checksum"))
    return checksum, (folder / "waves.csv").read_bytes(), (folder / "waves.pgm").read_bytes()


def steps_that_last(seconds: float) -> int:
    """Time the waves for a moment, so that they outlast the story on a fast machine too."""
    command = [*PHOENIX, "run", "-n", str(RANKS), "--mpi4py", WAVES, str(10**9)]
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        trial = cleanup.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
        cleanup.callback(trial.kill)
        trial.stdout.readline()
        began = time.monotonic()
        for hundreds, _ in enumerate(trial.stdout, 1):
            if (lasted := time.monotonic() - began) > 0.5:
                return 100 * max(round(hundreds * seconds / lasted), 10)
    sys.exit(trial.returncode)


def main(steps: int) -> int:
    with ExitStack() as cleanup:
        calm, rough = (Path(cleanup.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))

        def launch(folder: Path, *arguments: object) -> subprocess.Popen:
            with open(folder / "log", "a") as log:
                command = [*PHOENIX, "run", *map(str, arguments)]
                launcher = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            cleanup.enter_context(launcher)
            cleanup.callback(launcher.kill)
            return launcher

        print(f"Two peers start {RANKS} ranks of {WAVES.name}, with --recover.", flush=True)
        flags = ["--mpi4py", "--recover", "--checkpoint-every", 0.2, "--job-file", "job.json"]
        first = launch(rough, "-n", 2, "--ranks", RANKS, *flags, WAVES, steps)
        status = show(rough, first, lambda _: True)

        print("Rank 1 gets SIGKILL, and all go back to the checkpoint.", flush=True)
        (victim,) = (each["pid"] for each in status["ranks"] if each["rank"] == 1)
        os.kill(victim, signal.SIGKILL)
        show(rough, first, lambda now: victim not in of_ranks(now, "pid"))

        print("A third peer joins, and takes over a rank.", flush=True)
        second = launch(rough, "-n", 1, "--join", "job.json")
        status = show(rough, first, lambda now: 2 in of_ranks(now, "peer"))

        print("The first peer gets SIGKILL.", flush=True)
        os.kill(status["peers"][0]["pid"], signal.SIGKILL)
        show(rough, second, lambda now: 0 not in of_ranks(now, "peer"))
        if failure := second.wait() or first.wait():
            print((rough / "log").read_text(), file=sys.stderr)
            return failure
        print(f"The job ends with {result(rough)[0]}. Now it runs undisturbed.", flush=True)

        if failure := launch(calm, "-n", RANKS, "--mpi4py", WAVES, steps).wait():
            print((calm / "log").read_text(), file=sys.stderr)
            return failure
        is_same = result(calm) == result(rough)
        verdict = "the same, byte for byte" if is_same else "DIFFERENT"
        print(f"That ends with {result(calm)[0]}. The table and the picture are {verdict}.")
        return int(not is_same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, help="of the waves (default: about 9 seconds' worth)")
    sys.exit(main(parser.parse_args().steps or steps_that_last(9)))
