"""Each program holds one thread at the point where another's step used to be missed."""

import threading

import pytest

from phoenix._comm.blocking import threads

pytestmark = pytest.mark.slow

ARRIVES_AS_THE_RANK_IS_FOUND_STUCK = """
import pathlib, sys, time
from mpi4py import MPI
from phoenix.mpi._startup import lifecycle
comm, cue = MPI.COMM_WORLD, pathlib.Path(sys.argv[1])
if comm.rank == 0:
    engine, waiting = lifecycle.engine(), lifecycle._process.runtime_thread._peer.waiting
    def spin(seen, **_):
        del waiting.spin
        cue.touch()
        while engine.is_stuck:
            engine.progress()
        return waiting.events != seen
    waiting.spin = spin
    comm.recv(source=1)
    time.sleep(2)  # computes, for longer than a report of a deadlock takes
    comm.send("done", 1)
else:
    while not cue.exists():
        time.sleep(0.01)
    comm.send("go", 0)
    print(comm.recv(source=0))
"""

HANDLER_WAITS_INSIDE_A_WAIT = """
import signal, threading, time
from mpi4py import MPI
from phoenix.mpi._startup import lifecycle
comm, main, sleepers = MPI.COMM_WORLD, threading.get_ident(), lifecycle.engine().sleepers
handled = threading.Event()
def handler(*_):
    print(comm.recv(tag=1))
    handled.set()
def other():
    while (outer := sleepers.get(main)) is None:
        time.sleep(0.01)
    signal.pthread_kill(main, signal.SIGUSR1)
    while sleepers.get(main, outer) is outer:
        time.sleep(0.01)
    comm.send("inner", 0, 1)
    handled.wait()
    comm.send("outer", 0, 2)
signal.signal(signal.SIGUSR1, handler)
threading.Thread(target=other).start()
print(comm.recv(tag=2))
"""

HANDLER_INTERRUPTS_A_READ = """
import signal, sys
import numpy as np
from mpi4py import MPI
comm, room = MPI.COMM_WORLD, np.zeros(1)
win, request = MPI.Win.Allocate(8, comm=comm), comm.irecv(tag=9)
win.Set_errhandler(MPI.ERRORS_RETURN)
calls = [
    lambda: comm.send(0, 1), lambda: comm.Ssend(room, 1), lambda: comm.Recv(room), comm.Iprobe,
    comm.Mprobe, comm.Barrier, comm.Ibarrier, request.Wait, request.Test, request.Cancel,
    win.Lock_all, MPI.Finalize,
]
def handler(*_):
    if sys.argv[1] == "abort":
        comm.Abort(7)
    for call in calls:
        try:
            call()
            print("let in", calls.index(call))
        except MPI.Exception as error:
            assert "in the middle of another MPI call" in str(error), error
    print("refused")
def interrupt(frame, event, _):
    if event == "call" and frame.f_code.co_qualname == "Matcher.arrive":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGUSR1)
signal.signal(signal.SIGUSR1, handler)
if comm.rank == 0:
    sys.setprofile(interrupt)
    while sys.getprofile():  # another thread may be the one to read it
        comm.sendrecv(True, 1, source=1)
    comm.send(False, 1)
else:
    while comm.recv(source=0, tag=0):
        comm.send(None, 0)
comm.send("after", 1 - comm.rank, 9)
assert request.wait() == "after" and comm.allreduce(1) == 2
"""

REDUCTION_ABORTS = """
import numpy as np
from mpi4py import MPI
op = MPI.Op.Create(lambda *_: MPI.COMM_WORLD.Abort(7))
MPI.COMM_WORLD.Reduce(np.ones(1), np.ones(1), op)
MPI.COMM_WORLD.Barrier()
"""

CANCELLING_JOINS_THE_WORKER = """
import threading
from mpi4py import MPI
stop = threading.Event()
def work():
    stop.wait()
    request.Complete()
def cancel(is_complete):
    stop.set()
    worker.join()
request, worker = MPI.Grequest.Start(None, None, cancel), threading.Thread(target=work)
worker.start()
request.Cancel()
print(request.Test())
"""


def test_a_message_that_comes_as_a_rank_is_found_stuck_is_no_deadlock(jobs, tmp_path):
    program = jobs.program(ARRIVES_AS_THE_RANK_IS_FOUND_STUCK)
    assert jobs.run("--mpi4py", "-n", 2, program, tmp_path / "cue").stdout == "done\n"


def test_a_wait_goes_on_after_a_signal_handler_has_waited_inside_it(jobs):
    program = jobs.program(HANDLER_WAITS_INSIDE_A_WAIT)
    assert jobs.run("--mpi4py", "-n", 1, program).stdout == "inner\nouter\n"


def test_a_signal_handler_cannot_communicate_in_the_middle_of_a_read(jobs):
    program = jobs.program(HANDLER_INTERRUPTS_A_READ)
    assert jobs.run("--mpi4py", "-n", 2, program, "communicate").stdout == "refused\n"


@pytest.mark.parametrize(
    "source", [HANDLER_INTERRUPTS_A_READ, REDUCTION_ABORTS], ids=["signal", "op"]
)
def test_abort_ends_the_job_from_the_middle_of_another_call(jobs, source):
    job = jobs.run("--mpi4py", "-n", 2, jobs.program(source), "abort", status=7)
    assert "rank 0 called Abort" in job.stderr


def test_other_threads_can_use_mpi_while_a_cancel_function_runs(jobs):
    program = jobs.program(CANCELLING_JOINS_THE_WORKER)
    assert jobs.run("--mpi4py", "-n", 1, program).stdout == "True\n"


def test_an_exiting_main_thread_waits_only_while_a_thread_is_left_to_join(monkeypatch):
    scope = {}
    source = "import sys\ndef _shutdown(): return sys._getframe()"
    exec(compile(source, threading.__file__, "exec"), scope)
    frame, main = scope["_shutdown"](), threading.main_thread()
    for is_daemon in (False, True):
        program = [main, threading.Thread(daemon=is_daemon)]
        monkeypatch.setattr(threads, "of_the_program", program.copy)
        assert threads._waits_for_a_thread(frame) is not is_daemon
