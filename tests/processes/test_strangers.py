"""Whatever calls at a peer's port costs that connection only."""

import socket
import struct

import psutil
import pytest

from phoenix import _limits
from phoenix._transport import framing
from phoenix._transport.client import ask
from phoenix._transport.frame import PROTOCOL, USER, Frame
from phoenix._transport.handshake import VERSION, Dialler
from phoenix.errors import ProtocolError
from tests.support.jobs import Jobs
from tests.support.tcp import PATIENCE_S, hung_up, note, proved_connection

TOKEN = "5d41402abc4b2a76b9719d911017c592"
PROGRAM = """
async def main():
    if 0 not in P_get_assigned_vps():
        while (number := (await P_recv())[1]) is not None:
            await P_send(0, number)
        return
    number = 0
    while not Path("stop").exists():
        await P_send(2**64 - 1, number)
        assert await P_recv() == (0, number)
        number += 1
        await trio.sleep(0.005)
    await P_send(2**64 - 1, None)
    print("unharmed")

phoenix.run(main)
"""


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    """One job meets every stranger, and must then finish as if none had come."""
    with Jobs(tmp_path_factory.mktemp("job")) as jobs:
        program = jobs.program(PROGRAM)
        job = jobs.start(
            "-n", 2, "--job-file", jobs.job_file, program, env={"PHOENIX_TOKEN": TOKEN}
        )
        yield jobs.wait_for_members(2)
        (jobs.folder / "stop").touch()
        assert (job.wait(), job.stdout) == (0, "unharmed\n"), job
        assert "Traceback" not in job.stderr


@pytest.fixture(params=[0, 1])
def address(request, members):
    member = members[request.param]
    host, _, port = member["address"].rpartition(":")
    address = host, int(port)
    process = psutil.Process(member["pid"])
    mapped_bytes = process.memory_info().data
    yield address
    assert process.memory_info().data - mapped_bytes < 32 * _limits.MIB
    proved_connection(address, TOKEN).close()


def test_a_wrong_token_is_refused(address):
    with pytest.raises(ProtocolError, match="refused the token"):
        ask(address, "another token", note("let me in"), PATIENCE_S)


def test_another_version_is_told_ours(address):
    handshake = Dialler(TOKEN, version=VERSION + 1)
    with socket.create_connection(address, PATIENCE_S) as connection:
        connection.sendall(handshake.hello)
        with pytest.raises(ProtocolError, match=f"protocol {VERSION} and .* runs {VERSION + 1}"):
            handshake.receive(hung_up(connection))


@pytest.mark.parametrize(
    "data", [b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", b"\xff" * 8, b"\x16\x03\x01\x02\x00"]
)
def test_another_protocol_is_hung_up_on(address, data):
    with socket.create_connection(address, PATIENCE_S) as connection:
        connection.sendall(data)
        assert hung_up(connection) == b""


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("<BI", 1, 2**32 - 1),
        struct.pack("<BIBIQQBIQ", 1, 34, USER, 0, 0, 0, 0, 0, 2**62),
        struct.pack("<BIBIQQBIQQ", 1, 42, USER, 0, 0, 0, 0, 1, 0, 2**62),
        framing.short(Frame(PROTOCOL, 0, 0, b"\xc1 not a value", ())),
        framing.short(Frame(USER, 0, 0, b"\x07", ())),
    ],
    ids=["long chunk", "long body", "long buffer", "bad value", "a member's frame"],
)
def test_nonsense_from_a_guest_with_the_token_ends_its_connection(address, data):
    with proved_connection(address, TOKEN) as connection:
        connection.sendall(data)
        assert hung_up(connection) in (b"", framing.GOODBYE)


def test_a_caller_that_stalls_in_the_handshake_delays_nobody(address):
    with socket.create_connection(address, PATIENCE_S) as stalled:
        stalled.sendall(Dialler(TOKEN).hello[:20])
        with proved_connection(address, TOKEN) as prompt:
            prompt.sendall(framing.GOODBYE)
            assert hung_up(prompt) == b""
