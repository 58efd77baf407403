import gzip
import os
import random
import threading

import numpy as np
import pytest

from phoenix import _limits
from phoenix.linalg._files import MatrixFileError, open_matrix, read_array

CLEAN = "1.5,-2,1234.5\n0.25,4,5e-07\n"
EXPECTED = [[1.5, -2, 1234.5], [0.25, 4, 5e-07]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SPACED = CLEAN.replace(",", " ")


@pytest.fixture(params=[1, _limits.TEXT_BATCH_BYTES], ids=["many batches", "one batch"])
def read(tmp_path, monkeypatch, request):
    monkeypatch.setattr(_limits, "TEXT_BATCH_BYTES", request.param)

    def read(content):
        path = tmp_path / "a.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_array(path)

    return read


def prefixed(text, *prefixes):
    return "".join(map("{}{}\n".format, prefixes, text.splitlines()))


ORDINARY = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "windows-1252 header": ("Größe;b;c\n" + GERMAN).encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "quoted decimal commas": '"1,5",-2,"1234,5"\n"0,25",4,5e-07\n',
    "semicolons and points": CLEAN.replace(",", ";"),
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "declared separator": "sep=;\n" + GERMAN,
    "aligned": prefixed(SPACED.replace(" ", "    "), "  ", " "),
    "tabs among spaces": SPACED.replace(" -", "\t-").replace(" 5", "\t5"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "empty rows": ",,\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "empty left column": prefixed(CLEAN, ",", ","),
    "header": "a,b c,x1\n" + CLEAN,
    "title and header": "Stiffness, run 7,,\n\na,b,c\n" + CLEAN,
    "title with numbers": "The matrix of 2 rows\n" + SPACED,
    "comments": "# a b c\n" + SPACED + "% the end\n",
    "typographic minus": CLEAN.replace("-2", "\u22122"),
    "fortran": SPACED.replace("5e-07", "0.5D-06"),
    "row names": prefixed("a,b,c\n" + CLEAN, "name,", "first,", "second,"),
    "pandas": prefixed("0,1,2\n" + CLEAN, ",", "0,", "1,"),
    "r csv": prefixed('"V1","V2","V3"\n' + CLEAN, '"",', '"1",', '"2",'),
    "r table": prefixed('"V1" "V2" "V3"\n' + SPACED, "", '"1" ', '"2" '),
}


@pytest.mark.parametrize("variant", ORDINARY)
def test_an_ordinary_file_gives_the_same_matrix_as_a_clean_one(read, variant):
    assert read(ORDINARY[variant]).tolist() == EXPECTED


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,2\n3,4\n5,6", [[1, 2], [3, 4], [5, 6]]),
        ("0,1\n2,3\n4,5", [[0, 1], [2, 3], [4, 5]]),
        ("1,200\n3,400", [[1, 200], [3, 400]]),
        ("1 200\n3 400", [[1, 200], [3, 400]]),
        ("Two words\n1 2 3\n2 4 5", [[1, 2, 3], [2, 4, 5]]),
        ("1,250;2\n3;4", [[1.25, 2], [3, 4]]),
        ("1.250;2\n3;4,5", [[1250, 2], [3, 4.5]]),
        ("1,2\n(3+4j),1e1 - 2i", [[1, 2], [3 + 4j, 10 - 2j]]),
        ("Load case 2\n1\n2.5", [1, 2.5]),
        ("sep=;\n1,05\n2", [1.05, 2]),
        ("1 2 3", [1, 2, 3]),
    ],
)
def test_tables_that_are_easily_misread(read, content, expected):
    assert read(content).tolist() == expected


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("\n\n", ": the file holds no numbers"),
        ("a,b\n", ", line 1: expected a row of numbers"),
        ("1,2,3\n\n4,5\n", ", line 3: the rows are ragged: 2 cells here ('4,5'), but 3 on line 1"),
        ("1 2\n3 4 5\n", ", line 2: the rows are ragged"),
        ("1,2,3\n4,,6\n", ", line 2: column 2 is empty"),
        ("\t2\t3\n4\t\t6\n", ", line 1: column 1 is empty"),
        ("a,b,c\n1,2,\n3,4,\n", ", line 2: column 3 is empty"),
        ('b\n1\n""\n3\n', ", line 3: column 1 is empty"),
        ("x,2\n3,4\n", ", line 1: column 1 holds 'x'"),
        ("1O\n20\n", ", line 1: column 1 holds '1O'"),
        ("n/a\n20\n", ", line 1: column 1 holds 'n/a'"),
        ("1,2\n#DIV/0!,4\n", ", line 2: column 1 holds '#DIV/0!'"),
        ("1,2\n#N/A,4\n", ", line 2: column 1 holds '#N/A'"),
        ("1,2\n3,1_0\n", ", line 2: column 2 holds '1_0'"),
        ("1,2\n3,(4)\n", ", line 2: column 2 holds '(4)'"),
        ("about 1.5\t2\n3\t4\n", ", line "),
        ("b\nabout 1.5\n3\n", ", line "),
        ("1,5;2\n3;4.5\n", ", line 2: column 2 holds '4.5', but other numbers have ','"),
        ("1;2\n3;4.500\n", ", line 2: '4.500' is ambiguous"),
        ("1\t2\n3\t4,500\n", ", line 2: '4,500' is ambiguous"),
        ("1,5\n2,05\n", ", line 2: '2,05' is ambiguous"),
        ("0,1\n1.5,2.5\n3.5,4.5\n", ", line 1: this row is ambiguous"),
        (b"1,2\n\x80\x00\x01\xff", ", line 2: this is not text"),
    ],
)
def test_a_fault_is_reported_with_its_line(read, content, complaint):
    with pytest.raises(MatrixFileError) as error:
        read(content)
    assert f"a.csv{complaint}" in str(error.value)


