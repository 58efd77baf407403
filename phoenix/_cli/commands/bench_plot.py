"""Draws the report of `phoenix bench --plot`. It needs matplotlib, from the `plot` extra."""

from collections import defaultdict
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from phoenix._cli.commands.bench_report import Row
from phoenix.errors import PhoenixError, UsageError

_COLUMNS = 3


def check_path(path: Path) -> None:
    """Refuse a path that cannot be drawn to, so that the user learns it before the measuring."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"cannot draw {path}; end its name with .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise UsageError(f"cannot draw {path}, as there is no folder {path.parent}")


def draw(report: Row, path: Path) -> None:
    """Plot measured and predicted times against size, with one panel for each collective."""
    panels: dict[str, dict[str, list[tuple[int, float, float]]]] = defaultdict(dict)
    panels["one message"]["one way"] = [
        (row["bytes"], row["latency_s"], row["predicted_s"]) for row in report["messages"]
    ]
    for row in report["collectives"]:
        if row["bytes"]:
            curve = panels[row["collective"]].setdefault(row["algorithm"], [])
            curve.append((row["bytes"], row["measured_s"], row["loggp_s"]))

    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(1 + 4.5 * columns, 0.5 + 3.5 * rows), layout="constrained")
    figure.suptitle(
        f"{report['ranks']} ranks on {report['peers']} peers: dots are measured, lines are LogGP"
    )
    for index, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=title)
        for name, points in curves.items():
            sizes, measured, predicted = zip(*points, strict=True)
            [dots] = axes.loglog(sizes, measured, "kx" if name == "auto" else ".", label=name)
            axes.loglog(sizes, predicted, color=dots.get_color(), linewidth=0.8)
        axes.set(xlabel="bytes", ylabel="seconds")
        axes.legend(fontsize="small")
    try:
        figure.savefig(path)
    except OSError as error:
        raise PhoenixError(f"cannot write {path}: {error.strerror}") from None
