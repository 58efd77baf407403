"""Reads tables of text: CSV, TSV and columns separated by spaces.

The format is detected from the first lines: the delimiter, any title and header rows, and any
column of row labels. The decimal mark is detected from the numbers. A file that could be read in
two ways is refused, with advice on how to make it unambiguous.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phoenix.linalg._files.number_parsing import is_number, parse_number, parse_plain
from phoenix.linalg._files.reader import (
    DenseReader,
    InputFile,
    Line,
    MatrixReader,
    TextLines,
    batches,
    local_memory_bytes,
)

_SAMPLE_LINES = 40
# The ways in which spreadsheets and statistics packages write a missing value.
_MISSING = re.compile(r"n/?a|null|none|missing|[-?.]+|#[#A-Z/0]+[!?]?", re.I)
_STARTS_AS_NUMBER = re.compile(r"\W*\d")
# Numbers that a program printed by mistake in its own notation, such as np.float64(1.0),
# Decimal('1'), b'1', -nan(ind) or 1.#INF.
_PRINTED_NUMBER = re.compile(
    r"\W*(?:(?:np|numpy)\.(?:\w+\(|true_|false_)"
    r"|(?:\w+\.)*"
    r"(?:(?:u?int|float|complex)\d*|double|decimal|fraction|rational|mp[fc]|array|tensor)"
    r"\(\W*(?:\d|nan|inf)|b'[-+.]*\d|nan\(|1\.#)",
    re.I,
)
# A number with a unit, such as 1.5kg or 10 mm, or a call such as f(0.5). One of these may be a
# heading, but a whole column of them is more likely data than labels.
_QUANTITY = re.compile(
    r"\W*\d+(?:[.,]\d+)?(?:e[+-]?\d+)? ?(?!(?:st|nd|rd|th)$)[^\W\d_]+(?:/\w+)?"
    r"|[\w.]+\(\W*\d+\.\d*\W*\)",
    re.I,
)

_SPACES = " "

_DECLARATION = re.compile(r'"?sep=([;,\t| ])"?[;,\s]*', re.I)
# A spreadsheet's #N/A or #DIV/0! is a missing value, not a comment.
_COMMENT = re.compile(r"\s*(%|//|```|#(?!#+[,;\t]|N/?[AV]\b|[A-Z/0]+[!?]))")
_EMPTY = re.compile(r'[\s,;|"]*')
_QUOTED = re.compile(r'"[^"]*"')


def _is_word(cell: str) -> bool:
    """Whether `cell` is a name, rather than a number that is mistyped or missing."""
    if not cell or _MISSING.fullmatch(cell) or _PRINTED_NUMBER.match(cell) or is_number(cell):
        return False
    return not _STARTS_AS_NUMBER.match(cell) or re.search(r"[^\W\d]{2}|\d x \d", cell) is not None


def _trimmed(cells: list[str]) -> list[str]:
    """Remove the empty cells that spreadsheets leave at the end of a row."""
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _counts_up(cells: list[str]) -> bool:
    """Whether the cells are consecutive integers from 0 or from 1."""
    return any(cells == [str(first + i) for i in range(len(cells))] for first in (0, 1))


@dataclass(frozen=True)
class _TableFormat:
    """Where the numbers are in a table, and what separates them."""

    delimiter: str
    first_line: int
    margin: int  # the number of empty columns at the left
    has_labels: bool  # whether the column after the margin holds row labels
    width: int  # the number of columns of numbers

    def rows(self, text: TextLines) -> Iterator[Line]:
        return (line for line in _content_lines(text) if line[0] >= self.first_line)


def _is_heading(cells: list[str], width: int) -> bool:
    """Whether a row above the data is a title or header, rather than data with a mistake in it."""
    filled = [cell for cell in cells if cell]
    if all(map(_is_word, filled)):
        return True
    # A title may mention numbers, but does not start with one, or have a row's shape or ending.
    if not _is_word(filled[0]) or len(cells) == width:
        return False
    if width == 1:
        return cells[-1].isdigit() or not is_number(cells[-1])
    return not all(map(is_number, cells[1 - width :]))


def _has_labels(header: list[str], rows: list[list[str]], margin: int, is_quoted: bool) -> bool:
    """Whether the first column after the margin holds row labels rather than data."""
    firsts = [cells[margin] if len(cells) > margin else "" for cells in rows]
    if len(rows[0]) < margin + 2:
        return False
    if all(map(_is_word, firsts)):
        return not all(map(_QUANTITY.fullmatch, firsts))
    # pandas and R number the rows, and name every column but that one.
    names = sum(map(bool, header))
    has_empty_corner = len(header) == len(rows[0]) and not header[margin]
    is_unnamed = names == len(rows[0]) - margin - 1 and (has_empty_corner or is_quoted)
    return is_unnamed and _counts_up(firsts)


def _detect_format(file: InputFile, text: TextLines) -> _TableFormat:
    """Work out the table's format from a sample of its first lines."""
    sample = list(itertools.islice(_content_lines(text), _SAMPLE_LINES))
    if not sample:
        raise file.error("the file holds no numbers")
    delimiter = _find_delimiter(text, sample)
    rows = [_trimmed(_split_cells(line, delimiter)) for _, line in sample]
    start = next((i for i, cells in enumerate(rows) if not _is_heading(cells, len(rows[-1]))), None)
    if start is None:
        number, line = sample[-1]
        raise file.error(f"expected a row of numbers, not {line.strip()!r:.60}", number)
    margin = min(next((i for i, cell in enumerate(cells) if cell), 0) for cells in rows[start:])

    # pandas numbers the columns too, after an empty corner.
    top, below = rows[start], rows[start + 1 :]
    is_numbered = below and not top[margin] and _counts_up(top[margin + 1 :])
    if is_numbered and _has_labels(top, below, margin, is_quoted=False):
        start += 1
    header = rows[start - 1] if start else []
    first_line, first_row = sample[start]
    has_labels = _has_labels(header, rows[start:], margin, first_row.lstrip().startswith('"'))
    if len(rows[start]) < len(header) == len(_split_cells(first_row, delimiter)):
        raise file.error(f"column {len(header)} {_cell_problem('', '.')}", first_line)
    width = len(rows[start]) - margin - has_labels
    return _TableFormat(delimiter, first_line, margin, has_labels, width)


