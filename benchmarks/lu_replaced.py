"""An LU whose two peers are both replaced while it runs."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import harness
from lu import JOB, PEAK, solver
from page import Block, Row, at_most

# The first joiner starts this far into the undisturbed time.
REPLACE_AT = 0.1


class Launchers:
    """One job, with a launcher for each peer, so that a signal to it stops that peer alone."""

    def __init__(self, stack: ExitStack, program: list[object]) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = ["--job-file", folder / "job.json", "--min-peers", 2, "--no-rerun"]
        self._command = harness.phoenix_command(1, *flags, *program)
        self._stack, self.output = stack, folder / "output"
        self.started: list[subprocess.Popen] = []

    def add(self, pause_before: str = "") -> subprocess.Popen:
        """A peer that pauses goes on when its launcher's stdin is closed."""
        environment = {"OMP_NUM_THREADS": "1", "PAUSE_BEFORE": pause_before}
        with self.output.open("a") as output:
            launcher = harness.running(
                self._command, environment, stdin=subprocess.PIPE, stdout=output
            )
            self.started.append(self._stack.enter_context(launcher))
        return self.started[-1]

    def wait_for(self, line: str, count: int = 1) -> None:
        while self.output.read_text().splitlines().count(line) < count:
            if self.started[-1].poll() is not None:
                raise harness.NotRun("the job failed, or was too short to replace its peers")
            time.sleep(0.01)


def solve_with_replacements(program: list[object], delay_s: float, warm: bool) -> harness.Figures:
    """Twice: add a peer, stop one of the first two once it is a member, and await the exit.

    A `warm` joiner has started Python and imported its modules before the clock starts.
    """
    with ExitStack() as stack:
        launchers = Launchers(stack, program)
        first_two = [launchers.add("timing") for _ in range(2)]
        launchers.wait_for("paused before timing")
        spares = [launchers.add("joining") for _ in range(2 if warm else 0)]
        launchers.wait_for("paused before joining", len(spares))
        for launcher in first_two:
            launcher.stdin.close()
        launchers.wait_for("started")
        started = time.monotonic()
        time.sleep(delay_s)
        for members, launcher in enumerate(first_two, 3):
            (spares.pop(0) if warm else launchers.add()).stdin.close()
            launchers.wait_for("member", members)
            launcher.terminate()
            launcher.wait()
        replaced_s = time.monotonic() - started
        if any(launcher.wait() for launcher in launchers.started):
            raise harness.NotRun("the job failed while its peers were replaced")
        figures = harness.last_report(launchers.output.read_text())
    if replaced_s > figures["seconds"]:
        raise harness.NotRun("the solve ended before both peers were replaced")
    return figures


def measure(quick: bool) -> Iterator[Block]:
    n = 8192  # a smaller solve ends before its peers can be replaced
    times: list[float] = []

    def undisturbed() -> harness.Figures:
        figures = harness.run(solver(n))
        times.append(figures["seconds"])
        return figures

    def disturbed(warm: bool) -> harness.Figures:
        return solve_with_replacements([JOB, "solve", n], REPLACE_AT * times[-1], warm)

    contenders = {
        "undisturbed": undisturbed,
        "cold": partial(disturbed, warm=False),
        "warm": partial(disturbed, warm=True),
    }
    results = harness.alternate(contenders, 1 if quick else 3)
    for figure, measured, joiners, target in [
        (f"n = {n}, both peers replaced, s", "seconds", "cold", at_most(1.2)),
        ("The same by warm joiners, s", "seconds", "warm", None),
        ("Peak MiB of a peer", PEAK, "cold", None),
    ]:
        by_name = results[measured]
        yield Row(figure, by_name[joiners], "undisturbed", by_name["undisturbed"], target)
