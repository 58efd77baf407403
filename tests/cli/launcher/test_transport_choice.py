"""--transport and PHOENIX_PURE_PYTHON on real jobs, and what the launcher and `status` say."""

import json
import shutil

import pytest

from phoenix import _native
from tests.support.checkout import ROOT
from tests.support.jobs import wait_until
from tests.support.programs import finish, join, start_counter

NOTICE = "without its C extension"
PURE = {"PHOENIX_PURE_PYTHON": "1"}
# Runs until the file `stop` appears, and checks each sum.
SUMS = """
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
for step in range(10**9):
    total = np.empty(50_000 if step % 2 else 4)
    comm.Allreduce(np.full(len(total), float(step + comm.rank)), total)
    assert (total == sum(range(step, step + comm.size))).all()
    if comm.bcast(step > 3 and os.path.exists("stop")):
        break
    time.sleep(0.01)
print("sums agree")
"""

pytestmark = pytest.mark.skipif(not _native.IS_COMPILED, reason="needs the C extension")


@pytest.fixture
def not_built(tmp_path):
    """The variables for a launcher whose Phoenix was installed with no compiler."""
    ignored = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "phoenix", tmp_path / "site" / "phoenix", ignore=ignored)
    return {"PYTHONPATH": str(tmp_path / "site")}


def wait_for_links(jobs, count, key="links"):
    """Wait until the status lists `count` links, and return the kind of each by its ends."""

    def kinds():
        asked = jobs.phoenix("status", "--json", jobs.job_file, status=None)
        links = json.loads(asked.stdout)[key] if asked.status == 0 else []
        return len(links) >= count and {(each["from"], each["to"]): each["kind"] for each in links}

    return wait_until(kinds, f"{count} links")


@pytest.mark.parametrize(
    ("flags", "env", "kind", "line"),
    [
        ((), {}, "shared_memory", "shared memory: peer 0 to peer 1"),
        (("--transport", "tcp"), {}, "tcp", "TCP: peer 0 to peer 1"),
        ((), PURE, "tcp", "pure Python: peers 0-1 (PHOENIX_PURE_PYTHON is set)"),
    ],
    ids=["auto", "tcp", "pure"],
)
@pytest.mark.slow
def test_status_shows_what_carries_a_link(jobs, flags, env, kind, line):
    launcher = start_counter(jobs, 2, *flags, env=env)
    assert wait_for_links(jobs, 1) == {(0, 1): kind}
    assert line in jobs.phoenix("status").stdout.splitlines()
    finish(jobs, launcher)
    assert launcher.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kind"),
    [({}, "shared_memory"), ({"PHOENIX_TRANSPORT": "tcp"}, "tcp"), (PURE, "tcp")],
    ids=["auto", "tcp", "pure"],
)
def test_the_choice_reaches_the_ranks_of_a_resumable_job(jobs, env, kind):
    flags = "--mpi4py", "--recover", "--ranks", 3, "--job-file", jobs.job_file
    launcher = jobs.start("-n", 2, *flags, jobs.program(SUMS), env=env)
    assert set(wait_for_links(jobs, 2, "rank_links").values()) == {kind}
    assert ": rank 0 to rank" in jobs.phoenix("status").stdout
    (jobs.folder / "stop").touch()
    assert (launcher.wait(), launcher.stdout.count("sums agree")) == (0, 3), launcher


@pytest.mark.slow
def test_compiled_and_pure_peers_share_a_job_and_the_notice_comes_once(jobs, not_built):
    launchers = [start_counter(jobs, 2)]
    for members in (3, 4):
        launchers.append(join(jobs, env=not_built))
        peers = jobs.wait_for_members(members)
    assert [peer["pure_python"] for peer in peers] == [None, None, "not_built", "not_built"]
    links = wait_for_links(jobs, 3)
    assert links.pop((0, 1)) == "shared_memory" and set(links.values()) == {"tcp"}
    jobs.phoenix("leave", 2)
    jobs.wait_for_members(3)
    finish(jobs, *launchers)
    assert [launcher.stderr.count(NOTICE) for launcher in launchers] == [0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("pure", [0, 1], ids=["pure-first", "pure-second"])
def test_compiled_and_pure_ranks_get_the_right_sums(jobs, pure):
    flags = "-n", 1, "--mpi4py", "--min-peers", 2, "--job-file", jobs.job_file
    program, launchers = jobs.program(SUMS), []
    for index in range(2):
        launchers.append(jobs.start(*flags, program, env=PURE if index == pure else {}))
        wait_until(lambda: len(jobs.members()) == len(launchers), "the launcher's peer")
    assert [bool(peer["pure_python"]) for peer in jobs.members()] == [pure == 0, pure == 1]
    (jobs.folder / "stop").touch()
    assert [(each.wait(), each.stdout) for each in launchers] == [(0, "sums agree\n")] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "env", "notices"),
    [
        (("-n", 3), {}, 1),
        (("-n", 1, "--recover", "--ranks", 2), {}, 1),
        (("-n", 1), {}, 0),
        (("-n", 2), PURE, 0),
    ],
    ids=["peers", "ranks", "alone", "asked-for"],
)
def test_the_notice_comes_only_when_it_matters(jobs, not_built, flags, env, notices):
    (jobs.folder / "stop").touch()
    ran = jobs.run("--mpi4py", *flags, jobs.program(SUMS), env=not_built | env)
    assert (ran.stderr.count(NOTICE), len(ran.stderr.splitlines())) == (notices, notices), ran
