"""Reads tables of text: CSV, TSV and columns separated by spaces.

`table_format` finds where the numbers are, and this module parses them. The decimal mark is
detected from the numbers. A file that could be read in two ways is refused, with advice on how to
make it unambiguous.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phoenix._runtime.host.free_memory import local_memory_bytes
from phoenix.linalg._files import extra_rows
from phoenix.linalg._files.number_parsing import is_number, parse_number, parse_plain
from phoenix.linalg._files.reader import (
    DenseReader,
    InputFile,
    Line,
    MatrixReader,
    TextLines,
    batches,
)
from phoenix.linalg._files.table_format import (
    PRINTED_NUMBER,
    SAMPLE_LINES,
    SPACES,
    TableFormat,
    detect_format,
    is_word,
    split_cells,
)


def read(file: InputFile, text: TextLines) -> MatrixReader:
    table = detect_format(file, text)
    line_numbers = np.fromiter((number for number, _ in table.rows(text)), int)
    shape = (len(line_numbers), table.width)
    # One peer parses the whole table.
    room = InputFile(file.name, min(file.max_bytes or local_memory_bytes(), local_memory_bytes()))
    room.check_size(shape, float)
    _refuse_ambiguous_commas(file, text, table)
    extra_rows.refuse_before_parsing(text, table, line_numbers)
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
    extra_rows.refuse_sum_row(text, table, array, line_numbers)
    reader = DenseReader(array)
    reader.is_vector = shape[1] == 1 and shape[0] > 1
    reader.is_one_line = shape[0] == 1
    return reader


def _refuse_ambiguous_commas(file: InputFile, text: TextLines, table: TableFormat) -> None:
    """Refuse a table of lines such as `1,05`, whose comma may be a decimal mark."""
    sample = list(itertools.islice(table.rows(text), SAMPLE_LINES))
    if table.delimiter == "," and all(re.fullmatch(r"-?\d+,\d+", line) for _, line in sample):
        for number, line in sample:
            if re.search(r"^-0,|,0\d", line):
                raise file.error(
                    f"{line!r} is ambiguous: two cells, or one with a decimal comma; "
                    "for the latter, put the line 'sep=;' first",
                    number,
                )


def _parse_batch(file: InputFile, table: TableFormat, mark: str, batch: list[Line]) -> NDArray[Any]:
    """Parse lines with NumPy if they are plain enough, and otherwise cell by cell."""
    lines = [line for _, line in batch]
    is_plain = not (table.margin or table.labels)
    if mark == ",":
        is_plain &= table.delimiter != "," and not any("." in line for line in lines)
        lines = [line.replace(",", ".") for line in lines]
    if is_plain:
        block = parse_plain(lines, None if table.delimiter == SPACES else table.delimiter)
        if block is not None and block.shape[1] == table.width:
            return block
    return np.array([_parse_row(file, table, mark, line) for line in batch])


def _parse_row(file: InputFile, table: TableFormat, mark: str, line: Line) -> list[float | complex]:
    number, text = line
    cells = table.cells(text)
    skipped = table.margin + table.labels
    if cells and table.width > 1 and all(is_word(cell) for cell in cells if cell):
        raise file.error(
            f"{text.strip()!r:.40} is not a row of numbers; if it heads a second matrix, save "
            "each matrix in a file of its own, and if it is a note, start it with '#'",
            number,
        )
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
        if not cell and (number, column) == (table.first_line, 1):
            raise file.error(
                "column 1 is empty; if this row is a header of numbers, put a letter before each "
                "of them, and otherwise write 0 if it means zero",
                number,
            )
        if value is None:
            is_first = (number, column) == (table.first_line, 1) and table.header
            advice = (
                "; if this column is an index, empty its name in the header" if is_first else ""
            )
            raise file.error(f"column {column} {_cell_problem(cell, mark)}{advice}", number)
        row.append(value)
    return row


def _cell_problem(cell: str, mark: str) -> str:
    """Say why `cell` is not a number, as the end of an error message."""
    if not cell:
        return "is empty; write 0 if it means zero"
    if is_number(cell):
        return f"holds {cell!r}, but other numbers have {mark!r} as their decimal mark; use one"
    if len(cell.split()) > 1 and all(map(is_number, cell.split())):
        return f"holds {cell!r:.40}; if spaces separate cells too, put the line 'sep= ' first"
    advice = "; write the number alone" if PRINTED_NUMBER.match(cell) else ""
    return f"holds {cell!r:.40}, which is not a number{advice}"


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
        for cell in split_cells(line, delimiter):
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
