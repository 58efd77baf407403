"""A cluster as an executor, while its peers stay."""

import asyncio
import functools
import gc
import importlib
import itertools
import os
import random
import sys
import threading
import traceback
import weakref
from concurrent.futures import CancelledError, wait

import numpy as np
import pytest

import phoenix
from tests.support.jobs import wait_until


def test_closures_and_local_classes_travel_both_ways(shared):
    class Point:
        def __init__(self, x):
            self.x = x

    offset, method = 10, Point.__init__
    moved = shared.submit(lambda point, by: Point(point.x + by + offset), Point(1), by=2).result()
    assert (type(moved), moved.x, Point.__init__) == (Point, 13, method)
    assert list(shared.map(pow, range(3000), itertools.repeat(2))) == [n**2 for n in range(3000)]


def test_arrays_are_taken_at_submit_and_come_back_writable(shared):
    array = np.ones(300_000)
    future = shared.submit(lambda values: np.multiply(values, 2, out=values), array)
    array[:] = 5
    result = future.result()
    assert result.flags.writeable and (result == 2).all() and (array == 5).all()


def test_each_task_has_its_own_copy_of_the_functions_arrays_and_classes(shared):
    class Tally:
        pass

    def count(_):
        values[0] += 1
        Tally.calls = getattr(Tally, "calls", 0) + 1
        return values[0], Tally.calls

    values = np.zeros(10_000)
    assert set(shared.map(count, range(300))) == {(1, 1)}


def test_tasks_draw_different_random_numbers_or_a_warning_says_why_not(shared, capsys):
    rng = np.random.default_rng(0)
    for draw in (np.random.normal, random.random):
        assert len(set(shared.map(lambda _, draw=draw: draw(), range(20)))) == 20
    assert len(set(shared.map(lambda own: (own.random(), id(rng))[0], rng.spawn(20)))) == 20
    assert capsys.readouterr().err == ""
    assert len(set(shared.map(lambda _: rng.random(), range(20)))) == 1
    assert "draw the same random numbers" in capsys.readouterr().err


def test_a_cached_function_can_call_itself(shared):
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert shared.submit(fibonacci, 50).result() == 12586269025


def test_an_exception_that_cannot_be_inspected_still_ends_its_task(shared):
    class Hostile(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    def fail():
        raise Hostile

    assert "raised a Hostile, which cannot be sent" in str(shared.submit(fail).exception())


def test_an_error_shows_the_users_frames_first_and_leaves_the_cluster(shared):
    class Odd(Exception):
        def __init__(self, one, other):
            super().__init__(f"{one} and {other}")

    def fail():
        raise Odd(1, 2)

    error = shared.submit(fail).exception()
    lines = "".join(traceback.format_exception(error)).splitlines()
    assert (type(error), str(error)) == (Odd, "1 and 2")
    assert lines[2].startswith(f'  File "{__file__}"') and lines[3] == "    raise Odd(1, 2)"
    assert "inside a task" in str(shared.submit(sys.exit).exception())
    assert shared.submit(abs, -1).result() == 1


def test_what_cannot_be_sent_is_named(shared):
    async def main():
        pass

    with pytest.raises(phoenix.NotSendableError, match="an argument of abs cannot be sent"):
        shared.submit(abs, threading.Lock())
    with pytest.raises(phoenix.NotSendableError, match="the result of the task cannot be sent"):
        shared.submit(threading.Lock).result()
    with pytest.raises(phoenix.NotSendableError, match="only in the process that made it"):
        shared.submit(lambda: shared)
    with pytest.raises(TypeError, match=r"give an async one to cluster\.run"):
        shared.submit(main)


def test_output_comes_before_the_result(shared, capsys):
    shared.submit(lambda: (print("out", end=""), print("err", file=sys.stderr))).result()
    assert capsys.readouterr() == ("out", "err\n")


def test_peers_import_from_the_present_path_and_an_edit_is_noticed(
    shared, tmp_path, monkeypatch, capsys
):
    (tmp_path / "late_module.py").write_text("def answer(): return 42")
    monkeypatch.syspath_prepend(tmp_path)
    answer, times, said = importlib.import_module("late_module").answer, itertools.count(1), []

    def edit_and_call():
        os.utime(tmp_path / "late_module.py", (0, next(times)))
        assert shared.submit(answer).result() == 42
        said.append(capsys.readouterr().err)
        return "late_module.py has changed" in "".join(said)

    wait_until(edit_and_call, "the warning")


def test_it_serves_an_asyncio_loop(shared):
    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(shared, abs, -n) for n in range(3)))

    assert asyncio.run(main()) == [0, 1, 2]


def test_a_long_task_does_not_hold_up_those_behind_it(shared, gate):
    def work(n):
        return gate.wait("long") if n == 5 else n

    list(shared.map(work, range(10, 2000)))  # from which the function seems short
    futures = [shared.submit(work, n) for n in range(500)]
    assert [future.result() for future in futures[6:]] == list(range(6, 500))
    assert not futures[5].done()


def test_waiting_tasks_can_be_cancelled_and_running_ones_interrupted(shared, gate, await_arrival):
    def block():
        return gate.wait("task")

    futures = [shared.submit(block) for _ in range(4)]
    await_arrival("task", 2)
    assert [future.cancel() for future in futures[:3]] == [False, False, True]
    shared.interrupt()
    assert not wait(futures).not_done and futures[3].cancelled()
    with pytest.raises(CancelledError, match=r"block\(\) was interrupted"):
        futures[0].result()
    assert shared.submit(abs, -1).result() == 1


def test_map_reads_only_as_far_as_its_buffer_and_frees_what_it_has_given(shared):
    items = itertools.count()
    results = shared.map(lambda n: np.full(3, n), items, buffersize=4)
    first = weakref.ref(next(results))
    assert next(results)[0] == 1 and next(items) == 6
    assert shared.peers  # so the client's thread has moved on from those results
    gc.collect()
    assert first() is None


def test_the_view_shows_each_peer(shared):
    assert repr(shared) == "<Cluster of 2 peers>"
    assert all(f"<td>{peer.pid}</td>" in shared._repr_html_() for peer in shared.peers)
    assert os.path.exists(shared.job_file)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"peers": 0}, ValueError, "at least 1 peer"),
        ({"peers": "2"}, TypeError, "must be an int"),
        ({"workers": 2}, TypeError, "there is no option 'workers'"),
        ({"checkpoint_dir": "x"}, phoenix.UsageError, "needs a program in a file"),
        ({"recover": False}, phoenix.UsageError, "always recovers"),
        ({"grace": -1}, phoenix.UsageError, "--grace: '-1' is not a number above 0"),
    ],
)
def test_wrong_options_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        phoenix.Cluster(**options)
