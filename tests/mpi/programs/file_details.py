"""MPI-IO where Open MPI is no oracle: it departs from the standard, crashes, or is silent."""

import collections
import contextlib
import os
import random
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
NEW = MPI.MODE_CREATE | MPI.MODE_RDWR


@contextlib.contextmanager
def opened(name, comm=world, amode=NEW):
    path = Path(sys.argv[2], name if comm == world else f"{name}.{rank}")
    file = MPI.File.Open(comm, path, amode)
    yield file, path
    file.Close()


@contextlib.contextmanager
def raises(error_class, text):
    with pytest.raises(MPI.Exception, match=text) as caught:
        yield
    assert caught.value.Get_error_class() == error_class


@contextlib.contextmanager
def counting_calls():
    calls = collections.Counter()

    def counted(name, real):
        return mock.patch.object(os, name, lambda *given: calls.update([name]) or real(*given))

    with counted("pwrite", os.pwrite), counted("preadv", os.preadv):
        yield calls


def random_type(rng, depth):
    """A type of bytes, and the offset of each of them."""
    if not depth:
        return MPI.BYTE, np.zeros(1, int)
    old, offsets = random_type(rng, depth - 1)
    if rng.random() < 0.5:
        count, length = rng.randint(1, 4), rng.randint(1, 3)
        stride = length + rng.randint(0, 2)
        new = old.Create_vector(count, length, stride)
        items = [stride * block + n for block in range(count) for n in range(length)]
    else:
        items = rng.sample(range(8), rng.randint(1, 5))
        if rng.random() < 0.8:
            items.sort()
        new = old.Create_indexed_block(1, items)
    return new, np.add.outer(np.array(items) * old.extent, offsets).ravel()


def case_random_views_agree_with_a_list_of_offsets():
    rng = random.Random(rank)
    with opened("random", MPI.COMM_SELF) as (file, path):
        for _ in range(150):
            filetype, tile = random_type(rng, rng.randint(1, 3))
            disp, first, count = rng.randint(0, 9), rng.randint(0, 300), rng.randint(1, 300)
            tiles, indices = np.divmod(np.arange(first, first + count), len(tile))
            offsets = disp + tiles * filetype.extent + tile[indices]
            expected = np.frombuffer(rng.randbytes(offsets.max() + 3), "B").copy()
            path.write_bytes(expected)
            file.Set_view(disp, MPI.BYTE, filetype.Commit())
            assert file.Get_byte_offset(first) == offsets[0]
            expected[offsets] = data = np.frombuffer(rng.randbytes(count), "B")
            file.Write_at_all(first, data)
            assert path.read_bytes() == expected.tobytes()

            file.Set_size(end := rng.randint(0, len(expected)))
            back, status = np.zeros(count, "B"), MPI.Status()
            file.Iread_at_all(first, back).Wait(status)
            there = np.logical_and.accumulate(offsets < end)
            assert status.Get_count() == there.sum()
            assert back.tolist() == (data * there).tolist()


def case_the_end_of_a_file_counts_only_what_the_view_sees():
    with opened("end") as (file, _):
        file.Set_size(40)
        file.Set_view(4, MPI.INT, MPI.INT.Create_vector(2, 1, 3).Commit())
        file.Seek(0, MPI.SEEK_END)
        file.Seek_shared(0, MPI.SEEK_END)
        assert file.Get_position() == file.Get_position_shared() == 5


def case_interleaved_ranks_make_few_system_calls():
    for width in (1, 100):
        rows = 600_000 // width  # with three ranks, that takes two rounds of the exchange
        whole = np.arange(rows * size * width, dtype="d").reshape(rows, size, width)
        column = MPI.DOUBLE.Create_subarray(whole.shape, (rows, 1, width), (0, rank, 0)).Commit()
        back = np.zeros((rows, width))
        with opened(f"columns{width}") as (file, path), counting_calls() as calls:
            file.Set_view(0, MPI.DOUBLE, column)
            file.Write_all(whole[:, rank].copy())
            assert np.array_equal(np.fromfile(path), whole.ravel())
            file.Read_at_all(0, back)
        assert np.array_equal(back, whole[:, rank])
        assert 0 < calls["pwrite"] <= 2 and 0 < calls["preadv"] < 20, calls


def case_no_write_touches_a_gap():
    """The gaps could be another process's, so writing their old bytes back would be a race."""
    for name in ("Write", "Write_all"):
        with opened(f"gaps{name}") as (file, _), mock.patch("os.pwrite", wraps=os.pwrite) as calls:
            file.Set_view(rank, MPI.BYTE, MPI.BYTE.Create_resized(0, size + 1).Commit())
            getattr(file, name)(bytes(200))
        spans = [(call.args[2], len(call.args[1])) for call in calls.call_args_list]
        written = [at + n for spans in world.allgather(spans) for at, m in spans for n in range(m)]
        assert sorted(written) == [n for n in range(200 * (size + 1)) if n % (size + 1) < size]


