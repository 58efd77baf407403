"""Small programs, each saved and restored within this process, without MPI or files.

Each program has a loop over `step`. It is saved at the top of the fourth iteration, and a second
run replays to there and goes on. That run's `result` must be the same as a plain run's.
"""

import ast
import contextlib
import copy
import re
import sys
import textwrap
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from phoenix._resumable.loops import marking, tracker
from phoenix._resumable.state import mpi_state, refusals, regions, snapshot


class Saved(BaseException):
    pass


def is_over_step(loop):
    return isinstance(loop, ast.For) and "step" in re.findall(r"\w+", ast.unparse(loop.target))


class Run:
    """One run of a program. It is the tracker's listener."""

    def __init__(self, source, monkeypatch, link=None):
        self.link, self.main = link, ModuleType("program")
        monkeypatch.setitem(sys.modules, "program", self.main)
        monkeypatch.setattr(tracker, "_tracker", None)
        module = marking.mark(source, "program.py", "program.py", None)
        self.tracker = tracker.LoopTracker(30, self)
        self.tracker.sites["program.py"] = module.sites
        self.tracker.target = link and link[0]
        driver = SimpleNamespace(lock=contextlib.nullcontext())
        files = SimpleNamespace(reference_to=lambda file: None)
        self.state = snapshot.ProgramState(self.tracker, driver, files)
        self.state.trees.append(module.tree)
        self.state.rebuilt_names |= module.rebuilt
        [self.tracker.forced] = (s.key for s in module.sites if is_over_step(s.node))
        self.tracker.pause(link is None)
        exec(module.code, vars(self.main))

    def note_entry(self, run):
        assert not (run.iterator and run.iterator.obstacle)
        run.entry_state = self.state.note_entry(is_replaying=self.link is not None)

    def wait_at(self, stop):
        if self.link is None and self.tracker.stack[-1].iteration > 3:
            target = tracker.ReplayTarget(self.tracker.position(), False)
            raise Saved(target, copy.deepcopy(self.state.save()))
        if self.tracker.target:
            self.state.restore(regions.outline_of(self.link[1]), self.fetch)
            self.tracker.note_jump(None)

    def fetch(self, buffers):
        self.fetched = buffers
        for buffer, data in zip(buffers, regions.regions_of(self.link[1]), strict=True):
            buffer[:] = data

    def miss(self, cause):
        raise AssertionError(cause)


@pytest.fixture(autouse=True)
def without_mpi(monkeypatch):
    for name in ("windows_of", "save", "restore"):
        monkeypatch.setattr(mpi_state, name, lambda *arguments: {})
    monkeypatch.setattr(refusals, "check_threads_and_children", lambda *arguments: None)


def link_of(source, monkeypatch):
    with pytest.raises(Saved) as saved:
        Run(textwrap.dedent(source), monkeypatch)
    return saved.value.args


def held_by_a_context_manager(make, change, show="repr(held)", definitions=""):
    """A program in which a suspended generator refers to an object that the loop changes."""
    return textwrap.dedent(definitions) + textwrap.dedent(f"""
        import array, collections, contextlib, random
        import numpy as np

        @contextlib.contextmanager
        def report():
            global result
            held = {make}
            yield held
            result = {show}

        with report() as it:
            for step in range(6):
                {change}
    """)


