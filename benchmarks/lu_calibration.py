"""Measures the costs that the LU's simulation charges, by processor time, so load matters little.

Kernels are timed alone, messages between two real peers, and the tasks' Python in small LUs.
Nothing is fitted to the time of a whole LU.
"""

import dataclasses
import gc
import hashlib
import json
import mmap
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import cost_model
import harness
import lu_kernel_models as models
import numpy as np
from costed_lu import LuSimulation
from costed_simulation import FLUSH, ONE_HOST, Costs

import phoenix.linalg
from phoenix._codec.buffer_pool import huge_pages
from phoenix.linalg._solvers import equilibration

JOB = harness.FOLDER / "message_costs_job.py"
SAVED = harness.ROOT / "build/lu-costs.json"
FREE = Costs({}, {}, 0.0, {}, {}, 0.0, 0.0)
# As (size, block, peers).
SMALL_LUS = (768, 32, 1), (640, 32, 4), (1024, 64, 2), (768, 64, 8), (1280, 128, 3)


def python_costs(quick: bool = False) -> dict:
    """The cost of each action's Python, and the forms of the kernels that the actions call."""
    timings, forms = defaultdict(list), set()
    gc.collect()
    gc.disable()  # one collection of this process would take as long as a hundred tasks
    try:
        for size, block, peers in SMALL_LUS:
            for layout in "cyclic", "cyclic-2d":
                simulation = LuSimulation(peers, FREE, ONE_HOST, arithmetic=True, timing=True)
                simulation.factor(size // 2 if quick else size, block, layout)
                forms |= simulation.forms
                for key, found in simulation.timings.items():
                    timings[key] += found
    finally:
        gc.enable()
    timings["any task"] = [each for key in timings if key != FLUSH for each in timings[key]]
    costs = {key: cost_model.fit(found, relative=False) for key, found in timings.items()}
    return {"python": costs, "forms": sorted(forms)}


def memory_costs() -> dict[str, float]:
    size_bytes, touches, copies = 4 * harness.MIB, [], []
    source = np.ones(size_bytes, np.uint8)
    # All are kept, since a page that has just been freed is quicker to fault in than a fresh one.
    for target in [np.frombuffer(huge_pages(size_bytes), np.uint8) for _ in range(16)]:
        started = time.thread_time()
        target[:: mmap.PAGESIZE] = 1
        touched = time.thread_time()
        target[:] = source
        copies.append((time.thread_time() - touched) / size_bytes)
        touches.append((touched - started) / size_bytes)
    return {"copy_s": statistics.median(copies), "touch_s": statistics.mean(touches)}


def message_costs(shared_memory: bool, quick: bool = False) -> dict:
    flags = () if shared_memory else harness.OVER_TCP
    command = harness.phoenix_command(2, *flags, JOB, 1 if quick else 5)
    return harness.run(command, env={"OPENBLAS_NUM_THREADS": "1"})


def measure(*, shared_memory: bool, quick: bool = False) -> Costs:
    tasks = python_costs(quick)
    return Costs(
        kernels=models.measure(tasks["forms"], 1 if quick else 3),
        python=tasks["python"],
        **message_costs(shared_memory, quick),
        **memory_costs(),
    )


def beside_another_peer(costs: Costs, quick: bool = False) -> Costs:
    """Time the kernels and tasks again while another core runs kernels, and so shares the cache."""
    program = f"import lu_kernel_models as m; print(flush=True); m.measure({[*costs.kernels]}, 999)"
    with harness.running(harness.python_command("-c", program), cwd=harness.FOLDER) as neighbour:
        harness.await_line(neighbour, "")
        kernels = models.measure(list(costs.kernels), 1 if quick else 3)
        return dataclasses.replace(costs, kernels=kernels, python=python_costs(quick)["python"])


def saved(*, shared_memory: bool, again: bool = False) -> Costs:
    """As `measure`, but each part is kept in SAVED until the code that it has timed changes."""
    parts = json.loads(SAVED.read_text()) if SAVED.exists() and not again else {}
    library = Path(phoenix.linalg.__file__).parent

    def part(name, sources, measure_it):
        code = b"".join(path.read_bytes() for path in sources)
        digest = hashlib.sha256(harness.hardware().encode() + code).hexdigest()
        if parts.get(name, {}).get("digest") != digest:
            print(f"Measuring the costs of {name}", file=sys.stderr)
            parts[name] = {"digest": digest, "costs": measure_it()}
        return parts[name]["costs"]

    scheduler = [library / "_dataflow.py", library / "_tiles.py", Path(equilibration.__file__)]
    tasks = part("tasks", [*scheduler, *sorted(library.glob("_lu/*.py"))], python_costs)
    sources = [library / "_lu/kernels.py", Path(models.__file__)]
    kernels = part("kernels", sources, dict)
    if missing := [form for form in tasks["forms"] if form not in kernels]:
        kernels |= models.measure(missing, 5)
    name = "messages in shared memory" if shared_memory else "messages over TCP"
    messages = part(name, [JOB], lambda: message_costs(shared_memory))
    memory = part("memory", [], memory_costs)
    SAVED.parent.mkdir(exist_ok=True)
    SAVED.write_text(json.dumps(parts, indent=1))
    return Costs(kernels=kernels, python=tasks["python"], **messages, **memory)
