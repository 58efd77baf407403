"""The launcher's messages and exit status, for each order in which it can hear of a failure."""

import signal
from types import SimpleNamespace

import pytest

from phoenix._cli.bootstrap.jobfile import JobRecord
from phoenix._cli.launcher.console import Console
from phoenix._cli.launcher.exit_status import ExitStatusTracker
from phoenix._cli.launcher.loop import Launcher
from phoenix._cli.launcher.process_group import PeerProcess
from phoenix._cli.launcher.start_or_join import LaunchPlan
from phoenix._cli.options import Options


class FakeLauncher:
    def __init__(self, *ids):
        self.lines = []
        self.children = [PeerProcess(100, "node", print, peer, running=True) for peer in ids]
        self.exit_status = ExitStatusTracker(self.children, self.say, self.lines.append)

    def say(self, text):
        if text not in self.lines:
            self.lines.append(text)

    def ends(self, index, outcome, cause="", status=1):
        child = self.children[index]
        child.ended = {"outcome": outcome, "cause": cause, "status": status, "own": False}
        self.exit_status.on_ended(child)

    def exits(self, index, returncode):
        self.children[index].returncode = returncode
        self.exit_status.on_exit(self.children[index])


def test_a_death_is_the_cause_even_if_another_peer_reported_it_first():
    launcher = FakeLauncher(0, 1)
    launcher.ends(0, "failed", "lost the link to peer 1")
    launcher.exits(0, 1)
    launcher.exits(1, -signal.SIGSEGV)
    assert launcher.exit_status.conclude() == 139
    [line] = launcher.lines
    assert line.startswith("peer 1") and line.endswith("was killed by SIGSEGV")


@pytest.mark.parametrize("is_reaped_first", [True, False])
def test_the_death_of_an_essential_peer_fails_a_job_that_recovers(is_reaped_first):
    launcher = FakeLauncher(0, 1)
    launcher.exit_status.recovers = launcher.children[0].is_essential = True
    steps = [lambda: launcher.ends(1, "failed", "it cannot go on"), lambda: launcher.exits(0, -9)]
    for step in reversed(steps) if is_reaped_first else steps:
        step()
    launcher.exits(1, 1)
    assert launcher.exit_status.conclude() == 137


def test_a_failure_at_another_launcher_keeps_its_cause_and_status():
    launcher = FakeLauncher(0, 1)
    launcher.ends(0, "failed", "peer 7 exited with status 3", status=3)
    launcher.ends(1, "failed", "lost the link to peer 7")
    launcher.exits(1, 1)
    launcher.exits(0, 3)
    assert (launcher.exit_status.conclude(), launcher.lines) == (3, ["peer 7 exited with status 3"])


def test_peers_that_see_ctrl_c_kill_the_other_peers_are_not_quoted():
    launcher = FakeLauncher(0, 1)
    launcher.exit_status.on_stopped("interrupted", 130, "failed")
    launcher.ends(1, "failed", "lost the link to peer 0")
    assert (launcher.exit_status.conclude(), launcher.lines) == (130, ["interrupted"])


