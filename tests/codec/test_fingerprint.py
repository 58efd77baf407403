import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
from hypothesis import given, settings

from phoenix import _codec as codec
from phoenix._codec.fingerprint import describe, fingerprint
from tests.support.values import Point, values


@given(values)
@settings(max_examples=80, derandomize=True, deadline=None)
def test_a_value_and_its_copy_agree(value):
    assert fingerprint(value) == fingerprint(codec.copy(value))
    assert 0 < len(describe(value)) <= 200


def test_different_values_differ():
    array = np.arange(6.0)
    different = [
        *(None, 0, False, 0.0, "0", b"0", 2**20000, (), [], set(), {}, (1, 2), (2, 1), ((1,), 2)),
        *({1: 2}, {2: 1}, Point(1, 2), Point(1, 3), len, print, int, str, np.dtype("f4")),
        *(array, array + 1, array.reshape(2, 3), array.view("i8"), np.dtype("f8"), np.float64(0)),
        *(array.astype("g"), array.astype("g") + 1, np.ones(1, "u1,u1"), np.zeros(1, "u1,u1")),
        *(np.random.default_rng(seed) for seed in (0, 1)),
        *(scipy.sparse.csr_array(np.eye(2) * scale) for scale in (1, 2)),
    ]
    assert len(set(map(fingerprint, different))) == len(different)


def test_order_strides_and_padding_do_not_matter():
    assert fingerprint({1: 2, 3: 4}) == fingerprint({3: 4, 1: 2})
    large = np.arange(600_000.0).reshape(1, 600, -1)
    assert fingerprint(large) == fingerprint(np.asfortranarray(large))
    assert fingerprint(large[..., ::2]) == fingerprint(large[..., ::2].copy())
    padded = np.dtype("u1,f8", align=True)
    dirty = np.full(32, 255, "u1").view(padded)
    dirty["f0"] = dirty["f1"] = 0
    assert fingerprint(dirty) == fingerprint(np.zeros(2, padded))


def test_processes_with_different_hash_seeds_agree():
    program = (
        "from phoenix._codec.fingerprint import fingerprint\n"
        "print(fingerprint([set('abcdefgh'), lambda: 0, object()]))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_unsendable_values_count_by_type():
    assert fingerprint([1, threading.Lock()]) == fingerprint([1, threading.Lock()])
    assert fingerprint([1, threading.Lock()]) != fingerprint([2, threading.Lock()])
    cycle = [1]
    cycle += [cycle, cycle]
    assert fingerprint(cycle) != fingerprint([1])


def test_descriptions_are_short_and_show_no_addresses():
    assert describe((len, "a", object(), np.arange(2))) == "(len, 'a', <object>, array([0, 1]))"
    assert describe(np.zeros((9, 9))).startswith("<float64 array (9, 9)")
    assert describe(np.zeros((9, 9))) != describe(np.eye(9))
    assert describe(partial(len, np.eye(9))).startswith("partial(len, <float64 array (9, 9)")


def test_a_path_has_one_digest_wherever_python_keeps_its_class(monkeypatch):
    digests = set()
    for module in ("pathlib", "pathlib._local"):
        monkeypatch.setattr(type(Path()), "__module__", module)
        digests.add(fingerprint(Path("input.mtx")))
    assert len(digests) == 1
