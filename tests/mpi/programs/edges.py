"""Null handles, bad arguments, callbacks that raise, raw buffers, DLPack, `pkl5` and `dtlib`."""

import pickle

import numpy as np
from cases import attempt
from mpi4py import MPI
from mpi4py.util import dtlib, pkl5

alone = MPI.COMM_SELF
INT, DOUBLE = MPI.INT, MPI.DOUBLE
struct = MPI.Datatype.Create_struct


def each(function, *arguments):
    return [attempt(function, argument) for argument in arguments]


def bytes_sent(spec):
    status = MPI.Status()
    alone.Sendrecv(spec, 0, 0, bytearray(256), 0, 0, status)
    return status.Get_count()


def receive_nothing(spec):
    alone.Sendrecv(b"", 0, 0, spec, 0, 0)


def raising(error):
    def callback(*_):
        raise error

    return callback


def read_only(array):
    array.flags.writeable = False
    return array


class Tensor:
    def __init__(self, data):
        self._data = data

    def __dlpack__(self, **options):
        return self._data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._data.__dlpack_device__()


class OldTensor(Tensor):
    def __dlpack__(self, stream=None):
        return self._data.__dlpack__()


class TensorWithoutCapsule(Tensor):
    def __dlpack__(self, **options):
        return self._data


def case_a_handle_is_given_by_name():
    window = MPI.Win.Allocate(4)
    originals = {"datatype": INT, "op": MPI.SUM, "info": MPI.INFO_ENV, "win": window}
    originals |= {"group": MPI.GROUP_EMPTY, "errhandler": MPI.ERRORS_RETURN}
    seen = [type(handle)(**{name: handle}) == handle for name, handle in originals.items()]
    window.Free()
    return seen, attempt(MPI.Datatype, INT, 1), attempt(MPI.Datatype, op=MPI.SUM)


def case_freeing_a_second_handle_on_a_constant():
    seen = []
    for constant in (INT, MPI.SUM, MPI.INFO_ENV, MPI.GROUP_EMPTY, alone, MPI.MESSAGE_NO_PROC):
        second = type(constant)(constant)
        second.free()
        constant.free()
        seen.append((bool(second), bool(constant)))
    second = MPI.Intracomm(alone)
    second.Get_size()
    second.free()
    return seen, attempt(second.Get_size)


def case_null_handles():
    window, info = MPI.WIN_NULL, MPI.INFO_NULL
    return [
        attempt(window.Get_errhandler),
        attempt(window.Set_errhandler, MPI.ERRORS_RETURN),
        attempt(window.Call_errhandler, MPI.ERR_OTHER),
        attempt(info.update, {}),
        attempt(info.get, 1),
        attempt(INT.Pack_size, 1, MPI.COMM_NULL),
        attempt(INT.Pack, bytes(4), bytearray(4), 0, MPI.COMM_NULL),
        attempt(MPI.Status().Get_count, MPI.DATATYPE_NULL),
    ]


def case_integer_arguments():
    def set_source(value):
        status = MPI.Status()
        status.Set_source(value)
        return status.source

    functions = [
        lambda n: INT.Create_contiguous(n).size,
        lambda n: INT.Create_vector(2, 1, n).extent,
        lambda n: INT.Create_hvector(2, n, 8).size,
        lambda n: INT.Create_indexed_block(n, [0]).size,
        lambda n: INT.Create_resized(0, n).extent,
        lambda n: INT.Pack(bytes(4), bytearray(8), n, alone),
        lambda n: MPI.Datatype.Match_size(MPI.TYPECLASS_INTEGER, n).name,
        lambda n: len(MPI.Alloc_mem(n)),
        lambda n: len(MPI.buffer.allocate(n)),
        lambda n: MPI.Aint_add(n, 1),
        lambda n: MPI.Exception(n).error_code,
        MPI.Get_error_class,
        set_source,
    ]
    return [each(function, 4, 4.0, np.int16(4), "4", None, 2**70) for function in functions]


def case_arguments_of_the_wrong_type():
    status = MPI.Status()
    functions = [
        status.Get_count,
        status.Get_elements,
        lambda x: status.Set_elements(x, 1),
        lambda x: MPI.Datatype.Get_value_index(x, INT),
        lambda x: INT.Pack_size(1, x),
        lambda x: INT.Pack(x, bytearray(4), 0, alone),
        lambda x: MPI.Alloc_mem(4, x),
        lambda x: alone.Alltoallw([b"", [0], [0], [x]], [bytearray(), [0], [0], [INT]]),
        alone.Get_attr,
        MPI.Comm.Free_keyval,
        MPI.Datatype.f2py,
        MPI.Free_mem,
        MPI.buffer,
        MPI.buffer.frombuffer,
    ]
    return [each(function, None, "text") for function in functions]


