"""`phoenix status` and `phoenix leave`."""

import json
import re
import socket

import pytest

from tests.support.programs import finish, join, start_counter


@pytest.mark.slow
def test_status_lists_the_members_and_leave_removes_one(jobs):
    launcher = start_counter(jobs, 2)
    peers = jobs.wait_for_members(2)
    assert [(peer["id"], peer["share"]) for peer in peers] == [(0, 0.5), (1, 0.5)]
    assert {peer["pid"] for peer in peers} == set(launcher.peer_pids())
    assert {peer["host"] for peer in peers} == {socket.gethostname()}
    rows = [row.split() for row in jobs.phoenix("status").stdout.splitlines()]
    assert ["1", peers[1]["host"], str(peers[1]["pid"]), peers[1]["address"], "50.0%"] in rows

    assert "no peer 9" in jobs.phoenix("leave", 9, status=2).stderr
    jobs.phoenix("leave", 0)
    jobs.wait_for_shares([1])
    finish(jobs, launcher)
    assert "has finished" in jobs.phoenix("status", jobs.job_file, status=1).stderr
    assert list((jobs.folder / "registry").iterdir()) == []


@pytest.mark.parametrize(
    "work",
    ["while True: pass", "ctypes.PyDLL(None).sleep(600) if first else time.sleep(600)"],
    ids=["python", "first-holds-the-gil"],
)
@pytest.mark.slow
def test_status_answers_while_peers_compute(jobs, work):
    program = jobs.program(f"""
        import ctypes
        async def main():
            first = 0 in P_get_assigned_vps()
            print("computing")
            {work}
        phoenix.run(main)
    """)
    jobs.start("-n", 2, program).wait_for("computing", 2)
    peers = json.loads(jobs.phoenix("status", "--json").stdout)["peers"]
    assert [peer["id"] for peer in peers] == [0, 1]


@pytest.mark.slow
def test_job_may_be_left_out_only_where_there_is_one(jobs):
    assert "no job" in jobs.phoenix("status", status=1).stderr
    founder, joiner = start_counter(jobs, 1), join(jobs)
    jobs.wait_for_members(2)
    assert len(json.loads(jobs.phoenix("status", "--json").stdout)["peers"]) == 2

    other = jobs.start("-n", 1, "program.py", "other")
    other.wait_for("began")
    choices = jobs.phoenix("status", status=2).stderr
    entry = re.search(r"(\S+)  program.py other$", choices, re.MULTILINE)[1]
    assert str(other.peer_pids()[0]) in jobs.phoenix("status", entry).stdout
    named = jobs.phoenix("status", env={"PHOENIX_JOB_FILE": str(jobs.job_file)})
    assert str(joiner.peer_pids()[0]) in named.stdout

    other.kill()
    jobs.phoenix("status")
    finish(jobs, founder, joiner)


def test_a_job_that_is_not_there(jobs):
    assert "no job in absent.json" in jobs.phoenix("status", "absent.json", status=1).stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        asked = jobs.phoenix("status", address, env={"PHOENIX_TOKEN": "any"}, status=1)
    assert f"no peer answers at {address}" in asked.stderr


@pytest.mark.slow
def test_a_registry_that_others_can_change_is_not_used(jobs):
    registry = jobs.folder / "registry"
    registry.mkdir()
    registry.chmod(0o777)
    launcher = start_counter(jobs, 1)
    assert list(registry.iterdir()) == []
    assert "only this user" in jobs.phoenix("status", status=2).stderr
    finish(jobs, launcher)
    assert "only this user" in launcher.stderr
