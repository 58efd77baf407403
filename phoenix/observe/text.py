"""Words and figures for people. What comes from a program must not drive their terminal."""

from collections.abc import Container, Iterable, Sequence


def plain(text: object, *, lines: bool = False) -> str:
    """`text` with control characters spelt out. With `lines`, newlines and tabs stay."""
    words = str(text)
    if words.isprintable():
        return words
    kept = "\n\t" if lines else ""
    return "".join(
        letter if letter in kept or not _is_control(letter) else ascii(letter)[1:-1]
        for letter in words
    )


def _is_control(letter: str) -> bool:
    # C0 and C1; line separators and what reorders a line; halves of characters, from file names.
    spans = ("\0\x1f", "\x7f\x9f", "\u2028\u202e", "\u2066\u2069", "\ud800\udfff")
    return any(span[0] <= letter <= span[1] for span in spans)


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
    """Aligned columns of plain text. Those numbered in `right` are flush right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[place]) if place in right else cell.ljust(widths[place])
            for place, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )
