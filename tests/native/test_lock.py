"""The extension's lock behaves as `threading.RLock` does."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from phoenix._native._datapath import Lock


def test_it_is_held_until_the_last_release_and_only_by_its_owner():
    lock = Lock()
    with lock, ThreadPoolExecutor(1) as other:
        with lock:
            assert lock._is_owned()
        assert lock._is_owned() and not other.submit(lock._is_owned).result()
        with pytest.raises(RuntimeError, match="un-acquired"):
            other.submit(lock.release).result()
    assert not lock._is_owned()
    with pytest.raises(RuntimeError, match="un-acquired"):
        lock.release()


def test_threads_that_give_up_the_gil_inside_it_never_meet():
    lock, inside = Lock(), []

    def work(number):
        for turn in range(2000):
            with lock:
                inside.append(number)
                if turn % 3:
                    with lock:
                        time.sleep(0)
                assert inside == [number]
                inside.pop()
            if turn % 5 == 0:
                time.sleep(0)
        return turn

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [1999] * 4


@pytest.mark.parametrize("handler_raises", [True, False])
def test_a_signal_handler_runs_during_a_wait_and_may_use_the_lock(handler_raises):
    lock, is_held, is_handled = Lock(), threading.Event(), threading.Event()
    main = threading.get_ident()

    def wait_for_lock():
        with lock:
            return "acquired"

    def handle(number, frame):
        if frame.f_code is wait_for_lock.__code__ and not is_handled.is_set():
            is_handled.set()
            with lock:
                if handler_raises:
                    raise TimeoutError

    def hold():
        with lock:
            is_held.set()
            while not is_handled.wait(0.005):
                if sys._current_frames()[main].f_code is wait_for_lock.__code__:
                    signal.pthread_kill(main, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        with ThreadPoolExecutor(1) as other:
            other.submit(hold)
            is_held.wait()
            if handler_raises:
                with pytest.raises(TimeoutError):
                    wait_for_lock()
            else:
                assert wait_for_lock() == "acquired"
            assert not lock._is_owned()
            assert other.submit(wait_for_lock).result() == "acquired"
    finally:
        signal.signal(signal.SIGUSR1, before)
