"""`phoenix.open` in the simulation: what it writes, and that each row appears once."""

import contextvars
import csv
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import trio

import phoenix
import phoenix.testing
from phoenix._protocol.roster import Program
from phoenix._runtime.checkpoints.checkpointer import Checkpointer
from phoenix._runtime.checkpoints.output_files import OutputFiles
from phoenix.errors import JobError
from phoenix.testing._simulation import Simulation
from tests.support.simulated import eventually, killing_when, me, with_faults

STEPS, RANKS, ITEMS = 25, 3, 40


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(name):
    return Path(name).read_text().splitlines() if os.path.exists(name) else []


class Writer(phoenix.Rank):
    """Writes in every way at once: to a kept file, to a shared one, and over an earlier file."""

    async def setup(self):
        self.n = 0
        self.own = phoenix.open(f"own-{self.comm.rank}", "w")

    async def step(self):
        self.n += 1
        print(self.n, end=" ", file=self.own)
        await trio.sleep(3e-4)
        await self.comm.barrier()
        with phoenix.open("shared", "a") as shared:
            print(self.comm.rank, self.n, file=shared)
        if self.comm.rank == 0:
            count = int(Path("count").read_text()) if self.n > 1 else 0
            with phoenix.open("count", "w") as file:
                file.write(str(count + 1))
        return self.n < STEPS


async def write_everything():
    rows = await phoenix.once(phoenix.open, "items", "w")

    async def item(number):
        await trio.sleep(3e-4)
        print("item", number, file=rows)

    await phoenix.run_ranks(Writer, size=RANKS)
    await phoenix.map(item, range(ITEMS))


def assert_written_once(before=()):
    steps = range(1, STEPS + 1)
    for rank in range(RANKS):
        assert Path(f"own-{rank}").read_text() == "".join(f"{n} " for n in steps)
    shared = lines("shared")
    assert shared[: len(before)] == list(before)
    assert sorted(shared[len(before) :]) == sorted(f"{r} {n}" for r in range(RANKS) for n in steps)
    assert lines("count") == [str(STEPS)]
    assert sorted(lines("items")) == sorted(f"item {number}" for number in range(ITEMS))


def run_with_faults(seed):
    Path("shared").write_text("earlier\n")
    job = Simulation(3, churn=bool(seed % 2), seed=seed, crashes=True, limit_s=60)
    job.run(write_everything)
    assert_written_once(["earlier"])
    return job.recoveries


@pytest.mark.slow
def test_rows_appear_once_through_crashes_and_churn():
    assert sum(map(run_with_faults, range(6))) >= 6


@pytest.mark.slow
@pytest.mark.parametrize("first", range(6, 156, 50))
def test_rows_appear_once_for_more_seeds(first):
    assert sum(map(run_with_faults, range(first, first + 50))) >= 50


def test_without_cutting_back_that_check_fails(monkeypatch):
    monkeypatch.setattr("phoenix._storage.undo_log.UndoLog._undo", lambda *_: None)
    with pytest.raises(AssertionError):
        killing_when(lambda: len(lines("shared")) > 30).run(write_everything)
        assert_written_once()


@pytest.mark.parametrize("name", ["rows", "link"])
@pytest.mark.parametrize("looks", [1, 2, 3])
def test_a_file_may_vanish_while_a_peer_looks_at_it(monkeypatch, name, looks):
    """It does when another peer undoes the writes of a job that has gone back to its start."""
    Path("rows").touch()
    Path("link").symlink_to("rows")
    seen, stat = [], Path.stat

    def stat_then_remove(path, **options):
        status = stat(path, **options)
        seen.extend([path] * (path.name in ("rows", "link")))
        if len(seen) == looks:
            with suppress(FileNotFoundError):
                os.remove("rows")
        return status

    async def main():
        await phoenix.once(lambda: print("row", file=phoenix.open(name, "a")))
        return os.listdir(".phoenix-files")

    monkeypatch.setattr(Path, "stat", stat_then_remove)
    assert Simulation(1, recover=True).run(main) == ["rows"]


def test_a_file_that_no_survivor_has_heard_of_is_cut_back_when_it_is_next_used(monkeypatch):
    async def main():
        await phoenix.map(item, range(ITEMS))

    async def item(number):
        await trio.sleep(3e-4)
        print(number, file=phoenix.open("items", "a"))

    monkeypatch.setattr(OutputFiles, "_announce", lambda *_: None)
    job = killing_when(lambda: len(lines("items")) > 25)
    job.run(main)
    assert job.recoveries == 1
    assert sorted(map(int, lines("items"))) == list(range(ITEMS))


def test_a_file_that_only_the_lost_peer_wrote_is_cut_back_too():
    async def item(number):
        await trio.sleep(3e-4)
        name = f"peer-{me()}"
        print(number, file=phoenix.open(name, "a"))

    job = killing_when(lambda: len(lines("peer-0")) > 3, checkpoint_every_s=1)
    job.run(phoenix.map, item, range(ITEMS))
    assert sorted(os.listdir()) == ["peer-1", "peer-2"]  # and the undo logs are gone
    assert sorted(map(int, lines("peer-1") + lines("peer-2"))) == list(range(ITEMS))


