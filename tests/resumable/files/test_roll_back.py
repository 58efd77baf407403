"""What a restore does to the files, and when it refuses."""

import pytest

from phoenix._resumable.files.rank_files import missing_files
from phoenix._storage.checkpoint_folder import CheckpointFolder
from phoenix.errors import CheckpointError
from tests.resumable.files.ranks import RUN, tree

UNDO = f".phoenix-undo-{RUN}"


def test_ranks_that_share_files_keep_what_each_had_buffered(job):
    (job.folder / "table").write_text("....")
    set_up = "log, table = open('log', 'a'), open('table', 'r+b')"
    ranks = job.start(count=2)
    for rank in ranks:
        rank.run(set_up)
    first = [rank.save(1, "log", "table") for rank in ranks]
    for n, rank in enumerate(reversed(ranks)):
        rank.run(f"log.write('{n}'); table.write(b'{n}' * {2 - n})")
    links = [rank.save(2, "log", "table") for rank in ranks]
    at_checkpoint = job.tree()
    assert at_checkpoint == {"log": b"10", "table": b"00.."}
    ranks[0].run("os.mkdir('step'); log.write('x'); table.write(b'x'); log.flush(); table.flush()")
    ranks[1].run("Path('step/1').write_text('x')")
    ranks[0].run("os.rename('step', 'done'); os.rename('log', 'done/log')")
    job.start(*links)
    assert job.tree() == at_checkpoint
    job.start(*first)
    assert job.tree() == {"log": b"", "table": b"...."}
    with pytest.raises(CheckpointError, match="gone back to an earlier one"):
        job.start(*links)


def test_an_open_file_is_copied_only_when_it_is_overwritten(job):
    set_up = "f = open('f', 'wb'); fd = os.open('fd', os.O_WRONLY | os.O_CREAT)"
    rank = job.start()
    rank.run(set_up + "; f.write(b'head'); os.write(fd, b'head')")
    link, number = rank.save(1, "f"), rank.value("fd")
    rank.run("f.write(b'more'); f.flush(); os.write(fd, b'more')")
    assert not list(job.folder.rglob("*.data"))
    assert "write" not in rank.value("list(vars(f.raw))")
    rank.run("f.seek(0); f.write(b'HE'); f.flush(); os.pwrite(fd, b'HE', 0)")
    rank = job.restore(link, "f = open('f', 'wb')", log=link["log"])
    rank.run(f"f.write(b'!'); f.close(); os.write({number}, b'!')")
    assert job.tree() == {"f": b"head!", "fd": b"head!"}


def test_what_the_job_did_not_write_is_kept_aside(job):
    rank = job.start()
    rank.run("Path('result').write_text('first')")
    link = rank.save(1)
    rank.run("os.mkdir('out'); Path('result').write_text('second')")
    (job.folder / "out/notes").write_text("the user's notes")
    (job.folder / "result").write_text("edited by the user")
    (job.folder / "other").write_text("unrelated")
    job.start(link)
    assert job.tree() == {"result": b"first", "other": b"unrelated"}
    job.finish()
    assert job.kept() == [b"edited by the user", b"the user's notes"]


def test_the_beginning_can_be_restored_after_old_epochs_are_forgotten(job):
    (job.folder / "state").write_text("the user's")
    rank = job.start()
    for number in range(1, 6):
        rank.save(number)
        rank.run(f"files.forget_before({number}); Path('state').write_text('{number}')")
        rank.run(f"open('{number}', 'x').close()")
    assert len(list(job.folder.rglob("*.data"))) == 2
    job.start()
    assert job.tree() == {"state": b"the user's"}


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda log: log.unlink(), "log had 4 bytes at the checkpoint, and is missing; put"),
        (lambda log: log.write_text("r"), "log had 4 bytes at the checkpoint, and has only 1; put"),
        (lambda log: log.write_text("another job's"), "log no longer holds what the job had"),
    ],
)
def test_a_damaged_file_is_reported_and_left_alone(job, damage, complaint):
    rank = job.start()
    rank.run("print('row', file=open('log', 'a'))")
    link = rank.save(1)
    damage(job.folder / "log")
    before = job.tree()
    with pytest.raises(CheckpointError, match=complaint):
        job.start(link)
    assert job.tree() == before


