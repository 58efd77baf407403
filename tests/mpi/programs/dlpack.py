"""DLPack exporters that build their own tensors. Each case checks its own result."""

import ctypes
import gc
import weakref

import numpy as np
from cases import attempt
from mpi4py import MPI

alone = MPI.COMM_SELF
Destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, Destructor)(
    ("PyCapsule_New", ctypes.pythonapi)
)
NAME = b"dltensor"
events = []
note_capsule = Destructor(lambda _: events.append("capsule"))


class Header(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("offset", ctypes.c_uint64),
        ("context_and_deleter", ctypes.c_void_p * 2),
    )


class Exporter:
    """Owns its tensor's header and memory, which are therefore invalid once it has gone."""

    def __init__(self, **changes):
        self.memory, self.shape = np.arange(8, dtype="u1"), np.array([4])
        fields = {"data": self.memory.ctypes.data, "shape": self.shape.ctypes.data}
        fields |= {"device": (1, 0), "ndim": 1, "kind": 1, "bits": 8, "lanes": 1}
        self.header = Header(**fields | changes)

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, stream=None):
        return new_capsule(ctypes.addressof(self.header), NAME, note_capsule)

    def __del__(self):
        events.append("exporter")


def carried(spec):
    status, room = MPI.Status(), bytearray(16)
    alone.Sendrecv(spec, 0, 0, room, 0, 0, status)
    return list(room[: status.count])


def case_an_exporter_outlives_every_use_of_its_memory():
    def slice_of_buffer(exporter):
        held = [np.asarray(MPI.buffer(exporter)[1:])]
        return held.clear

    def window(exporter):
        return MPI.Win.Create(exporter).Free

    def receive(exporter):
        request = alone.Irecv(exporter, 0)
        return lambda: (alone.Send(b"ab", 0), request.Wait())

    for use in (slice_of_buffer, window, receive):
        events.clear()
        exporter = Exporter()
        finish, reference = use(exporter), weakref.ref(exporter)
        del exporter
        gc.collect()
        assert reference() is not None, use
        finish()
        del finish
        gc.collect()
        assert events == ["capsule", "exporter"], (use, events)


def case_a_byte_offset():
    assert carried(Exporter(offset=3)) == [3, 4, 5, 6]


def case_a_type_that_numpy_lacks_needs_a_datatype():
    bfloat16 = Exporter(kind=4, bits=16)
    assert carried([bfloat16, MPI.BYTE]) == list(range(8))
    assert attempt(carried, bfloat16) == "raised KeyError"


def case_tensors_that_cannot_be_sent():
    for changes in ({"device": (2, 0)}, {"bits": 4}, {"ndim": -1}, {"shape": 0}, {"data": 0}):
        assert attempt(carried, Exporter(**changes)) == "raised BufferError", changes