def test_a_peer_that_is_unwound_before_it_hears_of_ctrl_c_is_not_blamed(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("PHOENIX_REGISTRY", str(tmp_path / "registry"))
    plan = LaunchPlan(None, JobRecord(1, "token", [], "node", "program.py", ""))
    launcher = Launcher(Options(2), plan, SimpleNamespace(got_sigint=lambda: False), Console())
    launcher._children += [PeerProcess(100, "node", print, peer, running=True) for peer in (1, 2)]
    endings = [
        {"status": 130, "cause": "the job's first launcher was interrupted", "own": False},
        {"status": 1, "cause": "peer 2 raised KeyboardInterrupt", "own": True},
    ]
    for child, ending in zip(launcher._children, endings, strict=True):
        launcher._on_event(child, {"event": "ended", "outcome": "failed", **ending})
        launcher._react_to_events()
    launcher._publisher.close()
    assert launcher._exit_status.conclude() == 130
    assert capfd.readouterr().err == "phoenix-run: the job's first launcher was interrupted\n"


def test_a_joiner_that_dies_outside_the_job_does_not_end_it():
    launcher = FakeLauncher(4, None)
    launcher.exits(1, -signal.SIGKILL)
    assert (launcher.exit_status.failed, launcher.exit_status.job_state) == (False, None)
    launcher.ends(0, "finished", status=0)
    launcher.exits(0, 0)
    assert (launcher.exit_status.conclude(), launcher.exit_status.job_state) == (137, "finished")


@pytest.mark.parametrize("exit_comes_first", [False, True])
def test_a_founder_that_skips_run_fails_the_job_whenever_it_exits(exit_comes_first):
    launcher = FakeLauncher(0, 1)
    stayer, skipper = launcher.children
    skipper.running, stayer.running = False, not exit_comes_first
    launcher.exits(1, 0)
    assert launcher.exit_status.failed != exit_comes_first
    stayer.running = True
    launcher.exit_status.on_running()
    assert launcher.exit_status.conclude() == 1
    assert launcher.lines[0].endswith("exited without calling phoenix.run")


def test_a_rank_that_skips_mpi_is_not_told_to_call_run():
    launcher = FakeLauncher(0, 1)
    launcher.exit_status.is_mpi, launcher.children[1].running = True, False
    launcher.exits(1, 0)
    [line] = launcher.lines
    assert "without initializing MPI" in line and "phoenix.run" not in line


def test_a_leaver_that_is_killed_while_it_relays_has_left_all_the_same():
    launcher = FakeLauncher(3)
    launcher.ends(0, "left", status=0)
    launcher.exit_status.on_overdue(launcher.children[0], 25)
    launcher.children[0].kill()
    launcher.exits(0, -signal.SIGKILL)
    assert (launcher.exit_status.conclude(), launcher.exit_status.job_state) == (0, None)
    [line] = launcher.lines
    assert "has left, but was still relaying" in line


def recovering(*ids):
    launcher = FakeLauncher(*ids)
    launcher.exit_status.recovers = True
    return launcher


def test_a_job_that_recovers_and_finishes_has_not_failed():
    launcher = recovering(0, 1, 2, 3, None)
    launcher.exits(0, -signal.SIGKILL)
    launcher.ends(1, "expelled", "peer 1 was evicted")
    launcher.exits(1, 1)
    launcher.exit_status.on_overdue(launcher.children[2], 25)
    launcher.children[2].kill()
    launcher.exits(2, -signal.SIGKILL)
    launcher.exits(4, -signal.SIGKILL)
    assert (launcher.exit_status.failed, launcher.exit_status.job_state) == (False, None)
    launcher.ends(3, "finished", status=0)
    launcher.exits(3, 0)
    assert launcher.exit_status.conclude() == 0
    assert "killed by SIGKILL" in launcher.lines[0] and "within the grace" in launcher.lines[2]


def test_a_launcher_whose_peers_all_crashed_does_not_speak_for_the_job():
    launcher = recovering(0)
    launcher.exits(0, -signal.SIGKILL)
    assert (launcher.exit_status.conclude(), launcher.exit_status.job_state) == (137, None)


@pytest.mark.parametrize(("returncode", "fails"), [(-signal.SIGKILL, False), (1, True)])
def test_before_it_runs_a_founders_crash_is_survived_but_not_its_error(returncode, fails):
    launcher = recovering(0, 1)
    launcher.children[0].running = False
    launcher.exits(0, returncode)
    assert launcher.exit_status.failed == fails


def test_a_job_whose_founders_all_crash_before_they_run_has_not_finished():
    launcher = recovering(0)
    launcher.children[0].running = False
    launcher.exits(0, -signal.SIGKILL)
    assert (launcher.exit_status.conclude(), launcher.exit_status.job_state) == (137, None)
    assert "none of this launcher's peers is left" in launcher.lines[-1]
