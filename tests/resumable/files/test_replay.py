"""A repeated set-up sees what it saw the first time, and changes nothing."""

import os

import pytest

from tests.resumable.files.ranks import tree


def test_a_log_opened_in_set_up_goes_on_from_the_checkpoint(job):
    set_up = "log = open('log', 'w'); log.write('head\\n')"
    rank = job.start()
    rank.run(set_up + "; log.write('1\\n')")
    link = rank.save(1, "log")
    rank.run("log.write('lost\\n'); log.flush()")
    rank = job.restore(link, set_up + "; first = log")
    assert rank.value("first is log and type(log) is io.TextIOWrapper and log.name == 'log'")
    rank.run("log.write('2\\n'); log.close()")
    assert job.tree() == {"log": b"head\n1\n2\n"}
    assert job.kept() == [b"lost\n"]
    assert len(job.said) == 1 and ".phoenix-kept-" in job.said[0]


def test_set_up_takes_the_same_branches_and_trips_over_nothing(job):
    (job.folder / "out/deep").mkdir(parents=True)
    (job.folder / "out/deep/old").write_text("old")
    (job.folder / "count").write_text("7")
    set_up = """
        import glob
        seen = [os.path.exists("restart"), sorted(os.listdir()), Path("count").read_text()]
        seen += [glob.glob("**/old", recursive=True), [*map(str, Path().rglob("old"))]]
        seen += [[*os.walk("out")], os.stat("count"), os.stat("count").st_mtime_ns]
        Path("count").write_text("8")
        shutil.copytree("out", "backup")
        shutil.rmtree("out")
        os.mkdir("out")
        open("out/lock", "x").close()
        try:
            os.remove("restart")
        except FileNotFoundError as error:
            seen.append(str(error))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "a").write_text("temporary")
            seen.append(Path(folder, "a").read_text())
        with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
            file.write("settings")
        os.replace(file.name, "out/settings")
        os.chdir("out")
        seen += [os.getcwd(), open("settings").read()]
    """
    rank = job.start()
    rank.run(set_up)
    seen = rank.value("seen")
    assert seen[:3] == [False, ["count", "out"], "7"]
    rank.run("Path('../restart').touch(); Path('settings').write_text('new'); os.remove('lock')")
    assert job.restore(rank.save(1), set_up).value("seen") == seen
    job.finish()
    assert sorted(path.name for path in job.folder.iterdir()) == sorted(job.tree())
    assert not tree(job.temporary)


def test_a_name_that_differs_in_the_replay_never_reaches_the_disk(job):
    set_up = """
        import logging
        out = f"run-{os.getpid()}"
        os.makedirs(out + "/logs")
        logging.basicConfig(filename=out + "/logs/log", filemode="w", format="%(message)s")
        Path(out, "a").write_text("a")
        os.rename(out + "/a", out + "/b")
        assert sorted(os.listdir(out)) == ["b", "logs"] and Path(out, "b").read_text() == "a"
        logging.error("set-up")
    """
    rank = job.start()
    rank.run(set_up)
    out = rank.value("out")
    job.restore(rank.save(1), set_up).run("logging.error('live')")
    assert job.tree() == {out: {"b": b"a", "logs": {"log": b"set-up\nlive\n"}}}


def test_a_rank_reads_what_another_wrote_and_has_since_removed(job):
    writer, reader = job.start(count=2)
    writer.run("Path('mesh').write_text('cells')")
    reader.run("mesh = Path('mesh').read_text()")
    writer.run("os.remove('mesh')")
    links = [writer.save(1), reader.save(1)]
    _, reader = job.start(*links)
    reader.run("files.begin_replay(log)", log=links[1]["log"])
    assert reader.value("Path('mesh').read_text()") == "cells"


@pytest.mark.slow
@pytest.mark.parametrize(
    "later", ["open('big', 'ab').write(b'x')", "open('big', 'wb')", "os.rename('big', 'moved')"]
)
def test_a_large_input_is_read_as_it_was(job, later):
    (job.folder / "big").write_bytes(bytes(range(256)) * 8192)
    set_up = "assert Path('big').read_bytes() == bytes(range(256)) * 8192"
    rank = job.start()
    rank.run(f"{set_up}; {later}")
    link = rank.save(1)
    assert len(repr(link)) < 5000
    job.restore(link, set_up)
    assert not job.said


BIG = bytes(range(256)) * 8192
READ_BIG = "assert Path('big').read_bytes() == bytes(range(256)) * 8192"
CHANGE_HEAD = "with open('big', 'r+b') as file: file.write(os.urandom(16))"
GROW = "with open('big', 'ab') as file: file.write(b'x')"
CHANGE_HEAD_BY_MPI_IO = """from phoenix.mpi._io import storage
file = storage.current.open(os.path.abspath("big"), os.O_WRONLY)
with storage.current.changing(file, 0):
    os.pwrite(file, os.urandom(16), 0)
os.close(file)"""


