"""Parses numbers in the notations of programs, spreadsheets and people.

These include decimal commas, thousands separators, Fortran exponents and complex numbers.
"""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_REAL = r"(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity|nan)"
_NUMBER = re.compile(rf"[+-]?{_REAL}", re.ASCII)
_COMPLEX = re.compile(
    rf"(\()?((?:[+-]?{_REAL} *(?=[+-]))?[+-]? *{_REAL})(?:[ij]|im)(?(1)\))", re.ASCII
)
# Fortran writes 1.0E+100 as 1.0+100, dropping the letter to make room for the third digit.
_BARE_EXPONENT = re.compile(r"([+-]?\d*\.\d+)([+-]\d{3})", re.ASCII)
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])d(?=[+-]?\d)")
_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other} '])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?")
    for mark, other in _OTHER_MARK.items()
}
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '")
_TYPOGRAPHY |= {code + 0xFEE0: code for code in range(ord("!"), ord("~"))}  # full-width forms


def parse_number(cell: str, decimal_mark: str = ".") -> float | complex | None:
    """Parse `cell` with this decimal mark. Return None if it is not a number."""
    text = (cell if cell.isascii() else cell.translate(_TYPOGRAPHY)).strip().lower()
    if decimal_mark == "." and _NUMBER.fullmatch(text):
        return float(text)
    if grouped := _GROUPED[decimal_mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    if _OTHER_MARK[decimal_mark] in text:
        return None
    text = _FORTRAN_EXPONENT.sub("e", text.replace(",", "."))
    if _NUMBER.fullmatch(text):
        return float(text)
    if match := _BARE_EXPONENT.fullmatch(text):
        return float(f"{match[1]}e{match[2]}")
    if match := _COMPLEX.fullmatch(text):
        return complex(match[2].replace(" ", "") + "j")
    return None


def is_number(cell: str) -> bool:
    """Whether `cell` is a number under either decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def parse_plain(lines: Iterable[str], delimiter: str | None) -> NDArray[np.float64] | None:
    """Parse rows of ordinary real numbers quickly with NumPy. Return None if that fails."""
    try:
        return np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