def case_values_out_of_range():
    code = MPI.Add_error_class()
    MPI.Add_error_string(code, b"bytes")
    return [
        attempt(INT.Create_darray, 1, 0, [4], [7], [-1], [1]),
        INT.Create_subarray([], [], []).size,
        MPI.Exception(-1).error_code,
        attempt(INT.Dup().Set_name, "a\0b"),
        MPI.Get_error_string(code),
        attempt(MPI.Add_error_string, code, 1),
    ]


def case_keys_of_an_info():
    def with_key(method, key):
        return getattr(MPI.Info.Create({"a": "b"}), method)(key)

    methods = "__contains__", "__getitem__", "__delitem__", "get", "pop"
    keys = "a", b"a", "z", "", "x" * 300, 1
    seen = [[attempt(with_key, method, key) for key in keys] for method in methods]
    return seen, each(MPI.Info.Create({"a": "b"}).Get_nthkey, -1, 0, 1)


def case_displacements():
    flat = INT.Create_resized(0, 0).Commit()
    return each(
        receive_nothing,
        [bytearray(8), 0, 2, INT],
        [bytearray(7), 0, 2, INT],
        [bytearray(8), (1, 3), INT],
        [bytearray(8), None, 3, INT],
        [np.zeros(8, "i")[:2], 1, 3, INT],
        [None, 0, 1, INT],
        [bytearray(8), 0, 1, flat],
        [bytearray(8), [1], INT],
        [bytearray(8), 2**70, INT],
    )


def case_attribute_callbacks_that_raise():
    seen = []
    for make in (alone.Dup, INT.Dup, lambda: MPI.Win.Allocate(4)):
        for error in (ValueError("no"), MPI.Exception(MPI.ERR_TAG)):
            owner = make()
            keyval = owner.Create_keyval(raising(error), raising(error))
            owner.Set_attr(keyval, 1)
            if not isinstance(owner, MPI.Win):
                seen.append(attempt(owner.Dup))
            seen += [attempt(owner.Delete_attr, keyval), owner.Get_attr(keyval)]
    return seen


def case_a_delete_callback_does_not_stop_set_attr_or_free():
    seen = []
    for make in (alone.Dup, INT.Dup, lambda: MPI.Win.Allocate(4)):
        errors = []

        def delete(*_, errors=errors):
            if errors:
                raise errors.pop()

        owner = make()
        keyval = owner.Create_keyval(delete_fn=delete)
        owner.Set_attr(keyval, 1)
        errors.append(ValueError())
        seen += [attempt(owner.Set_attr, keyval, 2), owner.Get_attr(keyval)]
        errors.append(ValueError())
        seen += [attempt(owner.Free), bool(owner), len(errors)]
    return seen


def case_an_attribute_outlives_its_keyval():
    deleted, comm = [], alone.Dup()
    keyval = MPI.Comm.Create_keyval(delete_fn=lambda _, __, value: deleted.append(value))
    comm.Set_attr(keyval, "value")
    MPI.Comm.Free_keyval(keyval)
    return attempt(comm.Delete_attr, keyval), deleted


def case_pickle_hooks():
    seen = []
    for hooks in [(raising(KeyError()),), (None, raising(KeyError())), (lambda _: 3, bytes)]:
        MPI.pickle.__init__(*hooks)
        seen.append(attempt(alone.Dup().sendrecv, 1, 0))
    MPI.pickle.__init__()
    return seen, MPI.Pickle(None, lambda data: type(data).__name__).loads(bytearray())


def case_out_of_band_pickles():
    seen = []
    for options in ({}, {"protocol": 2}, {"dumps": lambda *a, **k: pickle.dumps(*a, **k)}):
        pickler = MPI.Pickle(threshold=8, **options)
        data, buffers = pickler.dumps_oob([np.arange(1, dtype="i"), np.arange(3, dtype="i")])
        seen += [[(type(b) is MPI.buffer, len(b)) for b in buffers]]
        seen += pickler.loads_oob(data, buffers)
    return seen


def case_empty_buffers_have_addresses():
    memory = bytearray(8)
    whole, start = MPI.buffer(memory), MPI.Get_address(memory)
    return [
        [part.address - start for part in (whole[8:], whole[3:3], whole[3:1])],
        MPI.Get_address(memoryview(memory)[5:5]) - start,
        MPI.buffer.allocate(0).address != 0,
        MPI.buffer.fromaddress(4096, 0).address,
        MPI.buffer(b"").readonly,
        (MPI.buffer().address, MPI.buffer().obj, MPI.buffer()[:].address),
        each(MPI.Get_address, None, MPI.BOTTOM, MPI.IN_PLACE),
    ]


def case_special_addresses_are_empty_buffers():
    return [
        (memoryview(special).nbytes, MPI.buffer(special).address, type(special)(special))
        for special in (MPI.BOTTOM, MPI.IN_PLACE)
    ]


