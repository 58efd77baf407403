"""MPI-IO: what each call returns, and the bytes that it leaves in the file."""

import itertools
import os
import sys
import zlib
from pathlib import Path

import numpy as np
from cases import attempt
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
NEW = MPI.MODE_CREATE | MPI.MODE_RDWR
_numbers = itertools.count()


def new_path(contents=None):
    path = Path(sys.argv[2], f"file{next(_numbers)}.bin")
    if contents is not None and rank == 0:
        path.write_bytes(bytes(contents))
    world.Barrier()
    return path


def opened(contents=None, amode=NEW):
    path = new_path(contents)
    return MPI.File.Open(world, path, amode), path


def closed(file, path):
    """Close the file, and describe its contents."""
    file.Close()
    world.Barrier()
    data = path.read_bytes()
    return data if len(data) < 200 else (len(data), zlib.crc32(data))


def settle(file):
    file.Sync()
    world.Barrier()
    file.Sync()


def mine(count, dtype="i"):
    return (np.arange(count) + 1000 * (rank + 1)).astype(dtype)


def access(file, name, *arguments):
    """Make any form of read or write, and return the number of bytes."""
    status = MPI.Status()
    if name.startswith("I"):
        getattr(file, name)(*arguments).Wait(status)
    elif name.endswith("_begin"):
        getattr(file, name)(*arguments)
        getattr(file, name.replace("begin", "end"))(arguments[-1], status)
    else:
        getattr(file, name)(*arguments, status)
    return status.Get_count()


def reading(name):
    return name.replace("Write", "Read").replace("write", "read")


def case_inquiries():
    file, _ = opened(b"12345")
    found = [file.size, file.amode, file.group_rank, file.group_size, file.atomicity, bool(file)]
    found += [file.group.Compare(world.group), file == MPI.File(file), type(file.info).__name__]
    found += [file.Get_position(), file.Get_position_shared(), file.Get_type_extent(MPI.DOUBLE)]
    disp, etype, filetype, datarep = file.Get_view()
    found += [disp, etype == MPI.BYTE, filetype == MPI.BYTE, datarep]
    found += [MPI.File.f2py(file.py2f()) == file, file.Get_errhandler() == MPI.ERRORS_RETURN]
    file.Set_info(MPI.INFO_ENV)
    file.free()
    return found, file == MPI.FILE_NULL, attempt(file.free)


def case_sizes():
    file, path = opened(b"0123456789")
    sizes = []
    for call, nbytes in [("Set_size", 4), ("Set_size", 7), ("Preallocate", 2), ("Preallocate", 30)]:
        world.Barrier()
        getattr(file, call)(nbytes)
        sizes.append(file.Get_size())
    return sizes, closed(file, path)[:7]  # MPI leaves the preallocated bytes undefined


def case_append_moves_the_pointers_and_nothing_else():
    file, path = opened(b"header", MPI.MODE_WRONLY | MPI.MODE_APPEND)
    positions = file.Get_position(), file.Get_position_shared()
    world.Barrier()
    if rank == 0:
        file.Write(b"+")
        file.Write_at(0, b"H")
    file.Write_at_all(7 + rank, bytes([65 + rank]))
    return positions, closed(file, path)


def case_deleting():
    file, path = opened(amode=NEW | MPI.MODE_EXCL | MPI.MODE_DELETE_ON_CLOSE)
    found = [path.exists()]
    file.Close()
    world.Barrier()
    other = new_path(b"x")
    if rank == 0:
        MPI.File.Delete(os.fsencode(other))
    world.Barrier()
    return [*found, path.exists(), other.exists(), attempt(MPI.File.Delete, other)]


def case_each_rank_has_its_own_file():
    path = Path(f"{new_path()}.{rank}")
    file = MPI.File.Open(MPI.COMM_SELF, str(path), NEW)
    file.Write_all(mine(3))
    file.Write_shared(mine(1))
    return closed(file, path)


def case_explicit_offsets():
    found = {}
    for name in ("Write_at", "Write_at_all", "Iwrite_at", "Iwrite_at_all", "Write_at_all_begin"):
        file, path = opened()
        file.Set_view(3, MPI.INT)
        back = np.zeros(4, "i")
        written = access(file, name, 5 * rank, mine(4))
        settle(file)
        read = access(file, reading(name), 5 * ((rank + 1) % size), back)
        found[name] = written, read, back, file.Get_position(), closed(file, path)
    return found


def case_individual_pointers():
    found = {}
    every_nth = MPI.INT.Create_contiguous(2).Create_resized(0, 8 * size).Commit()
    for name in ("Write", "Write_all", "Iwrite", "Iwrite_all", "Write_all_begin"):
        file, path = opened()
        file.Set_view(8 * rank, MPI.INT, every_nth)
        counts = [access(file, name, mine(count)) for count in (3, 5)]
        positions = [file.Get_position(), file.Get_byte_offset(file.Get_position())]
        settle(file)
        file.Seek(1)
        back = np.zeros(6, "i")
        counts.append(access(file, reading(name), back))
        file.Seek(-2, MPI.SEEK_CUR)
        found[name] = counts, positions, file.Get_position(), back, closed(file, path)
    return found


