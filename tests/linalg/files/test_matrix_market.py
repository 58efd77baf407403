import bz2
import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from phoenix import _limits
from phoenix.linalg._files import MatrixFileError, open_matrix, read_array

CLEAN = """%%MatrixMarket matrix coordinate real general
% a comment
2 3 3
1 1 1.5e+00
2 3 -2.5e-01
1 2 4
"""
EXPECTED = [[1.5, 4, 0], [0, 0, -0.25]]


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.mtx"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_array(tmp_path / name)

    return read


@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize(
    ("symmetry", "kind"),
    [(s, k) for s in ("general", "symmetric", "skew-symmetric") for k in (int, float, complex)]
    + [("hermitian", complex)],
)
def test_what_scipy_writes_is_read_back(tmp_path, storage, symmetry, kind):
    is_miswritten = (storage, symmetry, kind) == (np.asarray, "skew-symmetric", complex)
    if is_miswritten and scipy.__version__.startswith("1.11."):
        pytest.skip("SciPy 1.11 writes more than the entries below the diagonal")
    real, imaginary = np.random.default_rng(0).integers(-3, 4, (2, 5, 5))
    a = {int: real, float: real / 4, complex: real + 1j * imaginary}[kind]
    a = {"general": a[:4], "symmetric": a + a.T, "skew-symmetric": a - a.T}.get(
        symmetry, a + a.T.conj()
    )
    scipy.io.mmwrite(tmp_path / "a.mtx", storage(a), symmetry=symmetry)
    np.testing.assert_array_equal(read_array(tmp_path / "a.mtx"), a)


ORDINARY = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "one percent sign": CLEAN[1:],
    "no last newline": CLEAN.rstrip(),
    "tabs and indents": CLEAN.replace(" ", "\t").replace("\n", " \n  "),
    "fortran": CLEAN.replace("e+", "D+").replace("e-", "d-"),
    "fortran without a letter": CLEAN.replace("e-01", "-001"),
    "late comments": CLEAN.replace("1 2 4", "% next\n1 2 4 % last"),
    "repeated entries": CLEAN.replace("2 3 3", "2 3 4").replace("1 2 4", "1 2 1\n1 2 3"),
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 comment": CLEAN.replace("a comment", "Müller").encode("latin-1"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("variant", ORDINARY)
def test_an_ordinary_file_gives_the_same_matrix_as_a_clean_one(read, variant):
    assert read(ORDINARY[variant], "whatever.dat").tolist() == EXPECTED


def market(kind, body):
    return f"%%MatrixMarket matrix {kind}\n{body}\n".replace("/", "\n")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (market("coordinate pattern symmetric", "2 2 2/2 1/2 2"), [[0, 1], [1, 1]]),
        (market("coordinate real skew-symmetric", "2 2 1/1 2 3"), [[0, 3], [-3, 0]]),
        (market("coordinate real general", "1 2 0"), [[0, 0]]),
        (market("array real skew-symmetric", "1 1"), [[0]]),
        ("%%MatrixMarket vector coordinate real general\n3 1\n2 7", [0, 7, 0]),
        ("%%MatrixMarket vector array complex general\n2\n1 2\n3 4", [1 + 2j, 3 + 4j]),
    ],
)
def test_less_usual_kinds(read, content, expected):
    assert read(content).tolist() == expected


@pytest.mark.parametrize("batch_bytes", [1, _limits.TEXT_BATCH_BYTES])
@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "line 1: a Matrix Market file starts"),
        ("2 2 1\n1 1 1", "line 1: a Matrix Market file starts"),
        (CLEAN.replace(" general", ""), "line 1: the banner needs four words"),
        (CLEAN.replace("real", "quaternion"), "line 1: 'quaternion' must be one of"),
        (market("array pattern general", "1 1"), "line 1: a pattern"),
        (market("array real general", ""), "line 1: the file ends before its size line"),
        (CLEAN.replace("2 3 3", "2 3"), "line 3: expected the sizes 'rows columns entries'"),
        (CLEAN.replace("2 3 3", "2 -3 3"), "line 3: expected the sizes"),
        (CLEAN.replace("2 3 3", "0 3 3"), "line 3: the matrix is empty"),
        (CLEAN.replace("general", "symmetric"), "line 3: a symmetric matrix must be square"),
        (CLEAN.replace("2 3 3", "2 3 9999999999999"), "line 6: the file ends after 3 of"),
        (CLEAN.replace("2 3 3", "2 3 2"), "line 6: the file goes on"),
        (CLEAN.replace("2 3 -", "3 3 -"), "line 5: there is no row 3"),
        (CLEAN.replace("2 3 -", "2 0 -"), "line 5: there is no column 0"),
        (CLEAN.replace("2 3 -", "1.5 3 -"), "line 5: there is no row 1.5"),
        (CLEAN.replace("1 2 4", "1 2"), "line 6: expected 'row column value'"),
        (CLEAN.replace("1 2 4", "1 2 4 5"), "line 6: expected 'row column value'"),
        (CLEAN.replace("1.5e+00", "1,500"), "line 4: '1,500' is not a real number"),
        (CLEAN.replace("1.5e+00", "1.5x"), "line 4: '1.5x' is not a real number"),
        (market("array real general", "2 2/1 2/3 4"), "line 3: expected 'value'"),
        (market("coordinate real symmetric", "2 2 2/2 1 5/1 2 5"), "line 4: both (1, 2) and"),
        (market("coordinate real skew-symmetric", "2 2 1/2 2 5"), "line 3: the diagonal"),
        (market("array complex hermitian", "2 2/1 0/2 2/3 3"), "line 5: the diagonal"),
        (market("coordinate real general", "9999999 9999999 0"), "line 2: a dense 9999999 x"),
    ],
)
def test_a_fault_is_reported_with_its_line(read, monkeypatch, batch_bytes, content, complaint):
    monkeypatch.setattr(_limits, "TEXT_BATCH_BYTES", batch_bytes)
    with pytest.raises(MatrixFileError) as error:
        read(content)
    assert f"a.mtx, {complaint}" in str(error.value)


def test_a_short_gzip_file_is_reported(read):
    with pytest.raises(MatrixFileError, match=r"a\.mtx\.gz: the file is cut short"):
        read(gzip.compress(CLEAN.encode())[:-12], "a.mtx.gz")


def test_coordinates_become_dense_only_where_they_are_read(tmp_path):
    path = tmp_path / "a.mtx"
    path.write_text(market("coordinate real symmetric", "1000000 1000000 2/999999 2 7/5 2 1"))
    source = open_matrix(path)
    assert source.read(slice(999_998, None), slice(0, 2)).tolist() == [[0, 7], [0, 0]]
    assert source.read(slice(1, 2), slice(999_998, None)).tolist() == [[7, 0]]