def write_old_file(path):
    """Any later write changes the time of this file, however coarse the file system's clock."""
    path.write_bytes(BIG)
    os.utime(path, (1e9, 1e9))


@pytest.mark.slow
@pytest.mark.parametrize("is_rehearsal", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        [CHANGE_HEAD] * 3,
        [CHANGE_HEAD_BY_MPI_IO] * 3,
        [GROW, CHANGE_HEAD, GROW],
        ["os.remove('big')"],
        ["Path('new').write_text('new'); os.replace('new', 'big')"] * 2,
    ],
)
def test_a_large_input_outlasts_the_loops_changes_and_many_restores(job, changes, is_rehearsal):
    write_old_file(job.folder / "big")
    if is_rehearsal:
        job.settings["scratch"] = str(job.temporary / "scratch")
    rank = job.start()
    rank.run(READ_BIG)
    log = rank.value("files.peek_log()")
    for number, change in enumerate(changes, 1):
        rank.run(change)
        link = rank.save(number)
        rank.run(f"files.forget_before({number})\nPath('big').write_text('lost')")
        rank = job.restore(link, READ_BIG, log)
    assert not [line for line in job.said if "put back" not in line]


@pytest.mark.slow
@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("change", [CHANGE_HEAD, f"{GROW}\n{CHANGE_HEAD}"])
def test_a_large_input_that_only_ends_as_it_did_draws_a_warning(job, change, existed):
    if existed:
        write_old_file(job.folder / "big")
    writer, reader = job.start(count=2)
    writer.run("Path('big').write_bytes(b'!' + data[1:]); os.utime('big', (2e9, 2e9))", data=BIG)
    reader.run("Path('big').read_bytes()")
    writer.run(change)
    links = [writer.save(1), reader.save(1)]
    _, reader = job.start(*links)
    reader.run("files.begin_replay(log); Path('big').read_bytes()", log=links[1]["log"])
    assert len(job.said) == 1 and "big has changed since set-up read it" in job.said[0]


@pytest.mark.slow
def test_a_large_input_that_another_program_changed_draws_a_warning(job):
    write_old_file(job.folder / "big")
    rank = job.start()
    rank.run(READ_BIG)
    (job.folder / "big").write_bytes(b"!" + BIG[1:])
    job.restore(rank.save(1), "Path('big').read_bytes()")
    assert len(job.said) == 1 and "big has changed since set-up read it" in job.said[0]


@pytest.mark.slow
def test_another_large_input_of_the_same_size_and_time_draws_a_warning(job):
    write_old_file(path := job.folder / "big")
    rank = job.start()
    rank.run(READ_BIG)
    time = path.stat().st_mtime_ns
    path.write_bytes(bytes(byte ^ 1 for byte in BIG))
    os.utime(path, ns=(time, time))
    job.restore(rank.save(1), "Path('big').read_bytes()")
    assert len(job.said) == 1 and "big has changed since set-up read it" in job.said[0]


def test_a_chain_holds_back_the_stretch_between_its_links(job):
    set_up = "a = open('a', 'w'); a.write('set-up ')"
    stretch = "a.close(); c.write('stretch '); os.mkdir('d'); b = open('d/b', 'x'); b.write('b')"
    rank = job.start()
    rank.run(set_up + "; a.write('loop'); c = open('c', 'a'); c.write('loop ')")
    first = rank.save(1, "a", "c")
    rank.run(stretch + "; b.write('b')")
    last = rank.save(2, "a", "b", "c")
    rank = job.start(last)
    rank.run("files.begin_replay(log)", log=first["log"])
    rank.run(set_up)
    rank.jump(first, is_last=False)
    rank.run("files.begin_replay(log)", log=last["log"])
    rank.run(stretch)
    rank.jump(last)
    assert rank.value("a.closed, a.name, a.mode") == (True, "a", "w")
    rank.run("b.write('!'); c.write('!'); del b, c")
    assert job.tree() == {"a": b"set-up loop", "c": b"loop stretch !", "d": {"b": b"bb!"}}


def test_a_full_log_is_reported_as_unrepeatable(job):
    rank = job.start()
    rank.run("sys.modules['phoenix._resumable.files.call_log'].MOST_ENTRIES = 10")
    rank.run("for _ in range(100): os.path.exists('polled')")
    assert rank.value("files.queries, len(files.peek_log()['calls'])") == (100, 1)
    rank.run("for n in range(20): os.path.exists(str(n))")
    assert rank.value("files.unrepeatable") is None
    rank.run("for n in range(20): os.mkdir(str(n))")
    assert rank.value("files.unrepeatable").startswith("solver.py, line 1, changed more files")
    rank.run("files.take_log()")
    assert rank.value("files.unrepeatable") is None


@pytest.mark.slow
def test_reopening_a_log_again_and_again_does_not_fill_the_record(job):
    set_up = "for n in range(300): open('log', 'a').write('x')"
    rank = job.start()
    rank.run(set_up)
    link = rank.save(1)
    assert [len(runs) for runs in link["log"]["calls"].values()] == [100]
    job.restore(link, set_up)