PROGRAMS = {
    "counter": held_by_a_context_manager("collections.Counter()", "it[step % 2] += 1"),
    "bytearray": held_by_a_context_manager("bytearray()", "it.append(step)"),
    "array": held_by_a_context_manager("array.array('d')", "it.append(step)"),
    "random": held_by_a_context_manager("random.Random(1)", "it.random()", "held.random()"),
    "generator": held_by_a_context_manager(
        "np.random.default_rng(1)",
        "it.spawn(1), it.random()",
        "held.spawn(1)[0].random(), held.random()",
    ),
    "random state": held_by_a_context_manager(
        "np.random.RandomState(1)", "it.randn()", "held.randn()"
    ),
    "table": held_by_a_context_manager(
        "pandas.DataFrame({'a': [0.0]})", "it.loc[step] = step", definitions="import pandas"
    ),
    "list subclass": held_by_a_context_manager(
        "Scaled(2)",
        "it.extend([step])",
        definitions="""
            class Scaled(list):
                def __init__(self, factor):
                    self.factor = factor
                def extend(self, items):
                    super().extend(self.factor * item for item in items)
        """,
    ),
    "dicts with attributes": """
        class Both(dict):
            def __init__(self):
                self.__dict__ = self
        class Dotted(dict):
            __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__
        early, dotted = Both(), Dotted(n=0)
        for step in range(6):
            if step == 1:
                late = Both()
            if step:
                early.n = late.n = step
                dotted.n += 1
        result = early["n"], late["n"], dotted.n
    """,
    "item of a long container": """
        def solve():
            for step in range(6):
                pass
            return step
        rows, table = [[] for _ in range(3000)], {(n, 0): [] for n in range(3000)}
        i, j = 2500, 0
        rows[i].append(table[i, j].append(solve()))
        result = rows[i], table[i, j]
    """,
    "values that change ahead of the loop": """
        table = dict.fromkeys(range(7), 1)
        keys = table.keys()
        for step, value in table.items():
            table[(step + 1) % 7] += value
        result = table, list(keys)
    """,
    "proxy": """
        class Wrapper:
            def __init__(self, inner):
                self.inner = inner
            def __getattr__(self, name):
                return getattr(self.inner, name)
        result = []
        for step in range(6):
            if step:
                wrapper.append(step)
            wrapper = Wrapper(result)
    """,
    "hashed objects in a cycle": """
        class Node:
            def __init__(self, key):
                self.key, self.near = key, set()
            def __hash__(self):
                return hash(self.key)
        nodes = [Node((0, 0))]
        for step in range(6):
            nodes.append(Node((step, 1)))
            nodes[-1].near.add(nodes[-2])
            nodes[-2].near.add(nodes[-1])
        result = [nodes[1] in node.near for node in nodes]
    """,
    "own __new__": """
        class Pair(tuple):
            def __new__(cls, x, y):
                return super().__new__(cls, (x, y))
        class Kelvin(float):
            def __new__(cls, celsius):
                return super().__new__(cls, celsius + 273)
        class Sized:
            def __new__(cls, size):
                return super().__new__(cls)
        made = []
        for step in range(6):
            made.append((Pair(step, 1), Kelvin(step), Sized(step)))
        result = [(*pair, float(kelvin)) for pair, kelvin, _ in made]
    """,
    "__getstate__ that leaves out state": """
        class Walker:
            def __getstate__(self):
                return {"age": 0}
        walkers = []
        for step in range(6):
            walkers.append(Walker())
            walkers[-1].age = step
        result = [each.age for each in walkers]
    """,
    "__getstate__ that leaves out a lock": """
        import threading
        class Guarded:
            def __getstate__(self):
                return {"age": self.age}
        made = []
        for step in range(6):
            made.append(Guarded())
            made[-1].age, made[-1].lock = step, threading.Lock()
        result = [each.age for each in made]
    """,
    "weak references": """
        import weakref
        class Parent:
            count = 0
        parent = Parent()
        proxy, reference, dead = weakref.proxy(parent), weakref.ref(parent), weakref.ref(Parent())
        for step in range(6):
            proxy.count += 1
            reference().count += 10
        result = parent.count, dead()
    """,
    "rows of a table": """
        import pandas
        table, rows = pandas.DataFrame({"a": range(6)}), []
        for step in table.itertuples(index=False):
            rows += table.head(1).itertuples()
        result = [row.a for row in rows], step.a
    """,
    "figure with a colour bar": """
        import hashlib, io
        import matplotlib.pyplot as plt
        plt.close("all")
        figure, axes = plt.subplots(figsize=(2, 2))
        image = axes.imshow([[0, 1.0]])
        figure.colorbar(image)
        for step in range(6):
            image.set_clim(0, step + 1)
            plt.title(step)
        plt.savefig(pixels := io.BytesIO(), format="raw")
        result = hashlib.sha256(pixels.getvalue()).digest(), plt.get_fignums()
        plt.close("all")
    """,
    "ctypes and arrays over the same memory": """
        import ctypes
        import numpy as np
        raw, array = (ctypes.c_double * 3)(), np.zeros(3)
        over_raw, over_array = np.ctypeslib.as_array(raw), np.ctypeslib.as_ctypes(array)
        for step in range(6):
            raw[0] += 1
            over_array[0] += 1
        result = over_raw[0], array[0]
    """,
    "itertools.count": """
        import itertools
        numbers, halves = itertools.count(), itertools.count(1, 0.5)
        for step in itertools.count():
            result = next(numbers), next(halves)
            if step == 5:
                break
    """,
    "standard classes": """
        import collections, dataclasses, enum, typing
        class Phase(enum.IntFlag):
            HOT, COLD = 1, 2
        @dataclasses.dataclass(frozen=True, slots=True)
        class Key:
            number: int
        class Row(typing.NamedTuple):
            items: list
        class Recent(collections.deque): pass
        class Groups(collections.defaultdict): pass
        class Marks(set): pass
        first, made = Row([]), []
        for step in range(6):
            first.items.append(Phase.HOT | Phase.COLD)
            made.append((Row([step]), Recent([1], 2), Groups(list, {Key(step): 1}), Marks([1])))
        result = repr((first, made))
    """,
    "replaced method": """
        class Solver:
            def advance(self): return 1
            def leap(self): return 2
        result = []
        for step in range(6):
            if step == 1:
                Solver.advance = Solver.leap
            result.append(Solver().advance())
    """,
    "deleted variable": """
        is_first, result = True, []
        for step in range(6):
            if "is_first" in globals():
                del is_first
                result.append(step)
    """,
    "dunder variable": """
        __total__ = 0
        for step in range(6):
            __total__ += step
        result = __total__
    """,
    "locals": """
        def main(size):
            settings = locals()
            for step in range(6):
                pass
            return settings
        result = main(3)
    """,
    "lambdas in a comprehension": """
        def main():
            scales = [lambda x: k * x for k in (1, 2)]
            for step in range(6):
                last = scales[0](step)
            return last
        result = main()
    """,
    "a short run before the long one": """
        def solve(steps):
            for step in range(steps):
                result.append(step)
        result = []
        for steps in (1, 1, 6):
            solve(steps)
    """,
    "arrays": """
        import numpy as np
        class Tagged(np.ndarray):
            pass
        fixed, columns = np.arange(4.0), np.zeros((2, 3), order="F")
        fixed.flags.writeable = False
        masked, fields = np.ma.array(np.zeros(6), mask=False), np.zeros(6, "i4,f8")
        tagged, second, row = np.zeros(6).view(Tagged), fields["f1"], columns[1]
        for step in range(6):
            masked[step] = np.ma.masked if step % 2 else step
            second[step] = tagged[step] = tagged.last = fixed[step % 4]
            row += step
        result = repr((masked, fields, tagged, columns, fixed.flags.writeable))
    """,
    "scipy": """
        import numpy as np, scipy.integrate, scipy.sparse, scipy.stats
        np.random.seed(1)
        rng = np.random.default_rng(2)
        normal, matrix = scipy.stats.norm(1, 2), scipy.sparse.eye(3, format="csr")
        solver = scipy.integrate.RK45(lambda t, y: -y, 0, [1.0], 100)
        values, result = matrix.data, []
        for step in range(6):
            solver.step()
            values += normal.rvs() + normal.rvs(random_state=rng)
            result.append((solver.y[0], solver.nfev, matrix.sum()))
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_restored_program_has_a_plain_runs_result(name, monkeypatch):
    source = textwrap.dedent(PROGRAMS[name])
    for library in re.findall("pandas|matplotlib", source):
        pytest.importorskip(library)
    monkeypatch.setenv("MPLBACKEND", "agg")
    plain = {"__name__": "plain"}
    exec(source, plain)
    assert Run(source, monkeypatch, link_of(source, monkeypatch)).main.result == plain["result"]


def test_a_csv_reader_that_is_not_over_a_file_is_refused(monkeypatch):
    source = "import csv\nrows = csv.reader('123456')\nfor step in range(6): next(rows)"
    with pytest.raises(refusals.SnapshotRefused, match="`rows` is a reader"):
        link_of(source, monkeypatch)


def test_a_random_generator_that_only_a_cache_holds_is_refused(monkeypatch):
    source = """
        import functools, random
        @functools.lru_cache
        def generator():
            return random.Random(1)
        for step in range(6):
            generator().random()
    """
    with pytest.raises(refusals.SnapshotRefused, match=r"`generator`.*its result in a variable"):
        link_of(source, monkeypatch)
    source = textwrap.dedent(source).replace("for step", "kept = generator()\nfor step")
    restored = Run(source, monkeypatch, link_of(source, monkeypatch)).main
    assert restored.generator() is restored.kept


def test_a_list_that_the_loop_has_dropped_is_not_saved(monkeypatch):
    source = """
        import numpy as np
        blocks = [np.zeros(100_000)]
        for step in range(6):
            blocks = []
    """
    assert link_of(source, monkeypatch)[1]["allocations"] == []


def test_regions_are_fetched_straight_into_the_arrays_that_the_program_goes_on_with(monkeypatch):
    source = textwrap.dedent("""
        import numpy as np
        early = np.zeros(1000)
        for step in range(6):
            early += step
            if step == 1:
                late = np.arange(501.0)[1:]
    """)
    link = link_of(source, monkeypatch)
    run = Run(source, monkeypatch, link)
    early, late = run.main.early, run.main.late
    assert early.flags.owndata and (early == 15).all() and late.tolist() == [*range(1, 501)]
    places = {np.asarray(buffer).ctypes.data for buffer in run.fetched}
    assert {early.ctypes.data, late.ctypes.data} <= places
    assert (late.ctypes.data - dict(regions.outline_of(link[1])["graph"][1])[4000]) % 64 == 0