def case_ordered():
    found = {}
    for name in ("Write_ordered", "Write_ordered_begin"):
        file, path = opened()
        file.Set_view(0, MPI.INT)
        counts = [access(file, name, mine(count)) for count in (rank + 1, 2)]
        settle(file)
        end = file.Get_position_shared()
        world.Barrier()
        file.Seek_shared(1)
        back = np.zeros(2, "i")
        counts.append(access(file, reading(name), back))
        found[name] = counts, end, back, file.Get_position(), closed(file, path)
    return found


def case_the_shared_pointer_gives_each_record_one_place():
    found = {}
    for name in ("Write_shared", "Iwrite_shared"):
        file, path = opened()
        file.Set_view(0, MPI.INT)
        counts = {access(file, name, np.full(3, 100 * rank + n, "i")) for n in range(20)}
        settle(file)
        file.Seek_shared(0, MPI.SEEK_END)
        end = file.Get_position_shared()
        world.Barrier()
        file.Seek_shared(-end, MPI.SEEK_CUR)
        back = np.zeros((20, 3), "i")
        counts |= {access(file, reading(name), row) for row in back}
        closed(file, path)
        in_file = sorted(np.fromfile(path, "i").reshape(-1, 3).tolist())
        read = sorted(np.concatenate(world.allgather(back)).tolist())
        found[name] = counts, end, in_file, read
    return found


def case_a_sequential_file():
    file, path = opened(amode=MPI.MODE_CREATE | MPI.MODE_WRONLY | MPI.MODE_SEQUENTIAL)
    file.Set_view(MPI.DISPLACEMENT_CURRENT, MPI.INT)
    file.Write_ordered(mine(2))
    return closed(file, path)


def round_trip(etype, filetype, data, disp=0, contents=None):
    """Write through a view, alone and collectively, and read the data back."""
    found = []
    for name in ("Write", "Write_all"):
        file, path = opened(contents)
        file.Set_view(disp, etype, filetype.Commit())
        back = np.zeros_like(data)
        access(file, name, [data, etype])
        settle(file)
        count = access(file, reading(name).replace("Read", "Read_at"), 0, [back, etype])
        assert back.tobytes() == data.tobytes()
        found.append((count, closed(file, path)))
    assert found[0] == found[1]
    return found


def case_subarrays():
    found = []
    for order, shape in itertools.product((MPI.ORDER_C, MPI.ORDER_F), [(4, 5, 6), (9, 11, 13)]):
        edges = np.linspace(0, shape[1], size + 1).astype(int)
        part = shape[0], edges[rank + 1] - edges[rank], shape[2] - 1
        block = MPI.DOUBLE.Create_subarray(shape, part, (0, edges[rank], 1), order)
        found.append(round_trip(MPI.DOUBLE, block, mine(2 * np.prod(part), "d"), disp=5))
    return found


