import contextlib
import gzip
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.sparse

from phoenix.linalg._files import MatrixFileError, open_matrix, read_array

A = np.arange(35).reshape(5, 7)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("stored", "working"), [(">f8", "f8"), ("f4", "f4"), ("i2", "f8"), (">c8", "c8"), ("G", "c16")]
)
def test_any_rectangle_in_either_order(tmp_path, order, save, stored, working):
    save(tmp_path / "a", A.astype(stored, order=order))
    with contextlib.closing(open_matrix(next(tmp_path.iterdir()))) as source:
        assert (source.shape, source.dtype, source.by_rows) == (A.shape, working, order == "C")
        for rectangle in (np.s_[3:, 2:6], np.s_[:, :], np.s_[1:2, 5:99]):
            block = source.read(*rectangle)
            assert block.dtype == working and block.tolist() == A[rectangle].tolist()


def test_a_vector_is_one_column(tmp_path):
    np.save(tmp_path / "b.npy", [1, 2])
    with contextlib.closing(open_matrix(tmp_path / "b.npy")) as source:
        assert (source.shape, source.is_vector) == ((2, 1), True)
    assert read_array(tmp_path / "b.npy").tolist() == [1, 2]


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_a_large_file_streams(tmp_path, save):
    save(tmp_path / "a", np.ones((2048, 2048)))
    tracemalloc.start()
    try:
        with contextlib.closing(open_matrix(next(tmp_path.iterdir()))) as source:
            total = sum(
                source.read(slice(i, i + 64), slice(None)).sum() for i in range(0, 2048, 64)
            )
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 2048**2 and peak_bytes < 2048**2 * 8 / 4


def test_one_array_of_several_must_be_chosen(tmp_path):
    np.savez(path := tmp_path / "system.npz", A=A, b=A[0])
    with pytest.raises(MatrixFileError, match=r"arrays A, b; choose one, as in .*system\.npz:A"):
        read_array(path)
    with pytest.raises(MatrixFileError, match="no array 'x', only A, b"):
        read_array(f"{path}:x")
    assert read_array(f"{path}:b").tolist() == A[0].tolist()


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "dia", "bsr"])
def test_scipy_sparse_archives(tmp_path, layout):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(A).asformat(layout))
    assert read_array(tmp_path / "a.npz").tolist() == A.tolist()


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        (np.array([[None]]), "holds object, not numbers"),
        (np.array(["a"]), "not numbers"),
        (np.ones((2, 2, 2)), "one or two dimensions"),
        (np.ones((0, 2)), "is empty"),
    ],
)
def test_an_array_that_is_no_matrix_is_refused(tmp_path, array, complaint):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(MatrixFileError, match=complaint):
        read_array(tmp_path / "a.npy")


@pytest.mark.parametrize("form", ["npy", "npz", "npy.gz"])
def test_a_file_cut_anywhere_is_refused(tmp_path, form):
    path = tmp_path / f"a.{form}"
    with (gzip.open if form == "npy.gz" else open)(path, "wb") as file:
        (np.savez if form == "npz" else np.save)(file, A[:2, :2])
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(MatrixFileError, match=f"a.{form}"):
            read_array(path)


def test_a_size_past_the_limit_is_refused_from_the_header(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2**20, 2**20)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(MatrixFileError, match=r"takes 8,192\.0 GiB .* room for 1\.0 GiB"):
        open_matrix(tmp_path / "a.npy", max_bytes=2**30)


def test_other_formats_are_named(tmp_path):
    (tmp_path / "a.mat").write_bytes(b"MATLAB 5.0 MAT-file")
    with pytest.raises(MatrixFileError, match="a MATLAB file"):
        read_array(tmp_path / "a.mat")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")
    with pytest.raises(MatrixFileError, match="save the sheet as CSV"):
        read_array(tmp_path / "a.xlsx")
    with pytest.raises(FileNotFoundError, match=r"missing\.npy"):
        read_array(tmp_path / "missing.npy")
