import gzip
import os

import numpy as np
import pytest
import scipy.io

from phoenix.linalg._files import MatrixFileError, create_matrix, read_array

ALL = slice(None)
OTHER_READERS = {
    "a.npy": np.load,
    "a.npz": lambda path: np.load(path)["arr_0"],
    "a.mtx": scipy.io.mmread,
    "a.mtx.gz": scipy.io.mmread,
    "a.CSV": lambda path: np.loadtxt(path, complex, delimiter=","),
    "a.tsv.gz": lambda path: np.loadtxt(path, complex, delimiter="\t"),
    "a.txt": lambda path: np.loadtxt(path, complex),
}


def save(path, array):
    sink = create_matrix(path, array.shape, array.dtype)
    array = array.reshape(len(array), -1)
    for start in range(0, array.shape[not sink.by_rows], 2):
        stripe = (slice(start, start + 2), ALL)[:: 1 if sink.by_rows else -1]
        sink.write(*stripe, np.asfortranarray(array[stripe]))
    sink.commit()


@pytest.mark.parametrize("name", OTHER_READERS)
@pytest.mark.parametrize("dtype", "fdFD")
def test_every_format_reads_back_exactly(tmp_path, name, dtype):
    real, imaginary = np.random.default_rng(0).normal(size=(2, 5, 3)) * [1e-20, 1, 1e20]
    array = (real + 1j * imaginary if dtype.isupper() else real).astype(dtype)
    save(tmp_path / name, array)
    np.testing.assert_array_equal(read_array(tmp_path / name), array)
    np.testing.assert_array_equal(OTHER_READERS[name](tmp_path / name), array)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.mtx", "a.csv", "a.tsv", "a.txt"])
def test_every_format_can_be_compressed(tmp_path, name):
    array = np.random.default_rng(0).normal(size=(50, 30))
    save(packed := tmp_path / f"{name}.gz", array)
    np.testing.assert_array_equal(read_array(packed), array)
    (tmp_path / name).write_bytes(gzip.decompress(packed.read_bytes()))
    np.testing.assert_array_equal(read_array(tmp_path / name), array)


def test_a_compressed_archive_is_numpys_and_its_array_can_be_named(tmp_path):
    save(path := tmp_path / "a.npz.gz", np.eye(3))
    with gzip.open(path) as stream:
        np.testing.assert_array_equal(np.load(stream)["arr_0"], np.eye(3))
    np.testing.assert_array_equal(read_array(f"{path}:arr_0"), np.eye(3))


@pytest.mark.parametrize("name", ["x.npy", "x.csv"])
def test_a_vector_stays_a_vector(tmp_path, name):
    save(tmp_path / name, np.arange(3.0))
    assert read_array(tmp_path / name).tolist() == [0, 1, 2]


@pytest.mark.parametrize("ending", ["abort", "early commit", "stripe out of order", "full disk"])
def test_an_unfinished_save_leaves_the_old_file(tmp_path, monkeypatch, ending):
    def no_space(fd):
        raise OSError(28, "No space left on device")

    save(path := tmp_path / "a.npy", np.eye(2))
    sink = create_matrix(path, (2, 2), float)
    sink.write(slice(0, 1), ALL, np.ones((1, 2)))
    assert np.load(path).tolist() == np.eye(2).tolist()
    if ending == "abort":
        sink.abort()
    else:
        monkeypatch.setattr(os, "fsync", no_space)
        with pytest.raises(OSError if ending == "full disk" else ValueError):
            if ending != "early commit":
                row = 1 if ending == "full disk" else 0
                sink.write(slice(row, row + 1), ALL, np.ones((1, 2)))
            sink.commit()
    assert os.listdir(tmp_path) == ["a.npy"] and np.load(path).tolist() == np.eye(2).tolist()


def test_saving_over_a_link_keeps_the_link_and_the_mode(tmp_path):
    (target := tmp_path / "target.npy").touch(0o600)
    (link := tmp_path / "link.npy").symlink_to(target)
    save(link, np.eye(2))
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert np.load(target).shape == (2, 2)


def test_a_bad_destination_fails_before_anything_is_written(tmp_path):
    with pytest.raises(MatrixFileError, match=r"must end in one of \.npy"):
        create_matrix(tmp_path / "a.xlsx", (1, 1), float)
    with pytest.raises(FileNotFoundError, match=r"missing/a\.npy"):
        create_matrix(tmp_path / "missing/a.npy", (1, 1), float)
    assert os.listdir(tmp_path) == []
