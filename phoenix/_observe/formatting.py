"""Formats sizes, durations and tables as plain text for the terminal."""

from collections.abc import Container, Iterable, Sequence

from phoenix._terminal import plain


def show_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def show_seconds(seconds: float) -> str:
    for limit, scale, unit in ((999.5e-6, 1e6, "us"), (0.9995, 1e3, "ms"), (999.5, 1, "s")):
        if seconds < limit:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds / 60:.0f} min"


def show_age(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s ago"
    return f"{seconds / 60:.0f} min ago" if seconds < 7200 else f"{seconds / 3600:.0f} h ago"


def table(rows: Iterable[Sequence[object]], right: Container[int] = ()) -> str:
    """Lay out `rows` as a table. `right` has the indexes of the columns to align to the right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[place]) if place in right else cell.ljust(widths[place])
            for place, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )
