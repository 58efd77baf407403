import numpy as np
import pytest
import scipy.sparse

from phoenix import _codec as codec
from tests.support.values import assert_same, through_bytes

PADDED = np.dtype([("a", "u1"), (("title", "b"), ">f8", (2,)), ("c", [("d", "U2")])], align=True)
VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "column": lambda a: a[:, 1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "permuted": lambda a: a.reshape(2, -1, len(a)).transpose(1, 0, 2),
    "0-d": lambda a: a[1, 1, ...],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("side", [4, 100], ids=["inlined", "beside"])
@pytest.mark.parametrize(
    "dtype", ["f8", ">i4", "?", "G", "q", "M8[ms]", ">U3", "S2", PADDED], ids=str
)
def test_arrays_come_back_equal_writable_and_apart(side, dtype):
    whole = np.arange(side * side).reshape(side, side).astype(dtype)
    for view in VIEWS.values():
        received = through_bytes(view(whole))
        assert_same(received, view(whole))
        assert received.dtype.type is whole.dtype.type
        assert received.flags.writeable and received.flags.aligned
        assert not np.shares_memory(received, whole)


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_copied_at_neither_end(order):
    array = np.ones((100, 200), order=order)
    body, [borrowed] = codec.encode({"tile": array})
    assert len(body) < 64 and np.shares_memory(np.asarray(borrowed), array)
    assert (borrowed.format, borrowed.shape) == ("B", (array.nbytes,))
    arrived = bytearray(borrowed)
    received = codec.decode(body, [memoryview(arrived)])["tile"]
    assert np.shares_memory(received, np.asarray(arrived))
    assert received.strides == array.strides


def test_a_slice_of_a_fortran_array_stays_in_fortran_order():
    assert through_bytes(np.ones((100, 100), order="F")[10:, 20:]).flags.f_contiguous


def test_read_only_and_misaligned_buffers_still_give_usable_arrays():
    array = np.arange(5000.0)
    body, [buffer] = codec.encode(array)
    for arrived in (memoryview(bytes(buffer)), memoryview(bytearray(b"x" + bytes(buffer)))[1:]):
        received = codec.decode(body, [arrived])
        assert_same(received, array)
        assert received.flags.writeable and received.flags.aligned


@pytest.mark.parametrize(
    "value",
    [
        *(np.dtype(code).type(1) for code in "?bBhHiIlLqQefdgFDG"),
        np.str_(""),
        np.str_("a\0"),
        np.bytes_(b""),
        np.bytes_(b"a\0"),
        np.void(b"ab"),
        np.datetime64("2002-01-01"),
        np.ones(1, PADDED)[0],
        np.rec.array([(1, 2.0)])[0],
        np.zeros(3, []),
        np.zeros(3, "V0"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scalars_and_odd_dtypes(value):
    assert_same(through_bytes(value), value)


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="new in NumPy 2")
def test_variable_length_strings():
    array = np.array([["a", None], ["é" * 99, ""]], np.dtypes.StringDType(na_object=None)).T
    received = through_bytes(array)
    assert (received.dtype, received.tolist()) == (array.dtype, array.tolist())


@pytest.mark.parametrize("name", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_a_generator_goes_on_where_it_was(name):
    generator = np.random.Generator(getattr(np.random, name)([2**100, 2])).spawn(2)[1]
    generator.spawn(1)
    generator.integers(9, dtype=np.uint32)  # leaves half a word cached
    received = through_bytes(generator)
    assert_same(received.random(9, np.float32), generator.random(9, np.float32))
    assert received.spawn(1)[0].random() == generator.spawn(1)[0].random()


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "coo", "dia", "lil", "dok"])
def test_sparse_arrays(layout, kind):
    for dense in (np.triu(np.arange(24).reshape(4, 6)) * 1j, np.zeros((2, 3), "f4")):
        received = through_bytes(sent := getattr(scipy.sparse, f"{layout}_{kind}")(dense))
        assert type(received) is type(sent)
        assert_same(received.toarray(), dense)


@pytest.mark.parametrize("side", [4, 400])
def test_a_local_copy_is_laid_out_as_a_received_one(side):
    whole = np.arange(side * side, dtype=">f8").reshape(side, side)
    for view in VIEWS.values():
        sent = (1, [view(whole)])
        copied, received = codec.copy(sent), through_bytes(sent)
        assert_same(copied, received)
        [array] = copied[1]
        assert array.flags.f_contiguous == received[1][0].flags.f_contiguous
        assert array.flags.writeable and not np.shares_memory(array, whole)
        assert copied[1] is not sent[1]
