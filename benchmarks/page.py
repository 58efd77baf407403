"""Turns the results of a benchmark into tables and plots, and writes them into docs/figures.md.

Each benchmark is a "part" with a name. Its figures lie between `<!-- NAME -->` and `<!-- end -->`
in the page, and a run of that part replaces them. No run touches the prose around them. The page is
the only place where figures are kept, but a part may also write a summary of them into the README.
"""

import re
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import harness
from harness import NotRun, Results, Samples, short, table

HEADLINE = "targets"
COLUMNS = ["Figure", "Phoenix", "Against", "Its figure", "Ratio", "Target", "Reached"]

Value = Samples | NotRun | float | str | None


@dataclass(frozen=True)
class Target:
    """A bound on Phoenix's figure divided by the rival's, or on Phoenix's if there is no rival."""

    words: str
    holds: Callable[[float], bool]
    is_inverse: bool = False


def at_most(bound: float) -> Target:
    return Target(f"at most {bound:g}", lambda ratio: ratio <= bound)


def at_least(bound: float) -> Target:
    return Target(f"at least {bound:g}", lambda ratio: ratio >= bound)


def times_faster(bound: float) -> Target:
    """A target for times, whose ratio is the rival's time divided by Phoenix's."""
    return Target(f"at least {bound:g}x faster", lambda ratio: ratio >= bound, is_inverse=True)


@dataclass(frozen=True)
class Check:
    """A target that is passed or failed, with no number to compare."""

    words: str
    passed: bool


@dataclass(frozen=True)
class Row:
    """One of Phoenix's figures, with a rival's figure and a target if it has them."""

    figure: str
    ours: Value
    rival: str = ""
    theirs: Value = None
    target: Target | Check | None = None
    headline: bool = False  # it goes in the table that opens the page, and not in its section

    def cells(self) -> list[object]:
        shown = [_shown(self.ours), self.rival, _shown(self.theirs)]
        words = self.target.words if self.target else ""
        verdict = self._verdict() if self._was_run() else "not run"
        return [self.figure, *shown, self.ratio(), words, verdict]

    def ratio(self) -> str:
        """The median of the rounds' ratios, or nothing if there are not two figures to compare."""
        if self.theirs is None or not self._was_run():
            return ""
        return _ratio(statistics.median(self._by_round()))

    def _was_run(self) -> bool:
        return not (isinstance(self.ours, NotRun) or isinstance(self.theirs, NotRun))

    def _by_round(self) -> list[float]:
        """The value that a target bounds, for each round.

        A machine's speed drifts, so each of Phoenix's runs is compared only with the rival's run in
        the same round.
        """
        sides = [self.ours, 1.0 if self.theirs is None else self.theirs]
        if isinstance(self.target, Target) and self.target.is_inverse:
            sides.reverse()
        rounds = min((len(each.values) for each in sides if isinstance(each, Samples)), default=1)
        above, below = (
            each.values if isinstance(each, Samples) else [each] * rounds for each in sides
        )
        return [above[index] / below[index] for index in range(rounds)]

    def _verdict(self) -> str:
        """Whether the median meets the target, and how many rounds agree if some do not."""
        if self.target is None:
            return ""
        if isinstance(self.target, Check):
            return "yes" if self.target.passed else "**no**"
        values = self._by_round()
        is_reached = self.target.holds(statistics.median(values))
        agreeing = sum(self.target.holds(value) == is_reached for value in values)
        doubt = "" if agreeing == len(values) else f", in {agreeing} of {len(values)} rounds"
        return ("yes" if is_reached else "**no**") + doubt


def _ratio(value: float) -> str:
    return f"{value:.2f}x" if 0.1 <= value < 10 else f"{short(value)}x"


def _shown(value: Value) -> object:
    return "" if value is None else short(value) if isinstance(value, int | float) else value


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    svg: str


@dataclass(frozen=True)
class Grid:
    """A table with a line for each contender and a column for each figure."""

    results: Results

    def markdown(self, rows: Sequence[Row]) -> str:
        """Leaves out the measurements that `rows` show, so that the page gives each only once."""
        shown = {id(value) for row in rows for value in (row.ours, row.theirs)}
        columns = [
            {name: value for name, value in by_name.items() if id(value) not in shown}
            for by_name in self.results.values()
        ]
        lines = []
        for name in dict.fromkeys(name for column in columns for name in column):
            cells = [column.get(name, "") for column in columns]
            if isinstance(cells[0], NotRun):
                cells[1:] = [""] * len(cells[1:])
            lines.append([name, *cells])
        return table(["Other settings", *self.results], lines)


@dataclass(frozen=True)
class Summary:
    """Markdown for the README, which has the same two marks as the page for such a part."""

    markdown: str


# A part yields these. A string is Markdown.
Block = str | Row | Grid | Plot | Summary


def versus(
    results: Results, figure: str, rival: str, target: Target | None = None, headline: bool = False
) -> Row:
    """A row that compares the first contender, which is Phoenix, with `rival`."""
    ours = next(iter(results[figure].values()))
    return Row(figure, ours, rival, results[figure][rival], target, headline)


