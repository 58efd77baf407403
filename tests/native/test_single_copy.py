"""Large buffers go straight from process to process, or through the ring if the kernel refuses."""

import errno
import mmap
import os
import struct
import textwrap
from pathlib import Path

import pytest

from phoenix._native._datapath import locate, read_remote, revoke_locations, write_remote

# The fields of a location, as in single_copy.c.
LOCATION = struct.Struct("=QQ16sQQ")


def test_a_part_of_a_located_buffer_is_read_and_written():
    theirs, mine = bytearray(b"0123456789"), bytearray(3)
    assert read_remote(locate(theirs), 7, mine) == 0
    assert write_remote(locate(theirs), 1, b"ab") == 0
    assert (theirs, mine) == (b"0ab3456789", b"789")


@pytest.mark.parametrize("offset", [-1, 8, 11])
def test_no_copy_goes_beyond_the_located_buffer(offset):
    memory = bytearray(30)
    assert write_remote(locate(memoryview(memory)[10:20]), offset, b"abc") == errno.EINVAL
    assert memory == bytes(30)


def test_a_process_that_lacks_the_mark_is_not_written_to():
    memory = bytearray(3)
    pid, mark_address, _, address, size = LOCATION.unpack(locate(memory))
    strangers = LOCATION.pack(pid, mark_address, bytes(16), address, size)
    assert write_remote(strangers, 0, b"abc") == errno.ESRCH
    assert write_remote(strangers[:-1], 0, b"abc") == errno.EINVAL
    assert memory == bytes(3)


def test_a_revoked_location_cannot_be_read():
    theirs = bytearray(b"abc")
    location = locate(theirs)
    revoke_locations()
    assert read_remote(location, 0, bytearray(3)) == errno.ESRCH
    assert read_remote(locate(theirs), 0, bytearray(3)) == 0


def test_memory_that_cannot_be_written_is_an_error():
    with mmap.mmap(-1, 4096, prot=mmap.PROT_READ) as memory:
        assert write_remote(locate(memory), 0, b"abc") == errno.EFAULT


PRELUDE = """
import ctypes, errno, platform, struct
import numpy as np

from phoenix._native import _datapath
from phoenix.mpi import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
driver, outcomes = comm._context.driver, []
after_copy = lambda: None

def noting(copy):
    def noted(*arguments):
        outcomes.append(copy(*arguments))
        after_copy()
        return outcomes[-1]
    return noted

_datapath.read_remote = noting(_datapath.read_remote)
_datapath.write_remote = noting(_datapath.write_remote)

def refuse(*calls):
    '''Have seccomp answer these system calls with EPERM, on every thread of this process.'''
    seccomp, readv = {"x86_64": (317, 310), "aarch64": (277, 270)}[platform.machine()]
    steps = [(0x20, 0, 0, 0)]  # load the call's number
    for call in calls:  # if it is this one, return the error
        steps += [(0x15, 0, 1, readv + (call == "write")), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    steps.append((0x06, 0, 0, 0x7FFF0000))  # allow it
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, long = ctypes.CDLL(None), ctypes.c_long
    assert libc.prctl(38, long(1), long(0), long(0), long(0)) == 0  # PR_SET_NO_NEW_PRIVS
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert libc.syscall(long(seccomp), long(1), long(1), program) == 0

def values(rank, count):
    return np.random.default_rng([rank, count]).integers(0, 50, count, np.uint8)

def exchange_and_reduce():
    for count in (131_073, 600_001, 4_200_003):
        got = np.full(count + 5, 255, np.uint8)
        comm.Sendrecv(values(rank, count), (rank + 1) % size, 0, got, (rank - 1) % size)
        assert (got[:count] == values((rank - 1) % size, count)).all()
        assert (got[count:] == 255).all()
        if rank < 2:  # a blocking receive helps with the copy
            comm.Recv(got, 0) if rank else comm.Send(values(9, count), 1)
            assert not rank or (got[:count] == values(9, count)).all()
        total, mine = np.zeros(count, np.uint8), values(rank, count)
        comm.Allreduce(mine, total)
        comm.Allreduce(MPI.IN_PLACE, mine)
        assert (total == sum(values(each, count) for each in range(size))).all()
        assert (mine == total).all()

comm.alltoall([None] * size)  # opens the links
"""


