"""The result log drops what snapshots make needless, and keeps what any replay still needs."""

from contextlib import closing, nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoenix import _codec as codec
from phoenix import _limits
from phoenix._protocol.messages import LoopSnapshot, Outcome, Signature
from phoenix._storage import results_files
from phoenix._storage.checkpoint_folder import CheckpointFolder
from phoenix._storage.checkpoint_format import regroup
from phoenix._storage.result_log import ResultLog

# A program is a list, in which None is a call, and a list of programs is a loop's iterations.
programs = st.recursive(
    st.lists(st.none(), max_size=3),
    lambda inner: st.lists(st.none() | st.lists(inner, min_size=1, max_size=4), max_size=3),
    max_leaves=15,
)


def outcome(call, size_bytes=1):
    return Outcome(Signature("once", b"", str(call)), [bytes(size_bytes)])


def record(program, log, size_bytes=1, begun=None):
    """Run a program as a member does, and yield just before each call."""
    begun = begun or [0]
    for step in program:
        if step is None:
            yield
            log.append(outcome(log.length, size_bytes))
            continue
        loop, first_call = begun[0], log.length
        begun[0], snapshot_at = loop + 1, first_call
        for index, body in enumerate(step):
            if log.length > snapshot_at:
                place, snapshot_at = (loop, first_call, log.length, index), log.length
                log.add_snapshot(LoopSnapshot(*place, b"", begun[0], 0, [], b"%d" % log.length))
            yield from record(body, log, size_bytes, begun)


def replay(program, log, where=None):
    """Run a program from the log, jumping where it can, and return the call that it gets to."""
    where = where or {"call": 0, "begun": 0}
    for step in program:
        if step is None:
            if where["call"] == log.length:
                where["has ended"] = True
            if "has ended" in where:
                break
            assert log[where["call"]].signature.arguments == str(where["call"])
            where["call"] += 1
            continue
        loop, where["begun"] = where["begun"], where["begun"] + 1
        if first := log.latest_iteration(loop):
            snapshot = log.latest_snapshot(loop)
            assert snapshot.state == b"%d" % snapshot.call
            where.update(call=snapshot.call, begun=snapshot.loops_begun)
        for body in step[first:]:
            replay(body, log, where)
    return where["call"]


def fetch(joiner, leader):
    is_all = False
    while not is_all:
        entries, is_all = leader.batch(joiner.length, joiner.last_position)
        joiner.extend(entries)


@given(programs, st.data(), st.sampled_from([0, 10**6]))
def test_a_member_and_a_joiner_can_both_go_back_to_a_checkpoint(program, data, memory_bytes):
    with (
        closing(ResultLog(memory_bytes)) as leader,
        closing(ResultLog(memory_bytes)) as joiner,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(_limits, "RECORD_BATCH_BYTES", 1)
        checkpoints = [0]
        for _ in record(program, leader):
            if data.draw(st.booleans()):
                checkpoints = [*checkpoints[-1:], leader.length]
            leader.compact(checkpoints)
            if data.draw(st.booleans()):
                fetch(joiner, leader)
        fetch(joiner, leader)
        joiner.compact(checkpoints)
        call = data.draw(st.sampled_from(checkpoints))
        for log in leader, joiner:
            assert replay(program, log) == log.length
            log.truncate(call)
            assert replay(program, log) == call


def test_a_joiner_can_finish_the_iteration_that_it_is_in():
    log = ResultLog()
    log.fetched_by_joiners[7] = 4
    for _ in record([[[None] * 3] * 5], log):
        log.compact([])
    assert [call for call in range(15) if call in log] == [3, 4, 5, 12, 13, 14]


def test_dropped_results_leave_the_disk_too():
    with closing(ResultLog(memory_bytes=0)) as log:
        for _ in record([None, [[None] * 2] * 200], log, size_bytes=1000):
            log.compact([])
            assert log.disk_bytes < 10_000
        assert log[0] == outcome(0, 1000)


def write(writer, folder, calls):
    """Write a checkpoint's results, and return their files' inodes and the log that they hold."""
    name = folder.new_name()
    folder.commit(name, {}, writer.write(folder, name, calls))
    stored, loaded = folder.verified(name), ResultLog()
    for file in results_files.in_order(stored.parts):
        for block in regroup(folder.read_part(stored, file)):
            results_files.add_to_log(loaded, codec.decode(*block))
    return {file: (folder.folder / name / file).stat() for file in stored.parts}, loaded


@pytest.fixture
def no_syncing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@given(programs, st.data())
def test_each_checkpoint_on_disk_holds_a_whole_replay(tmp_path_factory, program, data):
    log, folder = ResultLog(), CheckpointFolder(tmp_path_factory.mktemp("saved"))
    writer = results_files.ResultsWriter(lambda: nullcontext(log))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(results_files, "_LEAST_FILE_BYTES", 0)
        patch.setattr("os.fsync", lambda descriptor: None)
        for _ in record(program, log):
            log.compact([])
            if data.draw(st.booleans()):
                assert replay(program, write(writer, folder, log.length)[1]) == log.length


def bytes_written(program, tmp_path, size_bytes):
    """Take a checkpoint in every call, and return the bytes written and the last one's files."""
    log, folder, written, before = ResultLog(), CheckpointFolder(tmp_path), 0, set()
    writer = results_files.ResultsWriter(lambda: nullcontext(log))
    for _ in record(program, log, size_bytes):
        log.compact([])
        files = write(writer, folder, log.length)[0].values()
        written += sum(file.st_size for file in files if file.st_ino not in before)
        before = {file.st_ino for file in files}
    return written, len(files)


def test_only_new_results_are_written(tmp_path, no_syncing):
    assert bytes_written([None] * 21, tmp_path, 100_000)[0] < 21 * 100_000


def test_results_from_before_a_loop_are_written_once(tmp_path, no_syncing):
    program = [*[None] * 10, [[None]] * 30]
    assert bytes_written(program, tmp_path, 100_000)[0] < 11 * 100_000


def test_the_files_stay_few(tmp_path, no_syncing, monkeypatch):
    monkeypatch.setattr(results_files, "_LEAST_FILE_BYTES", 0)
    monkeypatch.setattr(results_files, "_AMPLE_FILES", 2)
    written, files = bytes_written([None] * 64, tmp_path, 1000)
    assert files <= 2 + 7
    assert written < 7 * 64 * 1100


def test_without_hard_links_everything_is_written_again(tmp_path, no_syncing, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("os.link", refuse)
    assert bytes_written([None] * 4, tmp_path, 100_000)[0] > 6 * 100_000
