"""Real peers whose connections are reset, without recovery."""

import pytest

PROGRAM = """
import ctypes, os, socket, stat
import numpy as np

def reset_connections():
    for fd in range(3, 100):
        try:
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                with socket.socket(fileno=os.dup(fd)) as sock:
                    if sock.family == socket.AF_INET and sock.getpeername():
                        # Connecting to no address resets, and discards what is unread.
                        ctypes.CDLL(None).connect(fd, bytes(16), 16)
        except OSError:
            pass

async def main():
    first = 0 in P_get_assigned_vps()
    other = 2**64 - 1 if first else 0
    array = np.empty(200_000)
    for number in range(60):
        array[:] = number
        await P_send(other, number)
        await P_send(other, array)
        array[:] = -1
        if number % 7 == first:
            reset_connections()
        if number == 29 and first:
            ctypes.PyDLL(None).usleep(int(os.environ["HOLD_US"]))  # holds the GIL
        assert (await P_recv())[1] == number
        assert ((await P_recv())[1] == number).all()
    print("whole")
    reset_connections()

phoenix.run(main)
"""


def test_resets_lose_nothing(jobs):
    ran = jobs.run("-n", 2, jobs.program(PROGRAM), env={"HOLD_US": "0"})
    assert (ran.stdout, ran.stderr) == ("whole\nwhole\n", "")


@pytest.mark.slow
def test_a_peer_that_holds_the_gil_after_a_reset_outlasts_the_deadline(jobs):
    program = jobs.program(PROGRAM)
    ran = jobs.run("-n", 2, "--dead-after", 2, program, env={"HOLD_US": "5000000"})
    assert (ran.stdout, ran.stderr) == ("whole\nwhole\n", "")
