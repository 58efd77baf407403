"""Turns a cluster's functions, arguments and results into payloads, and back."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, TypeAlias

from phoenix import _limits
from phoenix._cluster.picklers import WorkPickler
from phoenix._codec.buffer_pool import copy_of
from phoenix.errors import NotSendableError

# Buffers of at least this size stay outside the pickle.
_SEPARATE_BYTES = 32 * _limits.KIB
_SCALARS = frozenset({type(None), bool, int, float, str})


class CompoundPayload:
    """A pickle that is more than its bytes.

    Its large buffers lie beside it, so that they can be sent without a copy. If it has random
    generators, a second pickle follows the first, and lists them.
    """

    def __init__(self, data: bytes, buffers: Sequence[Any]) -> None:
        self.data, self.buffers = data, buffers

    def __len__(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompoundPayload, (self.data, [pickle.PickleBuffer(each) for each in self.buffers])


Payload: TypeAlias = bytes | CompoundPayload


def dumps(
    value: object,
    what: str,
    *,
    copy: bool = True,
    pickler_class: type[pickle.Pickler] = WorkPickler,
) -> Payload:
    """Pickle `value`, which an error calls `what`. Without `copy`, large arrays are shared."""
    if type(value) in _SCALARS or (type(value) is tuple and _SCALARS.issuperset(map(type, value))):
        return pickle.dumps(value, 5)  # which takes a tenth of the time
    file, buffers = io.BytesIO(), []

    def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _SEPARATE_BYTES:
            buffers.append(copy_of(raw) if copy else raw)
        return raw.nbytes < _SEPARATE_BYTES

    pickler = pickler_class(file, 5, buffer_callback=is_kept_inside)
    try:
        pickler.dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise unsendable(what, error) from error
    if generators := getattr(pickler, "generators", None):
        pickler.dump(list(generators))
    return CompoundPayload(file.getvalue(), buffers) if buffers or generators else file.getvalue()


def loads(payload: Payload, generators: list[Any] | None = None, *, copy: bool = False) -> Any:
    """Unpickle a payload, and add its random generators to `generators`.

    Without `copy`, large arrays use the payload's own memory, so it can be loaded only once.
    """
    if isinstance(payload, bytes):
        return pickle.loads(payload)
    buffers = [copy_of(each) for each in payload.buffers] if copy else payload.buffers
    file = io.BytesIO(payload.data)
    unpickler = pickle.Unpickler(file, buffers=buffers)
    value = unpickler.load()
    if generators is not None and file.tell() < len(payload.data):
        generators += unpickler.load()
    return value


def unsendable(what: str, error: Exception) -> NotSendableError:
    return NotSendableError(
        f"{what} cannot be sent: {error}; a function takes along the global variables that it "
        "uses, and an object such as a lock or an open file must be made where it is used"
    )