def case_darrays():
    found, grid = [], MPI.Compute_dims(size, 2)
    block, cyclic, default = MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_DFLT_DARG
    for kinds, blocks in [((block, block), (default, default)), ((cyclic, cyclic), (3, 2))]:
        for order in (MPI.ORDER_C, MPI.ORDER_F):
            part = MPI.INT.Create_darray(size, rank, (37, 41), kinds, blocks, grid, order)
            found.append(round_trip(MPI.INT, part, mine(part.size // 4)))
    return found


def case_gaps_in_a_view_keep_their_bytes():
    cell = MPI.SHORT.Create_indexed([2, 1, 1], [0, 2, 4]).Create_resized(0, 10 * size + 2)
    return round_trip(MPI.SHORT, cell, mine(1202, "h"), 10 * rank, contents=b"\xee" * 15_000)


def case_a_derived_etype():
    dtype = np.dtype([("x", "d"), ("n", "i")], align=False)
    record = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.DOUBLE, MPI.INT])
    record = record.Create_resized(0, 12).Commit()
    data = np.zeros(300, dtype)
    data["x"], data["n"] = mine(300, "d") / 8, mine(300)
    return round_trip(record, record.Create_resized(0, 12 * size), data.view("B"), 12 * rank)


def case_gaps_in_memory():
    file, path = opened()
    column = MPI.INT.Create_vector(4, 1, 3).Commit()
    file.Write_at_all(16 * rank, [mine(12), 1, column])
    settle(file)
    back, status = np.zeros(12, "i"), MPI.Status()
    file.Read_at(0, [back, 1, column], status)
    return back, status.Get_count(column), status.Get_elements(column), closed(file, path)


def case_a_view_outlives_its_types():
    file, path = opened()
    pairs = MPI.INT.Create_vector(2, 1, size).Create_resized(0, 8 * size).Commit()
    file.Set_view(4 * rank, MPI.INT, pairs)
    pairs.Free()
    disp, _, filetype, _ = file.Get_view()
    described = disp, filetype.size, filetype.extent, [file.Get_byte_offset(n) for n in range(5)]
    filetype.Free()
    file.Write_all(mine(4))
    return described, closed(file, path)


def case_ranks_with_nothing_to_write():
    file, path = opened()
    file.Set_view(4 * rank, MPI.INT, MPI.INT.Create_resized(0, 8).Commit())
    counts = [access(file, "Write_all", mine(500 if rank < 2 else 0))]
    counts.append(access(file, "Write_at_all", 600, [None, 0, MPI.INT]))
    return counts, closed(file, path)


def case_short_reads():
    file, _ = opened(range(18), MPI.MODE_RDONLY)
    found = []
    for offset in (0, 2, 4, 5, 100):
        back, status = np.full(4, -1, "i"), MPI.Status()
        file.Set_view(0, MPI.INT)
        file.Seek(offset)
        file.Read(back, status)
        found.append((back, status.Get_count(), status.Get_count(MPI.INT), file.Get_position()))
    file.Seek(-1, MPI.SEEK_END)
    found.append(file.Get_position())
    file.Close()
    return found


def case_atomic_writes_do_not_mix():
    file, path = opened()
    file.Set_atomicity(True)
    file.Write_at(0, np.full(1000, rank + 1, "B"))
    world.Barrier()
    back = np.zeros(1000, "B")
    file.Read_at(0, back)
    found = file.Get_atomicity(), len(set(back.tolist())), bool(back[0])
    closed(file, path)
    return found


def case_external32():
    found = []
    for dtype in "bhifdFD":
        file, path = opened()
        file.Set_view(0, MPI.BYTE, MPI.BYTE, "external32")
        data = mine(3, dtype)
        back = np.zeros_like(data)
        file.Write_at(rank * data.nbytes, data)
        settle(file)
        file.Read_at(0, back)
        found.append((back, file.Get_view()[3], closed(file, path)))
    return found


def case_errors_in_opening():
    there, missing = new_path(b"x"), new_path()
    read, create = MPI.MODE_RDONLY, MPI.MODE_CREATE
    amodes = 0, create, read | create, read | MPI.MODE_EXCL, read | MPI.MODE_RDWR
    calls = [(there, amode) for amode in (*amodes, NEW | MPI.MODE_SEQUENTIAL, NEW | MPI.MODE_EXCL)]
    calls += [(missing, read), (missing, MPI.MODE_WRONLY), (missing / "x", NEW), (3, NEW)]
    calls += [(there.parent, NEW)]
    found = [attempt(MPI.File.Open, world, *call) for call in calls]
    return found, attempt(MPI.File.Open, None, there), missing.exists(), there.read_bytes()


def case_errors_in_use():
    reader, path = opened(b"12345678", MPI.MODE_RDONLY)
    writer, data = MPI.File.Open(world, path, MPI.MODE_WRONLY), mine(1)
    found = [attempt(getattr(reader, name), data) for name in ("Write", "Iwrite")]
    found += [attempt(getattr(writer, name), data) for name in ("Read", "Iread")]
    found += [attempt(reader.Seek, -1), attempt(reader.Seek, 0, 5)]
    found += [attempt(reader.Get_byte_offset, -1), attempt(reader.Read, b"1234")]
    found += [attempt(reader.Read, None), attempt(reader.Read, data, 3)]
    for view in [
        (MPI.DISPLACEMENT_CURRENT,),
        (0, MPI.INT, MPI.BYTE),
        (0, MPI.DATATYPE_NULL),
        (0, MPI.INT, MPI.INT.Create_contiguous(2)),
        (0, MPI.INT, MPI.INT, "unheard of"),
    ]:
        found.append(attempt(reader.Set_view, *view))
    reader.Close()
    found += [attempt(reader.Close), attempt(reader.Get_size), attempt(reader.Read, data)]
    return found, closed(writer, path)


def case_error_handlers():
    seen = []
    handler = MPI.File.Create_errhandler(lambda file, code: seen.append((bool(file), code)))
    file, _ = opened(b"x", MPI.MODE_RDONLY)
    file.Set_errhandler(handler)
    found = [file.Get_errhandler() == handler, attempt(file.Write, b"y")]
    file.Call_errhandler(MPI.ERR_IO)
    file.Close()
    MPI.FILE_NULL.Set_errhandler(handler)
    found.append(attempt(MPI.File.Open, world, new_path()))
    MPI.FILE_NULL.Set_errhandler(MPI.ERRORS_RETURN)
    return found, seen