def kill_all_after(rows, **settings):
    async def script(job):
        await eventually(lambda: len(lines("shared")) >= rows)
        for peer in job.running():
            job.crash(peer)

    with pytest.raises(JobError):
        with_faults(script, **{"checkpoint_dir": "saved"} | settings).run(write_everything)


def resume(folder="saved"):
    job = Simulation(2, checkpoint_dir=folder, resume=True, limit_s=60)
    job.run(write_everything)
    return job


@pytest.mark.parametrize("every_s", [2e-3, 100], ids=["checkpoints", "no checkpoint"])
def test_resuming_cuts_back_and_keeps_the_removed_bytes(every_s):
    Path("shared").write_text("earlier\n")
    kill_all_after(20, checkpoint_every_s=every_s)
    kill_all_after(50, checkpoint_every_s=100, resume=True)
    last = lines("shared")[-1]
    resume()
    assert_written_once(["earlier"])
    assert any(last in lines(kept) for kept in Path(".phoenix-files/shared").glob("removed-*"))


def test_a_fresh_start_cuts_nothing_of_the_run_before_even_if_it_is_resumed():
    kill_all_after(20)
    before = lines("shared")
    kill_all_after(0, checkpoint_every_s=100)
    kill_all_after(len(before) + 10, checkpoint_every_s=100, resume=True)
    resume()
    assert_written_once(before)


def test_a_checkpoint_that_reached_only_the_disk_is_not_passed_over(monkeypatch):
    async def script(job):
        await eventually(lambda: len(lines("shared")) >= 15)
        with monkeypatch.context() as patch:
            for peer in job.running():
                handlers = peer.dispatcher._handlers
                for kind, handler in handlers.items():
                    if getattr(handler, "__func__", None) is Checkpointer._on_committed:
                        patch.setitem(handlers, kind, lambda *_: None)
            await eventually(lambda: len(lines("shared")) >= 50)
            job.crash(job.everyone[0])
        while not (job.recoveries and all(peer.calls.call for peer in job.running())):
            await trio.sleep(1e-5)
        for peer in job.running():
            job.crash(peer)

    with pytest.raises(JobError):
        with_faults(script, checkpoint_dir="saved").run(write_everything)
    resume()
    assert_written_once()


def test_the_log_does_not_grow_with_the_number_of_checkpoints(monkeypatch):
    monkeypatch.setitem(globals(), "STEPS", 100)
    Simulation(2, checkpoint_dir="saved", checkpoint_every_s=1e-4).run(write_everything)
    [log] = Path(".phoenix-files/count").iterdir()
    assert list(log.glob("pruned.*"))
    assert len(list(log.glob("copy.*"))) <= 5
    assert len(list(log.glob("length.*"))) <= 6


def test_a_file_that_has_lost_rows_is_named_and_the_advice_works():
    kill_all_after(30)
    kill_all_after(40, checkpoint_every_s=100, resume=True)
    Path("shared").write_text("")
    with pytest.raises(phoenix.CheckpointError, match="shared cannot be cut back") as raised:
        resume()
    for entry in Path(str(raised.value).partition(", empty ")[2].split()[0]).iterdir():
        entry.unlink()
    resume()
    assert lines("count") == [str(STEPS)]


@pytest.mark.parametrize(("later", "earlier"), [("saved", "saved/set-aside-1"), (None, "saved")])
def test_an_unfinished_run_gets_its_files_back_from_a_later_one(later, earlier):
    kill_all_after(30)
    Simulation(2, checkpoint_dir=later).run(write_everything)
    of_the_later_run = lines("shared")
    resume(earlier)
    assert_written_once()
    [kept] = Path(".phoenix-files/shared").glob("replaced-*")
    assert lines(kept) == of_the_later_run


def test_a_finished_run_is_not_copied_and_is_not_resumed_over_a_later_ones_files():
    Simulation(2, checkpoint_dir="saved").run(write_everything)
    Simulation(2).run(write_everything)
    after = lines("shared")
    assert not list(Path().rglob("contents"))
    with pytest.raises(phoenix.CheckpointError, match="another run has written"):
        resume()
    assert lines("shared") == after


def test_a_copied_directory_resumes_only_with_its_undo_logs(tmp_path):
    os.mkdir("first")
    os.chdir("first")
    kill_all_after(30)
    before = lines("shared")
    os.chdir(shutil.copytree(".", "../copy", ignore=shutil.ignore_patterns(".phoenix-files")))
    with pytest.raises(phoenix.CheckpointError, match="without the hidden folder"):
        resume()
    shutil.copytree("../first/.phoenix-files", ".phoenix-files")
    resume()
    assert_written_once()
    assert lines(tmp_path / "first/shared") == before


