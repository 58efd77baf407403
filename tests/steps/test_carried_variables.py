"""The variables that a loop carries are caught, in tests and in real jobs, and no others."""

import re
import runpy
import textwrap

import pytest

from phoenix.errors import UsageError
from phoenix.testing._simulation import Simulation, _SimulatedMachine

PROGRAM = """
import logging, random, weakref
from functools import partial, wraps
import numpy as np
import phoenix

history, log = [], logging.getLogger("solver")

def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
    return add

calls, scratch = 0, np.zeros(3)

def count():
    global calls
    calls += 1

def remember(n):
    history.append(n)

def collect(n, seen=[]):
    seen.append(n)

def noise(depth=2):
    return noise(depth - 1) if depth else np.random.rand()

def doubled(history):
    history.append(0)
    scratch[:] = len(history)
    return 2 * scratch

class Solver:
    def advance(self):
        self.note()

    def note(self):
        count()

class Sampler:
    made = total = 0

    def __call__(self):
        self.total += 1

    def trial(self):
        return np.random.rand()

class Settings(dict):
    __slots__ = ("__weakref__",)
    __getattr__ = dict.__getitem__

def logged(function):
    @wraps(function)
    def wrapper():
        history.append(0)
        return function()
    return wrapper

sampler, add_one, record, logged_count = Sampler(), counter(), history.append, logged(count)

def twice(function):
    function()
    function()

def advance(solver):
    solver.advance()

def traced(function):
    def wrapper():
        return function()
    return wrapper

traced_count = traced(count)
ACTIONS = {{"count": count}}
HOOKS = [lambda: history.append(0)]

async def main():
    state, x, array, items = {{"u": np.zeros(3), "v": np.zeros(3)}}, 0, np.zeros(3), []
{before}
    async for i in phoenix.steps(range(4), state):
        n = await phoenix.once(abs, i + 1)
{body}
{after}
"""
COUNTED = "calls (a global of count)"


@pytest.fixture(autouse=True, params=[True, False], ids=["tested", "real"])
def is_strict(request, monkeypatch):
    monkeypatch.setattr(_SimulatedMachine, "is_strict", request.param)
    return request.param


def carried(tmp_path, before, body, after):
    parts = {"before": (before, 4), "body": (body, 8), "after": (after, 4)}
    indented = {name: textwrap.indent(text, " " * depth) for name, (text, depth) in parts.items()}
    (tmp_path / "program.py").write_text(PROGRAM.format(**indented))
    job = Simulation(1)
    try:
        job.run(runpy.run_path(str(tmp_path / "program.py"))["main"])
        complaints = job.notices
    except UsageError as error:
        complaints = [str(error)]
    return re.search(r"py, line \d+ carries (.*) from one", complaints[0])[1] if complaints else ""


@pytest.mark.parametrize(
    ("before", "body", "after", "names"),
    [
        ("", "x += n", "", "x"),
        ("", "state['d'] = n - x\nx = n", "", "x"),
        ("", "array += n\nitems.append(n)", "", "array, items"),
        ("", "array[i % 3] = n", "", "array"),
        ("", "if i == 1:\n    x = n", "return x", "x"),
        ("", "if i == 2:\n    break\nx = n", "return x", "x"),
        ("", "try:\n    x = 1 // (2 - i) + n\nexcept Exception:\n    pass", "return x", "x"),
        ("def add():\n    items.append(1)", "add()", "", "items"),
        ("u, v = state['u'], state['v']", "u, v = v, u", "", "u, v"),
        ("u = state['u']", "u = state['u'] = u + n", "", "u"),
        ("rng = np.random.default_rng(0)", "state['r'] = rng.random()", "", "rng"),
        ("field = np.zeros((100, 100))", "field[37, 41] += n", "", "field"),
        ("rates = (0.5**k for k in range(9))", "state['r'] = next(rates)", "", "rates"),
        ("file = open(__file__)", "state['r'] = file.readline()", "file.close()", "file"),
        ("file = open(__file__)", "state['r'] = next(file)", "file.close()", "file"),
        ("callback = [].append", "callback(n)", "", "callback"),
        ("callback = counter()", "callback()", "", "callback"),
        ("", "history.append(n)", "", "history"),
        ("", "state['r'] = np.random.rand()", "", "the generator of np.random.rand"),
        ("", "state['r'] = random.random()", "", "the generator of random.random"),
        ("", "count()", "", COUNTED),
        ("", "remember(n)", "", "history (a global of remember)"),
        ("", "collect(n)", "", "a default argument of collect"),
        ("", "remember(len(history))", "", "history"),
        ("", "state['r'] = noise()", "", "the generator of np.random.rand"),
        ("solver = state['s'] = Solver()", "solver.advance()", "", COUNTED),
        ("", "twice(count)", "", COUNTED),
        ("", "twice(lambda: count())", "", COUNTED),
        ("", "def inner():\n    count()\ninner()", "", COUNTED),
        ("", "ACTIONS['count']()", "", COUNTED),
        ("", "for hook in HOOKS:\n    hook()", "", "history (a global of <lambda>)"),
        ("", "traced_count()", "", COUNTED),
        ("action = partial(twice, count)", "action()", "", COUNTED),
        ("", "sorted([1], key=remember)", "", "history (a global of remember)"),
        ("solver = Solver()", "advance(solver)", "", COUNTED),
        ("state['s'] = Solver()", "state['s'].advance()", "", COUNTED),
        ("", "Solver().advance()", "", COUNTED),
        ("", "sampler()", "", "sampler"),
        ("", "add_one()", "", "add_one"),
        ("", "record(n)", "", "record"),
        ("", "Sampler.made += 1", "", "Sampler"),
        ("", "logged_count()", "", f"{COUNTED}, history (a global of wrapper)"),
        ("f = np.vectorize(lambda _: count() or 0)", "f(n)", "", COUNTED),
        ("", "task = partial(twice, count)\ntask()", "", COUNTED),
        ("state['s'] = Settings(f=count)", "state['s']['f']()", "", COUNTED),
        ("", "await phoenix.once(abs, twice(count) or 0)", "", COUNTED),
    ],
)
def test_these_are_carried(tmp_path, before, body, after, names):
    assert carried(tmp_path, before, body, after) == names


