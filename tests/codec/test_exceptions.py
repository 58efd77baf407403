import dataclasses
import json
import subprocess
import threading

import numpy as np
import pytest

import phoenix.testing
from phoenix import _codec as codec
from phoenix._codec.exceptions import pack_exception, unpack_exception
from phoenix.errors import NotOwnedError, RemoteError


class Diverged(ArithmeticError):
    def __init__(self, step, *, residual):
        super().__init__(f"step {step} left {residual}")
        self.residual = residual


def sent(error):
    try:
        raise error
    except BaseException as caught:
        return unpack_exception(codec.copy(pack_exception(caught, "peer 3")))


@pytest.mark.parametrize(
    "error",
    [
        KeyError((1, "a")),
        FileNotFoundError(2, "No such file or directory", "a.mtx"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        SyntaxError("bad", ("f.py", 1, 2, "x y")),
        SystemExit(3),
        json.JSONDecodeError("Expecting value", "x", 0),
        subprocess.CalledProcessError(2, ["ls"]),
        np.linalg.LinAlgError("singular"),
        NotOwnedError("vp 3"),
        Diverged(7, residual=1e9),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_class_text_and_attributes(error):
    received = sent(error)
    assert (type(received), received.args, str(received)) == (type(error), error.args, str(error))
    [note] = vars(received).pop("__notes__")
    assert vars(received) == vars(error)
    assert note.startswith("Raised on peer 3:") and "in sent" in note


def test_a_group_keeps_its_members():
    received = sent(ExceptionGroup("two", [ValueError(1), ExceptionGroup("one", [KeyError(2)])]))
    assert repr(received) == repr(
        ExceptionGroup("two", [ValueError(1), ExceptionGroup("one", [KeyError(2)])])
    )


def test_an_unsendable_argument_becomes_its_description():
    received = sent(ValueError("held", threading.Lock(), np.ones(5000)))
    assert received.args[0] == "held" and "lock" in received.args[1]
    assert received.args[2].sum() == 5000


def test_a_class_defined_in_a_function_is_found():
    class Local(Exception):
        pass

    assert type(sent(Local())) is Local


NUMPY_FAULTS = {
    "axis": lambda: np.ones(3).sum(axis=2),
    "memory": lambda: np.empty(2**50),
    "output cast": lambda: np.add(1.5, 1, out=np.zeros(1, int)),
    "input cast": lambda: np.add(np.ones(1), 1, dtype=int),
    "no loop": lambda: np.multiply(np.array(["a"]), np.ones(1)),
    "promotion": lambda: np.result_type("M8[s]", float),
}


@pytest.mark.parametrize("fault", NUMPY_FAULTS)
def test_numpy_exceptions_keep_their_class_text_and_notes(fault):
    with pytest.raises((ValueError, TypeError, MemoryError)) as raised:
        NUMPY_FAULTS[fault]()
    error = raised.value
    error.add_note("in step 4")
    for received in sent(error), sent(sent(error)):
        assert isinstance(received, type(error)) and not isinstance(received, RemoteError)
        assert (type(received).__name__, str(received)) == (type(error).__name__, str(error))
        assert received.__notes__[0] == "in step 4"


def test_slots_travel():
    received = sent(np.exceptions.AxisError(2, 1))
    assert (type(received), received.axis, received.ndim) == (np.exceptions.AxisError, 2, 1)


def from_elsewhere(error, name="elsewhere:Missing"):
    """As a peer gets `error` if it has not defined its class."""
    ((_, *bases), *state), origin = pack_exception(error, "peer 3")
    return unpack_exception((((name, *bases), *state), origin))


@pytest.mark.parametrize("name", ["elsewhere:Missing", "builtins:dict"])
@pytest.mark.parametrize(
    "bases", [(KeyError,), (ValueError, IndexError), (OSError,), (BaseException,), (Exception,)]
)
def test_an_unknown_class_keeps_its_bases_text_and_notes(name, bases):
    missing = type("Missing", bases, {"__str__": lambda self: f"code {self.args[0]}"})
    for code in (1, 2):
        error = missing(code)
        error.add_note("in step 4")
        received = from_elsewhere(error, name)
        assert all(isinstance(received, base) for base in bases)
        assert isinstance(received, Exception) == isinstance(error, Exception)
        assert isinstance(received, RemoteError) == (bases == (Exception,))
        assert (str(received), repr(received)) == (f"code {code}", repr(error))
        assert received.__notes__[0] == "in step 4"


def test_a_class_that_cannot_be_rebuilt_gives_its_nearest_base():
    class Final(ZeroDivisionError):
        def __init_subclass__(cls):
            raise TypeError("final")

        def __str__(self):
            return f"locked: {self.args[0].locked()}"

    received = sent(Final(threading.Lock()))
    assert isinstance(received, ZeroDivisionError) and str(received) == "locked: False"


def test_a_frozen_exception_gets_its_note():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        step: int

    received = sent(Frozen(3))
    assert (type(received), received.step, len(received.__notes__)) == (Frozen, 3, 1)


def test_every_peer_catches_a_numpy_exception_as_its_base():
    async def main():
        with pytest.raises(MemoryError, match="Unable to allocate"):
            await phoenix.map(np.empty, [2**50])
        with pytest.raises(ValueError, match="axis 2 is out of bounds"):
            await phoenix.once(NUMPY_FAULTS["axis"])

    phoenix.testing.run(main)
