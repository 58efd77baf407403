"""Marking a module's loops, and reading what they do with a variable."""

import ast
import textwrap
import time
import traceback

import pytest

from phoenix._resumable.loops import analysis, marking, tracker


class Listener:
    def __init__(self):
        self.entered = []

    def note_entry(self, run):
        self.entered.append(run.site.node.lineno)

    def wait_at(self, stop):
        raise AssertionError(f"nothing asked for {stop}")


def marked(source):
    source = textwrap.dedent(source).lstrip()
    compiled_names = marking.names_given_to_compilers([ast.parse(source)])
    return marking.mark(source, "program.py", "program.py", compiled_names)


def run(source, monkeypatch):
    """Run marked code, and return its globals and the lines of the loops that were followed."""
    monkeypatch.setattr(tracker, "_tracker", None)
    module, listener, namespace = marked(source), Listener(), {"__name__": "program"}
    follower = tracker.LoopTracker(30, listener)
    follower.sites["program.py"] = module.sites
    exec(module.code, namespace)
    assert not follower.stack
    return namespace, listener.entered


EVERY_WAY_OUT = '''
    """A docstring."""
    from __future__ import annotations
    log = []

    def search(limit):
        for i in range(5):
            global found
            found = i
            while (i := i + 1) < 4:
                try:
                    if i == limit:
                        return "returned"
                    if i == 2:
                        continue
                    if i == 3:
                        break
                finally:
                    log.append(i)
            else:
                if i > 4:
                    break
                continue
            log.append([lambda: i for _ in "a"][0]())
        else:
            return "ran out"

    class Holder:
        for name in "ab":
            log.append(name)

    for limit in (1, 9, 3):
        log.append((search(limit), found))
'''


def test_marked_code_does_what_the_original_does(monkeypatch):
    original = {}
    exec(textwrap.dedent(EVERY_WAY_OUT), original)
    namespace, entered = run(EVERY_WAY_OUT, monkeypatch)
    assert (namespace["log"], namespace["__doc__"]) == (original["log"], "A docstring.")
    assert entered[:3] == [31, 6, 9]


def test_inner_loops_run_plain_once_the_first_iterations_have_been_quick(monkeypatch):
    assert run("for i in range(20):\n    for j in (1,): pass", monkeypatch)[1] == [1, *[2] * 8]


def test_an_inner_loop_whose_anchors_are_costly_is_not_noted_at_every_entry(monkeypatch):
    def note_slowly(self, run):
        self.entered.append(run.site.node.lineno)
        time.sleep(0.06)

    monkeypatch.setattr(Listener, "note_entry", note_slowly)
    source = "def f():\n    for j in (1,): pass\nfor i in range(3): [f() for _ in range(50)]"
    assert run(source, monkeypatch)[1].count(2) < 10


def test_a_loop_is_not_stopped_at_its_first_top_although_noting_its_anchors_was_slow(monkeypatch):
    def note_slowly(self, run):
        run.began_at -= 10
        tracker._tracker.pause(True)

    def wait_at(self, stop):
        stopped_at.append(tracker._tracker.stack[-1].iteration)

    stopped_at = []
    monkeypatch.setattr(Listener, "note_entry", note_slowly)
    monkeypatch.setattr(Listener, "wait_at", wait_at)
    run("for i in range(3): pass", monkeypatch)
    assert stopped_at[0] == 2


def test_line_numbers_are_kept(monkeypatch):
    with pytest.raises(ZeroDivisionError) as raised:
        run("for i in (1, 0):\n    x = 1\n    x / i\n", monkeypatch)
    assert traceback.extract_tb(raised.tb)[-1].lineno == 3