@pytest.mark.parametrize("draw", ["stats.norm.rvs()", "stats.norm(n).rvs()"])
def test_a_real_job_catches_a_librarys_use_of_the_global_generator(tmp_path, is_strict, draw):
    names = carried(tmp_path, "from scipy import stats", f"state['r'] = {draw}", "")
    assert names == ("" if is_strict else "NumPy's global generator")


@pytest.mark.parametrize(
    ("before", "body", "after"),
    [
        ("", "x = n\nstate['x'] = x", "return x, i, n"),
        ("", "x = n\nif i == 2:\n    break", "return x"),
        ("", "if i % 2:\n    x = n\nelse:\n    x = -n", "return x"),
        ("", "if (x := n) > 1:\n    state['x'] = x", ""),
        ("", "array[:] = n\nstate['s'] = array.sum()", ""),
        ("", "np.add(state['u'], n, out=array)\nstate['s'] = array.sum()", ""),
        ("", "state['s'] = [x for x in range(n)]\nx = n", ""),
        ("", "for x in range(n):\n    pass\nstate['x'] = x", ""),
        ("def scaled(vps):\n    return x", "x = n\nawait phoenix.gather(scaled)", ""),
        ("u, inner = state['u'], state['v'][1:]", "u += n\ninner += u[:2]", "return u"),
        ("store = phoenix.Store('s')", "store[0] = n", ""),
        ("", "await phoenix.once(random.random)\nawait phoenix.once(lambda: random.random())", ""),
        ("", "state['r'] = np.random.default_rng(i).random()", ""),
        ("", "state['r'] = doubled([n])", ""),
        ("", "await phoenix.once(count)\nawait phoenix.once(lambda: remember(n))", ""),
        ("", "await phoenix.once(partial(twice, count))\nawait phoenix.once(twice, count)", ""),
        ("", "def inner():\n    count()\nawait phoenix.once(inner)", ""),
        ("solver = Solver()", "await phoenix.once(solver.advance)", ""),
        ("", "state['r'] = sorted([[n]], key=lambda each: doubled(each)[0])", ""),
        ("from scipy import stats", "state['r'] = stats.norm.rvs(random_state=i)", ""),
        ("from scipy import stats", "await phoenix.once(lambda: stats.norm.rvs())", ""),
        ("s = state['s'] = Sampler()", "s.total += await phoenix.once(s.trial)", ""),
        ("state['s'] = Sampler()", "state['r'] = await phoenix.once(state['s'].trial)", ""),
        ("", "task = partial(remember, n)\nawait phoenix.once(task)", ""),
        ("", "task = lambda: remember(n)\nawait phoenix.once(task)", ""),
        ("kept = Settings(a=1)\nproxy = weakref.proxy(kept)", "state['r'] = proxy['a']", ""),
        ("gone = [weakref.proxy(Solver())]", "state['r'] = len(gone)", ""),
        ("", "log.info('%d', n)", ""),
        ("file = open(__file__ + '.log', 'w')", "print(n, file=file)", "file.close()"),
        ("state['h'] = []\ncallback = state['h'].append", "callback(n)", ""),
    ],
)
def test_these_are_not(tmp_path, before, body, after):
    assert carried(tmp_path, before, body, after) == ""
