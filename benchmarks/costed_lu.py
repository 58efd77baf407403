"""The library's LU in a costed simulation, with its arithmetic or without.

The tasks and messages are those of a real `lu_factor(a, overwrite_a=True)`. Without arithmetic the
kernels do nothing and the pivots are random, so the matrix takes no memory.
"""

import weakref
from collections import Counter
from dataclasses import dataclass
from functools import partial

import costed_simulation as costed
import harness
import lu_kernel_models as models
import numpy as np
import trio
from cost_model import seconds_for
from costed_simulation import CostedSimulation, Costs, Network, processor
from scipy.linalg import blas

import phoenix
from phoenix._codec.buffer_pool import _MAPPED_BYTES
from phoenix.linalg import Matrix, _from_function, _memory_check, lu_factor
from phoenix.linalg._lu import kernels
from phoenix.linalg._solvers import equilibration

IDLE = "idle"
KINDS = *models.KINDS, costed.FIRST_TOUCH, costed.TASKS, costed.MESSAGES, costed.COPIES, IDLE


@dataclass
class Totals:
    """Of all peers together."""

    seconds: float
    spent: Counter  # seconds, by each of KINDS
    tasks: Counter  # by action
    python_s: Counter  # by action, and for the scheduler's flushes
    messages: int
    bytes: int
    busiest_s: float  # the most that any one peer worked


@dataclass
class Outcome(Totals):
    size: int
    peers: int
    layout: str
    block: int

    def __str__(self) -> str:
        return f"n = {self.size} on {self.peers}, `{self.layout}`, {self.block}"


class LuSimulation(CostedSimulation):
    """Charges for the LU's kernels, and unless it does the `arithmetic`, leaves them out."""

    def __init__(self, peers, costs, network, *, arithmetic=False, timing=False):
        super().__init__(peers, costs, network, timing=timing)
        self.arithmetic = arithmetic
        self.forms = set()  # of the kernels that were called
        self._is_in_a_kernel = False
        self._pivots = np.random.default_rng(0)

    def wrappers(self):
        models.check_that_all_are_modelled()
        yield from super().wrappers()
        for name, model in models.MODELS.items():
            yield model.module, name, partial(self._charging_kernel, name)
        yield kernels, "warm_buffer", lambda _: _warm_buffer
        if not self.arithmetic:
            yield _from_function.Fill, "fill", lambda _: _leave_blank
            yield equilibration, "_bounds", lambda _: _well_scaled
            yield _memory_check, "free_bytes", lambda _: lambda: 1 << 50

    def copy(self, buffer):
        if models.is_blank(buffer):
            return memoryview(models.VOID)[: len(buffer)]
        return super().copy(buffer)

    def received(self, core, buffer):
        return _from_the_pool(core, np.ndarray(len(buffer), np.uint8, buffer)).data

    def _charging_kernel(self, name, kernel):
        model = models.MODELS[name]
        if not self.arithmetic:
            kernel = self._random_swaps if name == "factor" else model.result

        def wrapper(*arguments):
            if self._is_in_a_kernel:  # whose own cost covers this
                return kernel(*arguments)
            core, form = processor(), models.form_of(name, arguments)
            self.forms.add(form)
            self.count("kernel")
            terms = models.terms_of(name, arguments)
            core.charge(model.kind, seconds_for(self._cost_of(name, form), terms))
            self._is_in_a_kernel = True
            result = kernel(*arguments)
            self._is_in_a_kernel = False
            return _from_the_pool(core, result) if model.is_pooled else result

        return self.untimed(wrapper)

    def _cost_of(self, name, form):
        """A form that was not timed, as of an operand with one row, costs the same as another."""
        known = self.costs.kernels
        if form in known or not known:
            return known.get(form, {})
        for other, cost in known.items():
            if other.split(" ")[0] == name:
                return cost
        raise LookupError(f"the kernel {name} has no cost; no LU of the calibration calls it")

    def _random_swaps(self, a):
        return models.random_swaps(self._pivots, min(a.shape), len(a))

    def totals(self):
        spent = sum((core.spent for core in self.processors), Counter())
        tasks = sum((core.counts for core in self.processors), Counter())
        python_s = sum((core.python_s for core in self.processors), Counter())
        traffic = self.traffic.messages.total(), self.traffic.bytes.total()
        now = max(trio.current_time(), *(core.task_ends_at for core in self.processors))
        busiest_s = max(core.spent.total() for core in self.processors)
        return Totals(now, spent, tasks, python_s, *traffic, busiest_s)

    def factor(self, size, block=None, layout="auto") -> Outcome:
        def begin():
            for core in self.processors:
                core.spent.clear()
                core.counts.clear()
                core.python_s.clear()
            self.timings.clear()
            marks.append(self.totals())

        async def main():
            a = await Matrix.random((size, size), block=block, layout=layout)
            chosen = {"layout": a.layout.name, "block": a.block}
            await phoenix.once(begin)
            await lu_factor(a, overwrite_a=True)
            await phoenix.once(lambda: marks.append(self.totals()))
            return chosen

        marks = []
        chosen = self.run(main)
        before, after = marks
        after.seconds -= before.seconds
        after.messages -= before.messages
        after.bytes -= before.bytes
        after.spent[IDLE] = max(self.peers * after.seconds - after.spent.total(), 0.0)
        return Outcome(**vars(after), size=size, peers=self.peers, **chosen)


def _from_the_pool(core, array):
    if array.nbytes >= _MAPPED_BYTES:
        core.take_buffer(array.nbytes)
        weakref.finalize(array, core.return_buffer, array.nbytes).atexit = False
    return array


def _warm_buffer(size_bytes):
    processor().take_buffer(size_bytes)
    processor().return_buffer(size_bytes)


def _leave_blank(flow, vp):
    flow.call.report(vp, None)


def _well_scaled(tiles, vp):
    blas.idamax(tiles.entries[vp].reshape(-1))  # for its cost
    return 1.0, 1.0, 1.0


def simulate(costs: Costs, size, peers, block=None, layout="auto", network=None, **options):
    return LuSimulation(peers, costs, network or Network(), **options).factor(size, block, layout)


def breakdown(runs: list[Outcome]) -> str:
    """A table with a column for each run. The times of the kinds of work are means over peers."""
    lines = [["**Simulated ms**", *(harness.short(run.seconds * 1e3) for run in runs)]]
    for kind in KINDS:
        lines.append([kind, *(f"{run.spent[kind] / run.peers * 1e3:,.1f}" for run in runs)])
    lines.append(["busiest peer's work", *(harness.short(run.busiest_s * 1e3) for run in runs)])
    lines.append(["**Tasks**", *(f"{run.tasks.total():,}" for run in runs)])
    lines.append(["**Messages**", *(f"{run.messages:,}" for run in runs)])
    lines.append(["**MiB sent**", *(f"{run.bytes / harness.MIB:,.1f}" for run in runs)])
    return harness.table(["", *runs], lines)