def case_a_buffer_as_a_sequence():
    def assigned(item, value):
        memory = MPI.buffer(bytearray(3))
        memory[item] = value
        return bytes(memory)

    memory, values = MPI.buffer(b"abc"), (7, 256, -1, None, b"xy", b"xyz")
    return [
        (98 in memory, 1 in memory, memory in {memory}),
        each(memory.tobytes, None, "F", "anything"),
        each(memory.__getitem__, -1, 3, (0,), None),
        attempt(memory.__delitem__, 0),
        [attempt(assigned, item, value) for item in (0, slice(None)) for value in values],
    ]


def case_dlpack_layouts():
    grid = np.zeros((2, 3))
    arrays = [grid, grid.T, grid[:, ::2], grid[:1, :2], grid[0, ::-1], grid[:0], np.zeros(())]
    arrays += [np.zeros(3, code) for code in "?bHiqefFD"]
    return [each(bytes_sent, *map(kind, arrays)) for kind in (Tensor, OldTensor)]


def case_dlpack_items_keep_their_type():
    seen = []
    for code in "bBhHiIqQfdFD":
        total = np.array([3, 100], code)
        MPI.SUM.Reduce_local(Tensor(np.array([1, 20], code)), Tensor(total))
        seen.append(total)
    return seen


def case_dlpack_refusals():
    fixed = Tensor(read_only(np.zeros(3)))
    return [
        (MPI.buffer(fixed).readonly, bytes_sent(fixed), attempt(receive_nothing, fixed)),
        attempt(receive_nothing, OldTensor(np.zeros(3))),
        attempt(bytes_sent, TensorWithoutCapsule(np.zeros(3))),
    ]


def case_window_arguments():
    window, integer, real = MPI.Win.Allocate(16.0, 4.0), np.zeros(1, "i"), np.zeros(1, "f")
    window.Lock(0, float(MPI.LOCK_SHARED), 0.0)
    seen = [
        attempt(window.Fetch_and_op, integer, real, 0),
        attempt(window.Fetch_and_op, integer, bytes(4), 0),
        attempt(window.Compare_and_swap, integer, real, integer.copy(), 0),
        each(lambda at: window.Fetch_and_op(integer, integer.copy(), 0, at), 1.0, None, "1"),
        attempt(window.Put, integer, 0, (0, 1, "no such code")),
        attempt(window.Set_info, MPI.INFO_NULL),
    ]
    window.Unlock(0)
    seen += [window.attrs[1:], attempt(window.Lock, 0, None)]
    window.Free()
    dynamic = MPI.Win.Create_dynamic()
    seen += [attempt(dynamic.Attach, None), attempt(dynamic.Detach, None)]
    dynamic.Free()
    return seen


def case_handles_on_a_window_share_its_error_handler():
    codes, window = [], MPI.Win.Allocate(4)
    earlier = MPI.Win(window)
    window.Set_errhandler(MPI.Win.Create_errhandler(lambda _, code: codes.append(code)))
    earlier.Call_errhandler(MPI.ERR_OTHER)
    seen = attempt(MPI.Win(window).Lock, 5), earlier.Get_errhandler() == window.Get_errhandler()
    window.Free()
    return seen, codes


def case_pkl5_ignores_a_receive_buffer():
    comm, long = pkl5.Intracomm(alone.Dup()), "x" * 100
    request = comm.isend(long, 0)
    received = comm.recv(bytearray(32)), comm.Dup().sendrecv(long, 0, 0, bytearray(32))
    request.wait()
    return received, isinstance(comm, pkl5.Comm), isinstance(alone, pkl5.Comm)


def described(dtype):
    return str(dtype), dtype.isalignedstruct, dtype.char


def case_dtypes_of_datatypes():
    pair = struct([1, 1], [0, 8], [DOUBLE, INT])
    datatypes = [
        *(MPI.CHAR, MPI.CHAR.Create_contiguous(4), MPI.SHORT_INT, pair),
        *(pair.Create_resized(0, extent) for extent in (12, 16, 32)),
        struct([2, 3], [0, 8], [INT, MPI.CHAR]),
        struct([1, 1], [0, 4], [INT, DOUBLE]),
        INT.Create_vector(2, 1, 2),
        INT.Create_hvector(2, 1, 5),
        INT.Create_indexed([1, 2], [1, 3]),
        INT.Create_hindexed_block(1, [4, 12]),
        INT.Create_subarray([2, 3], [1, 2], [0, 1]),
        INT.Create_darray(1, 0, [4], [MPI.DISTRIBUTE_BLOCK], [-1], [1]),
        MPI.DATATYPE_NULL,
    ]
    return each(lambda datatype: described(dtlib.to_numpy_dtype(datatype)), *datatypes)


def case_dtypes_there_and_back():
    def round_trip(dtype):
        return described(dtlib.to_numpy_dtype(dtlib.from_numpy_dtype(dtype)))

    nested = [("a", "i,d"), ("b", "b")]
    dtypes = "i,i", "i,d", np.dtype("d,i", align=True), nested, np.dtype(nested, align=True)
    return each(round_trip, *dtypes, ("i,d", (2,)), [("a", "i", (2, 2))], "S1", "O", ">i")