def against_mpi4py(
    results: Results,
    targets: Mapping[str, tuple[Target | None, Target | None]],
    headlines: Collection[str],
) -> Iterator[Row]:
    """The rows for the contenders of `harness.on_every_transport`.

    Each figure has a target for both sides' defaults, and one for both on TCP. The first of those
    comparisons opens the page, if the figure is among the `headlines`.
    """
    shared, tcp = harness.MPI_SHARED, harness.MPI_TCP
    for figure, (target, _) in targets.items():
        yield versus(results, figure, shared, target, headline=figure in headlines)
    for figure, (_, target) in targets.items():
        by_name = results[figure]
        yield Row(f"On TCP: {figure}", by_name[harness.PHOENIX_TCP], tcp, by_name[tcp], target)
    for figure in targets:
        by_name = results[figure]
        for rival in shared, tcp:
            ours = by_name[harness.PHOENIX_PURE]
            yield Row(f"Pure Python: {figure}", ours, rival, by_name[rival])


def grid(results: Results, figures: Sequence[str] | None = None) -> Grid:
    """A table of the given figures, or of all of them, for every contender."""
    return Grid({figure: results[figure] for figure in figures or results})


def _lines_of(rows: Iterable[Row]) -> list[list[object]]:
    """The cells of each row. A figure that has several rivals is shown only beside the first."""
    lines: list[list[object]] = []
    for _, same in groupby((row.cells() for row in rows), lambda cells: cells[:2]):
        first, *others = same
        lines += [first, *(["", "", *cells[2:]] for cells in others)]
    return lines


def _table_of(rows: Iterable[Row]) -> str:
    """A Markdown table of the rows, without the columns that none of them uses."""
    lines = _lines_of(rows)
    used = [index for index in range(len(COLUMNS)) if any(line[index] != "" for line in lines)]
    return table([COLUMNS[i] for i in used], [[line[i] for i in used] for line in lines])


class Page:
    """The Markdown file that holds the figures."""

    def __init__(self, path: Path, readme: Path | None = None) -> None:
        self.path, self._readme = path, readme

    def put(self, name: str, blocks: Sequence[Block], stamp: str) -> str:
        """Replaces a part's figures in its section and in the opening table, and returns them."""
        text = self.path.read_text()  # only now, so that prose may be edited during a run
        summaries = [each.markdown for each in blocks if isinstance(each, Summary)]
        self._summarise(name, summaries)
        blocks = [each for each in blocks if not isinstance(each, Summary)]
        rows = [each for each in blocks if isinstance(each, Row)]
        headline = [row for row in rows if row.headline]
        pieces = []
        for kind, group in groupby((each for each in blocks if each not in headline), type):
            if kind is Row:
                pieces.append(_table_of(group))
            else:
                pieces += (self._placed(each, rows) for each in group)
        section = "\n\n".join([*pieces, f"<sub>{stamp}</sub>"])
        text = _replace(text, name, section)
        self.path.write_text(_replace(text, HEADLINE, _headline(text, name, headline)))
        return f"{_table_of(headline)}\n\n{section}" if headline else section

    def _summarise(self, name: str, summaries: Sequence[str]) -> None:
        """Replaces the part's summary in the README, if it has one. A failed part leaves none."""
        if self._readme and f"<!-- {name} -->" in (text := self._readme.read_text()):
            content = "\n\n".join(summaries) or "These figures were not measured."
            self._readme.write_text(_replace(text, name, content))

    def _placed(self, block: str | Grid | Plot, rows: Sequence[Row]) -> str:
        """The Markdown for a block. A plot is saved in a folder beside the page, and linked."""
        if isinstance(block, str):
            return block
        if isinstance(block, Grid):
            return block.markdown(rows)
        file = self.path.with_suffix("") / f"{block.name}.svg"
        file.parent.mkdir(exist_ok=True)
        file.write_text(block.svg)
        return f"![{block.caption}]({file.relative_to(self.path.parent)})"


def _find(text: str, name: str) -> re.Match[str]:
    found = re.search(rf"<!-- {re.escape(name)} -->\n(.*?)<!-- end -->", text, re.DOTALL)
    if found is None:
        raise LookupError(f"the page needs the lines <!-- {name} --> and <!-- end -->")
    return found


def _replace(text: str, name: str, content: str) -> str:
    start, end = _find(text, name).span(1)
    return f"{text[:start]}\n{content}\n\n{text[end:]}"


def _headline(text: str, name: str, rows: Sequence[Row]) -> str:
    """The table that opens the page, with the lines of the part `name` replaced by `rows`.

    Each line begins with a link that names its part. Lines follow the order of the sections.
    """

    def part_of(line: str) -> str:
        return line[len("| [") : line.index("]")]

    heading = re.findall(r"^#+ (.*)", text[: _find(text, name).start()], re.MULTILINE)[-1]
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    new = table(["Part", *COLUMNS], ([f"[{name}](#{anchor})", *line] for line in _lines_of(rows)))
    header, rule, *lines = new.splitlines()
    old = [line for line in _find(text, HEADLINE)[1].splitlines() if line.startswith("| [")]
    lines += [line for line in old if part_of(line) != name]
    lines.sort(key=lambda line: text.find(f"<!-- {part_of(line)} -->"))
    stamps = "".join(_find(text, part_of(line))[1] for line in lines)
    machines = dict.fromkeys(re.findall(r"<sub>.*? on (.*?Python [\w.]*\w)", stamps))
    where = ["", f"Measured on {'; and on '.join(machines)}."] if machines else []
    return "\n".join([header, rule, *lines, *where])