def test_the_cure_for_a_lost_journal_works(job):
    rank = job.start()
    rank.run("log = open('log', 'w', buffering=1); print(1, file=log)")
    link = rank.save(1)
    rank.run("print(2, file=log)")
    assert missing_files(link["saved"], job.notes[0]) is None
    job.finish()
    assert "log, where the rank writes" in missing_files(link["saved"], {})
    with pytest.raises(CheckpointError, match="create it empty"):
        job.start(link)
    (job.folder / UNDO).mkdir()
    job.start(link)
    assert job.tree() == {"log": b"1\n"}


def test_a_host_that_sees_the_journal_may_yet_lack_a_file(job):
    rank = job.start()
    rank.run("log = open('log', 'w', buffering=1); print(1, file=log)")
    link = rank.save(1)
    (job.folder / "log").rename(job.folder / "hidden")
    assert "log, which the rank writes" in missing_files(link["saved"], {})
    (job.folder / "hidden").rename(job.folder / "log")
    rank.run("Path('log').unlink()")  # which the journal can undo
    assert missing_files(link["saved"], {}) is None


def test_another_file_of_the_same_name_is_not_the_ranks_input(job):
    (job.folder / "input").write_text("this host's")
    rank = job.start()
    rank.run("Path('input').read_text()")
    link = rank.save(1)
    assert missing_files(link["saved"], job.notes[0]) is None
    (job.folder / "input").write_text("that of another host")
    assert "input, which the rank reads" in missing_files(link["saved"], {})


def test_the_checkpoint_folder_says_where_a_journal_is(job, tmp_path):
    job.settings["checkpoint_dir"] = str(tmp_path / "saved")
    (tmp_path / "elsewhere").mkdir()
    rank = job.start()
    link = rank.save(1)
    rank.run("open('../elsewhere/late', 'x').close()")
    folder = CheckpointFolder(tmp_path / "saved")
    assert folder.newest(pytest.fail) is None and folder.set_aside() is None
    job.notes.clear()
    job.start(link)
    assert not tree(tmp_path / "elsewhere")
    job.finish()
    assert tree(tmp_path / "saved") == {"finished": b"5eed"} and not list(tmp_path.rglob(UNDO))


def test_the_journal_is_hidden_and_outlasts_its_parent(job):
    (job.folder / "old").write_text("old")
    rank = job.start()
    rank.run("here = os.getcwd(); shutil.rmtree(here); os.mkdir(here); Path('new').touch()")
    assert rank.value("os.listdir(), [*map(str, Path().rglob('*'))]") == (["new"], ["new"])
    job.start()
    assert job.tree() == {"old": b"old"}


def test_a_process_that_was_given_up_for_dead_cannot_change_files(job):
    stale = job.start()
    stale.run("Path('a').write_text('1')")
    link = stale.save(1)
    job.ranks.clear()
    job.start(link)
    job.ranks.append(stale)
    with pytest.raises(OSError, match="the job has restarted without it"):
        stale.run("Path('a').write_text('2')")
    assert job.tree() == {"a": b"1"}


@pytest.mark.slow
def test_ranks_that_race_for_the_same_paths_are_all_undone(job):
    for n in range(200):
        (job.folder / f"old{n}").write_text(f"old{n}")
    before = job.tree()
    for rank in (ranks := job.start(count=4)):
        rank.send("""
            for n in range(200):
                os.makedirs(f"new{n}", exist_ok=True)
                open(f"new{n}/log", "a").write("x")
                try:
                    open(f"old{n}", ("a", "w", "r+")[(n + os.getpid()) % 3]).write("x")
                    os.replace(f"old{n}", f"new{n}/old")
                except FileNotFoundError:
                    pass
        """)
    for rank in ranks:
        rank.receive()
    job.start(count=4)
    assert job.tree() == before


def test_a_file_that_was_renamed_over_an_empty_one_comes_back_whole(job):
    (job.folder / "full").write_text("results")
    (job.folder / "empty").touch()
    job.start().run("os.replace('full', 'empty')")
    job.start()
    assert job.tree() == {"full": b"results", "empty": b""}