def run(jobs, source, *flags, ranks=2, status=0):
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if yama.exists() and int(yama.read_text()) > (2 if os.geteuid() == 0 else 0):
        pytest.skip("Yama forbids copies between the ranks")
    return jobs.run(
        "-n", ranks, *flags, jobs.program(PRELUDE + textwrap.dedent(source)), status=status
    )


@pytest.mark.parametrize("ranks", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))])
def test_large_buffers_bypass_the_ring_and_still_count_as_traffic(jobs, ranks):
    source = """
        exchange_and_reduce()
        assert outcomes and not any(outcomes)
        peer = driver.peers[(rank + 1) % size]
        assert driver.transport.stats().traffic[peer][0] > 3_700_000
        if size == 2:
            assert min(driver.transport.stats().traffic[peer]) > 10_000_000
            assert driver.transport._links[peer].ring.written_bytes < 500_000
    """
    run(jobs, source, ranks=ranks)


@pytest.mark.parametrize("calls", ["'read', 'write'", "'write'"])
def test_a_rank_that_is_refused_tries_only_once_and_loses_nothing(jobs, calls):
    source = f"""
        if rank == 1:
            refuse({calls})
        exchange_and_reduce()
        assert [each for each in outcomes if each] == [errno.EPERM] * rank
    """
    run(jobs, source)


def test_tcp_alone_means_no_single_copy(jobs):
    run(jobs, "exchange_and_reduce(); assert not outcomes", "--transport", "tcp")


def test_a_message_that_is_too_long_fills_only_the_buffer(jobs):
    source = """
        if rank == 0:
            comm.Send(values(0, 500_000), 1)
        else:
            memory = np.full(500_000, 255, np.uint8)
            try:
                comm.Recv(memory[:200_001], 0)
            except MPI.Exception as error:
                print(error.Get_error_class() == MPI.ERR_TRUNCATE, outcomes)
            assert (memory[:200_001] == values(0, 500_000)[:200_001]).all()
            assert (memory[200_001:] == 255).all()
    """
    assert run(jobs, source).stdout == "True [0]\n"


@pytest.mark.parametrize(("interrupted", "receive"), [(0, "Recv"), (0, "Irecv"), (1, "Recv")])
def test_an_interrupt_just_after_a_copy_does_not_lose_the_message(jobs, interrupted, receive):
    source = f"""
        import threading

        def interrupt():
            if threading.current_thread() is threading.main_thread():
                raise KeyboardInterrupt

        after_copy = interrupt if rank == {interrupted} else after_copy
        for turn in range(1000):  # another thread may happen to make the copy
            is_interrupted = False
            data = np.zeros(500_000, np.uint8) if rank else values(turn, 500_000)
            try:
                if request := comm.{receive}(data, 0) if rank else comm.Send(data, 1):
                    request.Wait()
            except KeyboardInterrupt:
                is_interrupted = True
            driver.engine.wait(lambda: not driver.transfers._posted, "for the rest of the message")
            assert (data == values(turn, 500_000)).all()
            if comm.allreduce(is_interrupted):
                print("interrupted")
                break
    """
    assert run(jobs, source).stdout == "interrupted\n" * 2


def test_a_sender_does_not_wait_for_a_receiver_that_has_posted_and_gone_on(jobs):
    """The receiver holds its lock, and so handles no frame, until the send is complete."""
    source = """
        if rank == 0:
            comm.Send(values(0, 300_000), 1)
            Path("sent").touch()
        else:
            comm.Probe(0)
            got = np.zeros(300_000, np.uint8)
            driver.engine.entered = lambda: driver.lock  # allows a call under the lock
            with driver.lock:
                request = comm.Irecv(got, 0)
                while not Path("sent").exists():
                    time.sleep(0.01)
            request.Wait()
            assert (got == values(0, 300_000)).all()
    """
    run(jobs, source)


def test_a_sender_that_is_killed_half_way_ends_the_job_and_no_message_arrives(jobs):
    source = """
        if rank == 0:
            after_copy = lambda: os.kill(os.getpid(), signal.SIGKILL)
            comm.Send(values(0, 500_000), 1)
        else:
            comm.Recv(np.zeros(500_000, np.uint8), 0)
            print("received")
    """
    job = run(jobs, source, status=None)
    assert job.status and job.stdout == "" and "SIGKILL" in job.stderr, job