def test_a_loop_that_is_entered_very_often_runs_plain(monkeypatch):
    source = "def f():\n    for i in (1,): pass\n[f() for _ in range(1000)]\n"
    assert len(run(source, monkeypatch)[1]) == 100


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("import numba\n@anything\ndef f():\n  for i in x: pass\nfor i in x: pass", [5]),
        ("from numba import njit as n\ndef f():\n  for i in x: pass\ng = n(f)", []),
        ("import numba\ndef main():\n  for i in x: pass\nmain()", [3]),
        ("@torch.compile\ndef f():\n  for i in x: pass", []),
        ("@timed\ndef f():\n  for i in x: pass", [3]),
        ("import numba\n@timed\ndef f():\n  for i in x: pass  # phoenix: checkpoint", [4]),
        ("def f():\n  for i in x: yield\nasync def g():\n  while x: pass", []),
    ],
)
def test_code_for_compilers_and_generators_is_left_alone(source, lines):
    assert [site.node.lineno for site in marked(source).sites] == lines


def test_the_comments_are_read_and_wrong_ones_are_named():
    module = marked("""
        text = "# phoenix: rebuild nothing"
        for a in x:  # phoenix: rebuild plan, self.figure
            # phoenix: checkpoint
            for b in x:
                pass  # phoenix: checkpoint
        # phoenix: rebiuld plan
    """)
    assert module.rebuilt == {"plan", "figure"}
    assert [(s.is_chosen, s.encloses_chosen) for s in module.sites] == [
        (False, True),
        (True, False),
    ]
    assert ["line 5" in module.warnings[0], "line 6" in module.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("source", "is_dead"),
    [
        ("for i in x:\n  f = make()\n  f.use()", True),
        ("for i in x:\n  if i:\n    f, g = make()\n    f.use()", True),
        ("for i in x:\n  with make() as f:\n    f.use()", True),
        ("for i in x:\n  for f in y:\n    f.use()", True),
        ("for i in x:\n  if i:\n    f = make()\n  f.use()", False),
        ("for i in x:\n  f = f.next()", False),
        ("for i in x:\n  f += 1", False),
        ("for f in x:\n  f.use()", False),
        ("while f:\n  f = make()", False),
        ("for i in x:\n  f = make()\nf.use()", False),
        ("try:\n  for i in x:\n    f = make()\nfinally:\n  f.use()", False),
        ("for i in x:\n  try:\n    f = make()\n  except E:\n    pass\n  f.use()", False),
        ("def g(): f.use()\nfor i in x:\n  g()\n  f = make()", False),
        ("def g(f): f.use()\nfor i in x:\n  f = make()\n  g(f)", True),
    ],
)
def test_a_variable_is_dead_only_if_no_path_reads_it_first(source, is_dead):
    module = marked(source)
    assert analysis.is_dead("f", module.sites[0], [module.tree]) == is_dead


@pytest.mark.parametrize(
    ("source", "is_used"),
    [
        ("plan = make()\nplan.use()\nfor i in x: pass", False),
        ("def setup(): plan.use()\nsetup()\nfor i in x: pass", False),
        ("def g(): plan = 1; return plan\nfor i in x: g()", False),
        ("for i in x: plan.use()", True),
        ("def g(): plan.use()\ndef h(): g()\nfor i in x: h()", True),
        ("def g(): plan.use()\nstep = g\nfor i in x: step()", True),
        ("def g(p=plan): p.use()\nfor i in x: g()", True),
        ("class A:\n  def __call__(self): self.plan.use()\nfor i in x: a()", True),
        ("class A:\n  def __init__(s): plan.use()\nclass B(A): pass\nfor i in x: B()", True),
        ("from m import g as h\ndef g(): plan.use()\ng()\nfor i in x: h()", True),
        ("for i in x: getattr(a, 'plan').use()", True),
        ("class A(Base):\n  def forward(self): self.plan.use()\nfor i in x: a()", True),
    ],
)
def test_a_name_is_used_if_any_function_that_the_loop_may_call_reads_it(source, is_used):
    module = marked(source)
    assert ("plan" in analysis.names_used_by(module.sites[0], [module.tree])) == is_used