def case_a_sparse_view_reaches_past_4_gib():
    with opened("sparse", amode=NEW | MPI.MODE_DELETE_ON_CLOSE) as (file, _):
        file.Set_view(8 * rank, MPI.DOUBLE, MPI.DOUBLE.Create_resized(0, 2**26).Commit())
        data, back = np.arange(100.0) + rank, np.zeros(100)
        file.Write_all(data)
        file.Read_at(0, back)
        assert file.size == 99 * 2**26 + 8 * size and np.array_equal(back, data)


def case_atomic_strided_accesses_do_not_mix():
    with opened("atomic") as (file, _):
        file.Set_view(0, MPI.BYTE, MPI.BYTE.Create_resized(0, 2).Commit())
        file.atomicity, back = True, np.zeros(500, "B")
        for _ in range(30):
            file.Write_at(0, np.full(500, rank + 1, "B"))
            file.Read_at(0, back)
            assert len(set(back.tolist())) == 1


def case_no_file_is_created_before_every_rank_has_called_open():
    time.sleep(0.1 * rank)
    Path(sys.argv[2], "afresh").unlink(missing_ok=True)
    with opened("afresh") as (_, path):
        assert path.exists()


def case_the_shared_pointer_moves_while_rank_0_computes():
    with opened("shared") as (file, path):
        if rank:
            file.Write_shared(b"x")
        while path.stat().st_size < size - 1:
            time.sleep(0.001)


def case_a_sequential_view_starts_at_the_shared_pointer():
    amode = MPI.MODE_CREATE | MPI.MODE_WRONLY | MPI.MODE_SEQUENTIAL
    with opened("sequential", amode=amode) as (file, _):
        file.Write_shared(b"abc")
        file.Set_view(MPI.DISPLACEMENT_CURRENT, MPI.INT)
        assert (file.Get_view()[0], file.Get_position_shared()) == (3 * size, 0)


def case_external32_of_records():
    native, portable = (np.dtype([("x", f"{o}f8"), ("n", f"{o}i2", 2)]) for o in "=>")
    record = MPI.Datatype.Create_struct([1, 2], [0, 8], [MPI.DOUBLE, MPI.SHORT])
    data, back = np.array([(1.5, (2, 3)), (4.5, (5, 6))], native), np.zeros(2, native)
    with opened("records", MPI.COMM_SELF) as (file, path):
        with raises(MPI.ERR_CONVERSION, "padding"):
            file.Set_view(0, MPI.BYTE, record.Commit(), "external32")
        record = record.Create_resized(0, 12).Commit()
        file.Set_view(0, record, record, "external32")
        file.Write([data, record])
        assert path.read_bytes() == data.astype(portable).tobytes()
        file.Set_size(23)
        file.Read_at(0, [back, record])
        data["n"][1, 1] = 0
        assert back.tobytes() == data.tobytes()
        with raises(MPI.ERR_CONVERSION, r"MPI\.LONG .* use MPI\.INT64_T"):
            file.Write(np.zeros(1, "l"))


def case_a_failure_on_one_rank_is_raised_on_all():
    full = mock.patch("os.pwrite", side_effect=OSError(28, "No space left on device"))
    with opened("full") as (file, _):
        for filetype in (MPI.INT, MPI.INT.Create_resized(0, 4 * size).Commit()):
            file.Set_view(4 * rank, MPI.INT, filetype)
            with (
                full if rank == 1 else contextlib.nullcontext(),
                raises(MPI.ERR_NO_SPACE, "cannot write .*full': No space left"),
            ):
                file.Write_all(np.zeros(10_000, "i"))
    with raises(MPI.ERR_NO_SUCH_FILE, "on a shared file system"):
        MPI.File.Open(world, Path(sys.argv[2], f"unshared{rank}"), NEW)


def case_mistakes_are_named():
    data = np.zeros(2, "i")
    with opened("mistakes") as (file, _):
        second = MPI.File(file)
        with raises(MPI.ERR_OTHER, "Read_all_end has no Read_all_begin"):
            file.Read_all_end(data)
        file.Write_all_begin(data)
        with raises(MPI.ERR_OTHER, "call Write_all_end first"):
            file.Read_all_begin(data)
        file.Write_all_end(data)
        with raises(MPI.ERR_BUFFER, "do not fit"):
            file.Read_at(0, [data, 3, MPI.INT])
        with raises(MPI.ERR_OTHER, "offset -1"):
            file.Write_at(-1, data)
        with raises(MPI.ERR_ARG, "largest offset"):
            file.Write_at(2**63 - 2, data)
        with raises(MPI.ERR_DISP, "byte -1"):
            file.Set_view(-1)
        file.Set_view(0, MPI.INT, MPI.INT.Create_contiguous(0).Commit())
        file.Write_all(data[:0])
        with raises(MPI.ERR_IO, "view is empty"):
            file.Write(data)
    with opened("mistakes", amode=MPI.MODE_RDONLY) as (file, _):
        with raises(MPI.ERR_READ_ONLY, "is open with MODE_RDONLY"):
            file.Write_all(data)
        with raises(MPI.ERR_ACCESS, "is open with MODE_RDONLY"):
            file.Sync()
    with raises(MPI.ERR_FILE, "closed"):
        second.Write(data)
    with raises(MPI.ERR_NOT_SAME, "amode"):
        MPI.File.Open(world, Path(sys.argv[2], "modes"), NEW | (MPI.MODE_APPEND if rank else 0))
