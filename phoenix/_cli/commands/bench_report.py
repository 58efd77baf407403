"""Fits the cost model to the measurements of `phoenix bench`, and formats the report.

The report shows each measured time beside what the Hockney and LogGP models predict for it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from phoenix import _limits
from phoenix._comm.collectives import ALGORITHMS
from phoenix._comm.collectives.cost_model import VARIABLE, CostModel, NetworkModel, network
from phoenix._comm.collectives.selection import AUTO

Row: TypeAlias = dict[str, Any]


def fit(measured: Row) -> CostModel:
    """Estimate the parameters of the cost model from the measured times of messages."""
    message, byte = _fit_line(measured["messages"])
    swap, swap_byte = _fit_line(measured["messages"], "swap_s")
    local, copy = _fit_line(measured["local"])
    smallest = measured["messages"][0]
    # A message costs the latency plus the overhead at each end. On loopback, a send also does the
    # receiver's share of the kernel's work and can take more than half of the total, so the
    # overhead is capped to keep the latency from going negative.
    overhead = min(smallest["send_s"], message / 2)
    return CostModel(
        latency=message - 2 * overhead,
        overhead=overhead,
        gap=smallest["gap_s"],
        byte=byte,
        combine=measured["combine_s_per_byte"],
        swap=max(swap - message, 0),
        swap_byte=max(swap_byte - byte, 0),
        local=local,
        copy=copy,
    )


def _fit_line(rows: list[Row], time: str = "latency_s") -> tuple[float, float]:
    """Fit time against bytes by weighted least squares, and return the intercept and slope.

    The weights minimise relative errors, so that the largest sizes do not drown out the smallest.
    """
    nbytes, seconds = np.array([(row["bytes"], row[time]) for row in rows], float).T
    slope, intercept = np.polyfit(nbytes, seconds, 1, w=1 / seconds)
    return max(float(intercept), 0.0), max(float(slope), 0.0)


def build(measured: Row, other_peers: Sequence[int]) -> Row:
    """Return the measurements together with the fitted model and its predictions.

    `other_peers` lists further job sizes to predict for. A report can be passed in again as the
    measurements, which is how --load works, and comes out the same.
    """
    model = fit(measured)
    ranks, peers = measured["ranks"], min(measured["peers"], measured["ranks"])
    fitted, planned = NetworkModel(peers, model), network(peers, measured["auto_prices"])
    collectives = []
    for row in measured["collectives"]:
        nbytes = row["bytes"]
        ran = ALGORITHMS[row["collective"]].choose(row["algorithm"], ranks, nbytes, planned)
        hockney, loggp = (ran.seconds(ranks, nbytes, fitted, each) for each in (True, False))
        collectives.append(row | {"ran": ran.name, "hockney_s": hockney, "loggp_s": loggp})
    points = dict.fromkeys((row["collective"], row["bytes"]) for row in collectives)
    return measured | {
        "model": asdict(model),
        "prices": str(model),
        "messages": [
            row | {"predicted_s": model.message + row["bytes"] * model.byte}
            for row in measured["messages"]
        ],
        "collectives": collectives,
        "predictions": [
            _prediction(*point, NetworkModel(count, model))
            for point in points
            for count in other_peers
        ],
    }


def _prediction(collective: str, nbytes: int, plan: NetworkModel) -> Row:
    """Return the algorithm that `auto` would choose on `plan`, and its predicted times."""
    best = ALGORITHMS[collective].choose(AUTO, plan.peers, nbytes, plan)
    return {
        "collective": collective,
        "bytes": nbytes,
        "peers": plan.peers,
        "algorithm": best.name,
        "hockney_s": best.seconds(plan.peers, nbytes, plan, hockney=True),
        "loggp_s": best.seconds(plan.peers, nbytes, plan),
    }


def as_text(report: Row) -> str:
    """Format a report from `build` as tables for a terminal."""
    sections = [_messages(report), _model(CostModel(**report["model"]))]
    for name, rows in groupby(report["collectives"], lambda row: row["collective"]):
        sections.append(_collective(f"{name} on {report['ranks']} ranks", rows))
    if report["predictions"]:
        sections.append(_predictions(report["predictions"]))
    sections.append(
        f"To have `auto` choose by these prices, start a job with\n  {VARIABLE}={report['prices']}"
    )
    return "\n\n".join(sections)


def _messages(report: Row) -> str:
    hosts = "one host" if report["hosts"] == 1 else f"{report['hosts']} hosts"
    return _table(
        f"Messages between the first and last of {report['peers']} peers, on {hosts}",
        ("size", "one way", "predicted", "both ways", "MB/s", "messages/s"),
        [
            (
                _bytes(row["bytes"]),
                _time(row["latency_s"]),
                _time(row["predicted_s"]),
                _time(row["swap_s"]),
                f"{row['bytes'] / row['gap_s'] / 1e6:,.1f}",
                f"{1 / row['gap_s']:,.0f}",
            )
            for row in report["messages"]
        ],
    )


def _model(model: CostModel) -> str:
    byte = f"{model.byte * 1e9:.3g} ns"
    return (
        "Fitted model\n"
        f"  Hockney        a = {_time(model.message)}, b = {byte}\n"
        f"  LogGP          L = {_time(model.latency)}, o = {_time(model.overhead)}, "
        f"g = {_time(model.gap)}, G = {byte}\n"
        f"  both ways      {_time(model.swap)} more, and {model.swap_byte * 1e9:.3g} ns a byte\n"
        f"  combining      y = {model.combine * 1e9:.3g} ns a byte\n"
        f"  within a peer  {_time(model.local)} a message, {model.copy * 1e9:.3g} ns a byte"
    )


def _collective(title: str, rows: Iterable[Row]) -> str:
    lines = [
        (
            _bytes(row["bytes"]) if row["algorithm"] == AUTO else "",
            f"auto: {row['ran']}" if row["algorithm"] == AUTO else row["algorithm"],
            *(_time(row[key]) for key in ("measured_s", "hockney_s", "loggp_s")),
        )
        for row in rows
    ]
    return _table(title, ("size", "algorithm", "measured", "Hockney", "LogGP"), lines)


def _predictions(rows: list[Row]) -> str:
    return _table(
        "Predicted, not measured: one rank a peer, on a network without contention",
        ("collective", "size", "peers", "algorithm", "Hockney", "LogGP"),
        [
            (
                *(row["collective"], _bytes(row["bytes"]), str(row["peers"]), row["algorithm"]),
                *(_time(row["hockney_s"]), _time(row["loggp_s"])),
            )
            for row in rows
        ],
    )


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  " + "  ".join(map(str.rjust, row, widths)) for row in (header, *rows)]
    return "\n".join([title, *lines])


def _bytes(count: int) -> str:
    for unit, name in (_limits.MIB, "MiB"), (_limits.KIB, "KiB"):
        if count >= unit:
            return f"{count / unit:.4g} {name}"
    return f"{count} B"


def _time(seconds: float) -> str:
    for unit, name in (1, "s"), (1e-3, "ms"):
        if seconds >= unit:
            return f"{seconds / unit:,.2f} {name}"
    return f"{seconds * 1e6:.1f} us"