def read(file: InputFile, text: TextLines) -> MatrixReader:
    table = _detect_format(file, text)
    shape = (sum(1 for _ in table.rows(text)), table.width)
    # One peer parses the whole table.
    room = InputFile(file.name, min(file.max_bytes or local_memory_bytes(), local_memory_bytes()))
    room.check_size(shape, float)
    _refuse_ambiguous(file, text, table, shape)
    mark = _find_decimal_mark(file, table.rows(text), table.delimiter)
    array: NDArray[Any] = np.empty(shape)
    done = 0
    for batch in batches(table.rows(text)):
        block = _parse_batch(file, table, mark, batch)
        if block.dtype.kind == "c" and array.dtype.kind != "c":
            room.check_size(shape, complex)
            array = np.concatenate([array[:done], np.empty((shape[0] - done, shape[1]), complex)])
        array[done : done + len(block)] = block
        done += len(block)
    reader = DenseReader(array)
    reader.is_vector = shape[1] == 1 and shape[0] > 1
    reader.is_one_line = shape[0] == 1
    return reader


def _refuse_ambiguous(
    file: InputFile, text: TextLines, table: _TableFormat, shape: tuple[int, int]
) -> None:
    """Refuse a table that would parse, but may well mean something else.

    There are two cases: lines such as `1,05`, whose comma may be a decimal mark, and a first row
    such as `0,1,2` above an otherwise square matrix, which may number the columns.
    """
    sample = list(itertools.islice(table.rows(text), _SAMPLE_LINES))
    if table.delimiter == "," and all(re.fullmatch(r"-?\d+,\d+", line) for _, line in sample):
        for number, line in sample:
            if re.search(r"^-0,|,0\d", line):
                raise file.error(
                    f"{line!r} is ambiguous: two cells, or one with a decimal comma; "
                    "for the latter, put the line 'sep=;' first",
                    number,
                )
    if shape[0] == shape[1] + 1 > 2:
        skipped = table.margin + table.has_labels
        top, below = (
            _trimmed(_split_cells(line, table.delimiter))[skipped:] for _, line in sample[:2]
        )
        is_numbering = _counts_up(top) and (top[0] == "0" or len(top) > 2)
        if is_numbering and all(re.search("[.,]", cell) for cell in below):
            raise file.error(
                "this row is ambiguous: it could be data, or the columns' numbers; "
                "delete it, or if it is data, give one of its numbers a decimal mark",
                table.first_line,
            )


def _parse_batch(
    file: InputFile, table: _TableFormat, mark: str, batch: list[Line]
) -> NDArray[Any]:
    """Parse lines with NumPy if they are plain enough, and otherwise cell by cell."""
    lines = [line for _, line in batch]
    is_plain = not (table.margin or table.has_labels)
    if mark == ",":
        is_plain &= table.delimiter != "," and not any("." in line for line in lines)
        lines = [line.replace(",", ".") for line in lines]
    if is_plain:
        block = parse_plain(lines, None if table.delimiter == _SPACES else table.delimiter)
        if block is not None and block.shape[1] == table.width:
            return block
    return np.array([_parse_row(file, table, mark, line) for line in batch])