@pytest.mark.parametrize(
    "cell",
    [
        *["np.float64(1.0)", "np.int64(-1)", "np.float32(nan)", "np.complex128(1+2j)", "np.True_"],
        *["Decimal('1.5')", "tensor(1.)", "array([1])", "b'1.5'", "-nan(ind)", "1.#INF"],
        *["1.5kg", "10 mm", "Quantity(1.5)"],
    ],
)
@pytest.mark.parametrize("header", ["", "a,b\n"])
def test_a_first_column_of_malformed_numbers_is_not_taken_for_labels(read, header, cell):
    with pytest.raises(MatrixFileError) as error:
        read(f"{header}{cell},2\n{cell},4\n")
    assert f"a.csv, line {1 + bool(header)}: column 1 holds {cell!r}" in str(error.value)


def test_a_first_row_of_malformed_numbers_is_not_taken_for_a_header(read):
    with pytest.raises(MatrixFileError, match=r"a\.csv, line 1: column 1 holds"):
        read("np.float64(1.0),np.float64(2.0)\n3,4\n")


@pytest.mark.parametrize(
    "labels", ["x1 x2", "u(1) u(2)", "1st 2nd", "float int", "2020-Jan 2020-Feb"]
)
def test_labels_may_hold_digits(read, labels):
    assert read(prefixed(CLEAN, *(f"{label}," for label in labels.split()))).tolist() == EXPECTED


def test_any_text_gives_a_matrix_or_a_file_error(read):
    rng = random.Random(0)
    pieces = [*'0112,,;;.\t\n\n\n "-ea#|', "1.5", "sep=;\n"]
    matrices = 0
    for _ in range(600):
        try:
            matrices += read("".join(rng.choices(pieces, k=rng.randrange(14)))).size > 0
        except MatrixFileError as error:
            assert "a.csv" in str(error)
    assert matrices > 30


def test_a_table_past_the_limit_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    assert open_matrix(tmp_path / "a.csv", max_bytes=48).shape == (2, 3)
    with pytest.raises(MatrixFileError, match="takes 48 bytes of memory"):
        open_matrix(tmp_path / "a.csv", max_bytes=47)


def test_a_pipe_can_be_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_text, args=(CLEAN,))
    writer.start()
    np.testing.assert_array_equal(read_array(pipe), EXPECTED)
    writer.join()
