"""A loop's state is restored in place, so that other names for its parts stay right."""

import argparse
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

from phoenix._api.steps.loop_state import LoopState
from phoenix._codec.deep_fingerprint import deep_fingerprint
from phoenix._codec.pickling import pickle_only_if
from phoenix.errors import NotSendableError


@dataclass(slots=True)
class Slots:
    x: int = 0
    y: int = 0


class Cached:
    """It leaves out of its pickle what it can make again."""

    def __init__(self):
        self.n, self.cache = 0, {"unsendable": (n for n in "")}

    def __getstate__(self):
        return {"n": self.n}


def jumped(make, change):
    """Return a member's state after `change`, a joiner's after the jump, and the joiner's parts."""
    ahead, behind = make(), make()
    member, joiner, parts = LoopState(ahead, ""), LoopState(behind, ""), dict(behind)
    change(ahead)
    assert joiner.restore(member.save()) is None
    assert member.digests() == joiner.digests()
    return ahead, behind, parts


PLAIN = {
    "array": (lambda: np.zeros((3, 2), order="F"), lambda x: x.fill(2)),
    "list": (lambda: [1, [2]], lambda x: x[1].append(x.pop(0))),
    "dict": (lambda: {"a": 1}, lambda x: x.update(b=x.pop("a"))),
    "set": (lambda: {1}, lambda x: x.add(2)),
    "bytearray": (bytearray, lambda x: x.extend(b"ab")),
    "deque": (lambda: deque([1], 2), lambda x: x.extend([2, 3])),
    "counter": (Counter, lambda x: x.update("aab")),
    "ordered": (lambda: OrderedDict(a=1, b=2), lambda x: x.move_to_end("a")),
    "defaults": (lambda: defaultdict(list), lambda x: x[1].append(2)),
    "slots": (Slots, lambda x: (setattr(x, "x", 3), delattr(x, "y"))),
    "namespace": (lambda: SimpleNamespace(a=1), lambda x: vars(x).update(b=vars(x).pop("a"))),
    "options": (argparse.Namespace, lambda x: setattr(x, "rate", 0.5)),
    "own pickle": (Cached, lambda x: setattr(x, "n", 4)),
    "random": (lambda: random.Random(1), random.Random.random),
    "generator": (lambda: np.random.default_rng(1), lambda x: (x.random(), x.spawn(2))),
    "legacy": (lambda: np.random.RandomState(1), lambda x: x.normal()),
    "sparse": (lambda: scipy.sparse.csr_array(np.eye(2)), lambda x: x.data.fill(5)),
}


@pytest.mark.parametrize("kind", PLAIN)
@pytest.mark.parametrize("allows_pickle", [True, False])
def test_a_part_that_the_loop_changes_in_place_is_refilled(kind, allows_pickle):
    make, change = PLAIN[kind]
    with pickle_only_if(allows_pickle):
        ahead, behind, parts = jumped(lambda: {"x": make()}, lambda state: change(state["x"]))
    assert behind["x"] is parts["x"]
    assert deep_fingerprint(parts["x"]) == deep_fingerprint(ahead["x"]) != deep_fingerprint(make())


@pytest.mark.parametrize("allows_pickle", [True, False])
def test_swapped_buffers_and_new_views_are_of_this_peers_own_arrays(allows_pickle):
    def change(state):
        state["u"][:] = 1, 2, 3, 4
        state.update(u=state["v"], v=state["u"], inner=[state["u"][2:0:-1]], new=np.ones(2))

    with pickle_only_if(allows_pickle):
        _, state, parts = jumped(lambda: {"u": np.zeros(4), "v": np.zeros(4)}, change)
    assert state["u"] is parts["v"] and state["v"] is parts["u"]
    state["inner"][0] *= 10
    assert parts["u"].tolist() == [1, 20, 30, 4]


def test_new_objects_keep_what_they_share_or_are_refused():
    def change(state):
        state["a"] = state["b"] = []

    _, state, _ = jumped(dict, change)
    assert state["a"] is state["b"]
    with pickle_only_if(False), pytest.raises(NotSendableError, match="one list in two places"):
        jumped(dict, change)


def test_paths_do_not_depend_on_the_order_of_a_dict():
    ahead, behind = dict.fromkeys("ab", []), dict.fromkeys("ba", [])  # noqa: RUF024
    member, joiner = LoopState(ahead, ""), LoopState(behind, "")
    ahead["a"].append(1)
    assert (joiner.restore(member.save()), behind) == (None, ahead)


@pytest.mark.parametrize("other", [{}, {"x": np.zeros(3)}, {"x": [0, 0]}])
def test_a_state_of_another_form_is_not_filled(other):
    lack = LoopState(other, "").restore(LoopState({"x": np.zeros(2)}, "").save())
    assert lack.startswith("state['x'] must hold")


class Table:
    """Its pickle leaves out an index, which it makes again from its rows."""

    def __init__(self, rows):
        self.__setstate__({"rows": rows})

    def __getstate__(self):
        return {"rows": self.rows}

    def __setstate__(self, saved):
        self.rows, self.index = saved["rows"], {row: n for n, row in enumerate(saved["rows"])}


def test_setstate_sees_the_restored_content_of_what_it_is_given():
    def change(state):
        state["old"].rows.append("b")
        state["new"] = Table(state["old"].rows)

    _, behind, _ = jumped(lambda: {"old": Table(["a"])}, change)
    assert behind["old"].index == behind["new"].index == {"a": 0, "b": 1}


def dict_with_holes(keys):
    made = dict.fromkeys([-2, -1, *keys])
    del made[-2], made[-1]
    return made


@pytest.mark.parametrize("kind", [list, deque, set, OrderedDict.fromkeys, dict_with_holes])
def test_an_iterator_over_an_unchanged_container_outlasts_a_jump(kind):
    state = {"todo": kind(range(5))}
    loop_state, items = LoopState(state, ""), iter(state["todo"])
    next(items)
    assert loop_state.restore(loop_state.save()) is None
    assert list(items) == [1, 2, 3, 4]