def test_a_copy_of_the_checkpoints_does_not_overwrite_the_originals_files():
    kill_all_after(30)
    shutil.copytree("saved", "copy")
    resume()
    with pytest.raises(phoenix.CheckpointError, match="resumes from a copy"):
        resume("copy")
    assert_written_once()
    shutil.rmtree("saved")
    resume("copy")
    assert_written_once()


def test_a_thread_and_a_forked_worker_are_told_why_they_cannot_write(monkeypatch):
    async def main():
        file = phoenix.open("rows", "a")
        with ThreadPoolExecutor() as pool, pytest.raises(phoenix.UsageError, match="threads"):
            pool.submit(lambda: contextvars.Context().run(file.write, "row")).result()
        with monkeypatch.context() as patch, pytest.raises(phoenix.UsageError, match="workers"):
            patch.setattr(os, "getpid", lambda: 0)
            file.write("row")

    phoenix.run(main)


def test_the_usual_writers_give_the_bytes_of_an_ordinary_file():
    def write(opener, prefix):
        with opener(f"{prefix}.csv", "w", newline="") as file:
            csv.writer(file).writerows([["a", "b,c"], [1, 2]])
            pd.DataFrame({"é": [1.5]}).to_csv(file)
            np.savetxt(file, np.eye(2))
        for _ in range(2):
            with opener(f"{prefix}.txt", "a", encoding="utf-16", newline="\r\n") as file:
                file.writelines(["one\n", "two"])
        with opener(f"{prefix}.npy", "wb") as file:
            np.save(file, np.arange(6).reshape(2, 3).T)
            file.write(np.ones((2, 2)))

    write(open, "plain")
    phoenix.run(phoenix.once, write, phoenix.open, "ours")
    for suffix in (".csv", ".txt", ".npy"):
        assert Path(f"ours{suffix}").read_bytes() == Path(f"plain{suffix}").read_bytes()
    assert not os.path.exists(".phoenix-files")


def test_a_file_keeps_its_place_when_the_program_changes_directory():
    async def main():
        file = await phoenix.once(phoenix.open, "rows", "w")
        os.chdir("sub")
        file.write("unfinished")
        return phoenix.open("../rows").read()

    os.mkdir("sub")
    assert phoenix.run(main) == "unfinished"


@pytest.mark.parametrize("moves_to", [None, "job/out", "elsewhere"])
def test_a_joiner_in_another_directory_writes_the_founders_file(tmp_path, moves_to):
    def path_on_a_peer_started_in(directory):
        os.chdir(tmp_path / (moves_to or directory))
        job = SimpleNamespace(settings=SimpleNamespace(directory=str(tmp_path / "job")))
        files = OutputFiles(job, Mock(), SimpleNamespace(directory=str(tmp_path / directory)))
        return files.path_of(files.name_of("rows"))

    os.makedirs("job/out")
    os.makedirs("elsewhere")
    paths = {path_on_a_peer_started_in(directory) for directory in ("job", ".")}
    assert paths == {tmp_path / (moves_to or "job") / "rows"}


def test_another_command_in_the_checkpoint_folder_does_not_hide_this_ones_rows(monkeypatch):
    kill_all_after(20, checkpoint_every_s=100)
    with monkeypatch.context() as patch:
        patch.setattr("phoenix.testing._cluster._PROGRAM", Program("other", "", ()))
        for resumes in (False, True):
            Simulation(1, checkpoint_dir="saved", resume=resumes).run(trio.sleep, 0)
    resume()
    assert_written_once()


def test_a_pipe_is_written_through_its_link():
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe, open(writer, "wb"):
        phoenix.run(phoenix.once, lambda: phoenix.open(f"/dev/fd/{writer}", "a").write("row\n"))
        assert pipe.readline() == b"row\n"


def test_an_unlinked_file_is_written_through_its_descriptor(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        name = f"/dev/fd/{file.fileno()}"
        Simulation(1).run(phoenix.once, lambda: phoenix.open(name, "a").write("row\n"))
        assert (file.read(), os.listdir()) == (b"row\n", [])


def test_a_device_is_written_without_a_log():
    async def main():
        return await phoenix.once(lambda: phoenix.open(os.devnull, "w").write("row\n"))

    assert phoenix.testing.run(main, crashes=True) == 4


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda: phoenix.open("rows", "w"), phoenix.UsageError, r"once\(phoenix.open, 'rows'"),
        (lambda: phoenix.open("rows", "r+"), ValueError, "not 'r\\+'"),
        (lambda: phoenix.open("no/rows", "a"), FileNotFoundError, "no"),
        (lambda: phoenix.open("rows", "ab", encoding="ascii"), ValueError, "binary"),
        (lambda: phoenix.open("rows", "a").write(b"x"), TypeError, "takes a str"),
    ],
)
def test_a_mistake_is_named(use, error, words):
    async def main():
        use()

    with pytest.raises(error, match=words):
        Simulation(1, recover=True).run(main)


def test_a_star_import_does_not_hide_the_built_in_open():
    names = {}
    exec("from phoenix import *", names)
    assert "open" not in names
