import errno
import json
import os

import pytest

from phoenix import CheckpointError
from phoenix._storage.checkpoint_folder import CheckpointFolder
from phoenix._storage.checkpoint_format import seal


@pytest.fixture
def archive(tmp_path):
    return CheckpointFolder(tmp_path / "saved")


def write(archive, step):
    name = archive.new_name()
    parts = {
        part: archive.write_part(name, part, [f"{part} at {step}".encode(), b"", b"tail"])
        for part in ("a", "b")
    }
    archive.commit(name, {"step": step}, parts)
    return archive.folder / name


def newest(archive):
    """The step of the checkpoint that would be resumed, and the warnings."""
    warnings = []
    stored = archive.newest(warnings.append)
    if stored is None:
        return None, warnings
    step = stored.summary["step"]
    blocks = [bytes(block) for block in archive.read_part(stored, "b")]
    assert blocks == [f"b at {step}".encode(), b"", b"tail"]
    return step, warnings


def test_a_missing_or_empty_folder_has_no_checkpoint(archive):
    assert newest(archive) == (None, [])
    archive.folder.mkdir()
    assert newest(archive) == (None, [])


def test_the_newest_two_are_kept_and_other_files_are_left_alone(archive):
    archive.new_name()
    (archive.folder / "checkpoint-notes").write_text("mine")
    paths = [write(archive, step) for step in range(4)]
    assert sorted(archive.folder.iterdir()) == [*paths[2:], archive.folder / "checkpoint-notes"]
    assert newest(archive) == (3, [])


def test_a_torn_checkpoint_is_named_and_skipped(archive):
    write(archive, 1)
    name = archive.new_name()
    archive.write_part(name, "a", [b"half"])
    step, [warning] = newest(archive)
    assert step == 1 and name in warning and "torn" in warning


@pytest.mark.parametrize("file", ["manifest", "a", "b"])
def test_every_damaged_byte_and_every_truncation_is_caught(archive, file):
    write(archive, 1)
    path = write(archive, 2) / file
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            step, [warning] = newest(archive)
            assert step == 1 and f"{path.parent} is damaged: its file {file} " in warning


def test_a_part_of_another_checkpoint_is_caught(archive):
    older, newer = write(archive, 1), write(archive, 2)
    (newer / "a").write_bytes((older / "a").read_bytes())
    assert newest(archive)[0] == 1


def test_a_damaged_checkpoint_does_not_displace_a_good_one(archive):
    good = write(archive, 1)
    (write(archive, 2) / "a").unlink()
    assert newest(archive)[0] == 1
    assert [good, write(archive, 3)] == sorted(archive.folder.iterdir())


def test_work_is_not_started_afresh_over_damaged_checkpoints(archive):
    (write(archive, 1) / "manifest").unlink()
    with pytest.raises(CheckpointError, match=r"no checkpoint in .* is whole.*manifest"):
        newest(archive)


def test_a_newer_format_is_refused_rather_than_skipped(archive):
    write(archive, 1)
    (write(archive, 2) / "manifest").write_bytes(seal(json.dumps({"format": 2}).encode()))
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade"):
        newest(archive)


@pytest.mark.parametrize("syncs", range(3))
def test_a_full_disk_costs_no_checkpoint(archive, monkeypatch, syncs):
    kept = [write(archive, 1), write(archive, 2)]
    allowed = iter(range(syncs))

    def fsync(_):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        write(archive, 3)
    archive.discard("checkpoint-00000003")
    assert sorted(archive.folder.iterdir()) == kept
    assert newest(archive) == (2, [])


def test_a_folder_that_is_not_shared_is_named(archive, tmp_path):
    name = archive.new_name()
    with pytest.raises(OSError, match="do all peers share"):
        CheckpointFolder(tmp_path / "elsewhere").write_part(name, "a", [b"x"])