def _parse_row(
    file: InputFile, table: _TableFormat, mark: str, line: Line
) -> list[float | complex]:
    number, text = line
    cells = _trimmed(_split_cells(re.sub(r"\s[#%] .*", "", text), table.delimiter))
    skipped = table.margin + table.has_labels
    if len(cells) != skipped + table.width or any(cells[: table.margin]):
        found = len(cells) - skipped + sum(map(bool, cells[: table.margin]))
        could_be_decimals = table.delimiter == "," and {found, table.width} == {1, 2}
        raise file.error(
            f"the rows are ragged: {max(found, 0)} cells here ({text.strip()!r:.40}), "
            f"but {table.width} on line {table.first_line}"
            + "; if the commas mark decimals, put the line 'sep=;' first"
            * could_be_decimals,
            number,
        )
    row = []
    for column, cell in enumerate(cells[skipped:], skipped + 1):
        value = parse_number(cell, mark)
        if value is None:
            raise file.error(f"column {column} {_cell_problem(cell, mark)}", number)
        row.append(value)
    return row


def _cell_problem(cell: str, mark: str) -> str:
    """Say why `cell` is not a number, as the end of an error message."""
    if not cell:
        return "is empty; write 0 if it means zero"
    if is_number(cell):
        return f"holds {cell!r}, but other numbers have {mark!r} as their decimal mark; use one"
    advice = "; write the number alone" if _PRINTED_NUMBER.match(cell) else ""
    return f"holds {cell!r:.40}, which is not a number{advice}"


def _content_lines(text: TextLines) -> Iterator[Line]:
    """Yield the lines that hold data or headings, skipping comments and rows of empty cells."""
    for number, line in text:
        if line == '""':  # how CSV writes a missing value that is alone in its row
            raise text.file.error("column 1 is empty; write 0 if it means zero", number)
        if not (_COMMENT.match(line) or _EMPTY.fullmatch(line) or _DECLARATION.fullmatch(line)):
            yield number, line


def _split_cells(line: str, delimiter: str) -> list[str]:
    """Split a line into stripped cells, respecting CSV quotes."""
    if '"' in line:
        spaced = line.strip().replace("\t", " ") if delimiter == _SPACES else line
        try:
            cells = next(csv.reader([spaced], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:  # a quote left open on a long line
            cells = spaced.split(delimiter)
    elif delimiter == _SPACES:
        return line.split()
    else:
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def _find_delimiter(text: TextLines, sample: list[Line]) -> str:
    """Return the delimiter that a `sep=` line names, or else the one that finds most numbers."""
    if declared := _DECLARATION.fullmatch(next(iter(text))[1]):
        return declared[1]

    def numbers_found(delimiter: str) -> int:
        return sum(sum(map(is_number, _split_cells(line, delimiter))) for line in heads)

    heads = [line[:2000] for _, line in sample]
    rows = [_QUOTED.sub("0", line) for line in heads if re.search(r"\d", line)] or heads
    # Unlike commas and spaces, these two never occur inside a number.
    for delimiter in ";|":
        if 2 * sum(delimiter in row for row in rows) > len(rows):
            return delimiter
    if 2 * sum("\t" in row for row in rows) > len(rows) and not re.search(r",\s", rows[-1]):
        return max(("\t", _SPACES), key=numbers_found)
    words = rows[-1].split()
    if len(words) > 1 and all(is_number(word) and not word.endswith(",") for word in words[:200]):
        return _SPACES
    return max((",", _SPACES), key=numbers_found)


def _find_decimal_mark(file: InputFile, rows: Iterable[Line], delimiter: str) -> str:
    """Return the decimal mark of the first number that can be read in only one way.

    If there is no such number, the mark that is usual with this delimiter is assumed. The file is
    refused instead if it has a number such as `1,234` that contains the other mark.
    """
    usual = "," if delimiter == ";" else "."
    unusual = "." if delimiter == ";" else ","
    ambiguous = None
    for number, line in rows:
        has_inner_comma = "," in line and (delimiter != "," or '"' in line)
        if "." not in line and not has_inner_comma:
            continue
        for cell in _split_cells(line, delimiter):
            if "." in cell or "," in cell:
                readings = [mark for mark in ".," if parse_number(cell, mark) is not None]
                if len(readings) == 1:
                    return readings[0]
                if readings and unusual in cell and ambiguous is None:
                    ambiguous = number, cell
    if ambiguous is not None:
        number, cell = ambiguous
        raise file.error(
            f"{cell!r} is ambiguous: it could be {parse_number(cell, '.'):g} or "
            f"{parse_number(cell, ','):g}; remove the thousands separators, or write {cell}0",
            number,
        )
    return usual
