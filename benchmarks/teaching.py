"""How the way of sending tiles decides an LU's traffic and speed-up."""

import itertools
from collections.abc import Iterator

import costed_lu
import harness
import lu_calibration
import plots
from page import Block, Plot, Row, Target, at_least
from teaching_job import BLOCK, SIZE, example
from teaching_simulation import SPLITS, Costs, messages_of_one_broadcast, simulate

JOB = harness.FOLDER / "teaching_job.py"
LAYOUTS = {"library 1-D": "cyclic", "library 2-D": "cyclic-2d"}
METHODS = (*example.SENDS, *LAYOUTS)
CONTENDERS = (*METHODS, "broadcast, midpoint", "partial, midpoint")
PEERS = 1, 2, 3, 4, 7, 8, 12, 15, 16
GAIN = Target("over 1", lambda ratio: ratio > 1)


def measure(quick: bool) -> Iterator[Block]:
    size, runs = 256 if quick else SIZE, {}
    library_costs = lu_calibration.measure(shared_memory=False, quick=quick)
    for name, peers in itertools.product(CONTENDERS, PEERS):
        if name in LAYOUTS:
            run = vars(costed_lu.simulate(library_costs, size, peers, BLOCK, LAYOUTS[name]))
        else:
            run = simulate(name, peers, Costs(), size)
        runs[name, peers] = run
        run["speed_up"] = runs[name, 1]["seconds"] / run["seconds"]
        run["mib"] = run["bytes"] / harness.MIB
    yield plot(runs)
    cell = "{messages:,} / {mib:.0f} / **{speed_up:.1f}**".format_map
    lines = [[peers, *(cell(runs[name, peers]) for name in CONTENDERS)] for peers in PEERS[1:]]
    lines.append(["ms on 1", *(f"{runs[name, 1]['seconds'] * 1e3:.0f}" for name in CONTENDERS)])
    yield harness.table(["Simulated peers", *CONTENDERS], lines)
    on = {peers: runs["partial", peers]["speed_up"] for peers in PEERS}
    figure = "partial: simulated speed-up on 16"
    yield Row(figure, on[16], target=Target("over 4", lambda speed_up: speed_up > 4))
    yield Row(figure, on[16], "on 8", on[8], GAIN)
    yield Row("partial: on 15", on[15], "15/16 of that on 16", on[16] * 15 / 16, at_least(1))
    lines = [[way, *(messages_of_one_broadcast(way, p) for p in PEERS[1:])] for way in SPLITS]
    yield harness.table(["Messages of one broadcast, by simulated peers", *PEERS[1:]], lines)


def plot(runs: dict[tuple[str, int], dict]) -> Plot:
    figure = plots.canvas(10, 3.2)
    titles = {"messages": "Messages", "mib": "MiB sent", "speed_up": "Speed-up (simulated)"}
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for name in CONTENDERS:
            method, _, split = name.partition(", ")
            style = f"C{METHODS.index(method)}{':' if split else '-'}"
            axes.plot(PEERS, [runs[name, peers][key] for peers in PEERS], style, label=name)
        axes.set(title=title, xlabel="Peers", xticks=[1, 4, 8, 12, 16], ylim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7)
    return plots.finish(figure, "lu-messages", "Messages, bytes and simulated speed-up, by peers")


def against_real_peers(quick: bool) -> Iterator[Block]:
    """Costs are measured on small kernels, never on the runs that they must predict."""
    size = 256 if quick else SIZE
    contenders = {
        f"{what} {peers}": harness.phoenix_command(peers, JOB, what, size)
        for what, peers in itertools.product(("costs", *example.SENDS), (1, 2))
    }
    one_thread = {"OPENBLAS_NUM_THREADS": "1"}
    real = harness.alternate(
        {name: harness.with_env(one_thread, job) for name, job in contenders.items()},
        1 if quick else 3,
    )
    alone = {key: each["costs 1"].median for key, each in real.items() if "costs 1" in each}
    message_s = alone.pop("pass_s")
    wire_s = (real["pass_s"]["costs 2"].median - message_s) / 2
    # Over loopback the processors do the carrying, and wire_s has counted that.
    costs = Costs(**alone, message_s=message_s, wire_s=wire_s, latency_s=10e-6, bytes_per_s=1e12)
    lines = []
    for method, peers in itertools.product(example.SENDS, (1, 2)):
        simulated, name = simulate(method, peers, costs, size), f"{method} {peers}"
        seconds, ratio = real["seconds"][name], simulated["seconds"] / real["seconds"][name].median
        counts = real["messages"][name], f"{simulated['messages']:,}"
        times = seconds, harness.short(simulated["seconds"]), f"{ratio:.2f}"
        lines.append([method, peers, *counts, *times])
    header = ["", "Peers", "Messages, real", "Simulated", "Seconds, real", "Simulated", "Ratio"]
    yield harness.table(header, lines)
