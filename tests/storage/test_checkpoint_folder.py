import errno
import json
import os

import pytest

from phoenix import CheckpointError
from phoenix._storage.checkpoint_folder import CheckpointFolder
from phoenix._storage.checkpoint_format import with_checksum


@pytest.fixture
def checkpoints(tmp_path):
    return CheckpointFolder(tmp_path / "saved")


def write(checkpoints, step):
    name = checkpoints.new_name()
    parts = {
        part: checkpoints.write_part(name, part, [f"{part} at {step}".encode(), b"", b"tail"])
        for part in ("a", "b")
    }
    checkpoints.commit(name, {"step": step}, parts)
    return checkpoints.folder / name


def newest(checkpoints):
    """The step of the checkpoint that would be resumed, and the warnings."""
    warnings = []
    stored = checkpoints.newest(warnings.append)
    if stored is None:
        return None, warnings
    step = stored.summary["step"]
    blocks = [bytes(block) for block in checkpoints.read_part(stored, "b")]
    assert blocks == [f"b at {step}".encode(), b"", b"tail"]
    return step, warnings


def test_a_missing_or_empty_folder_has_no_checkpoint(checkpoints):
    assert newest(checkpoints) == (None, [])
    checkpoints.folder.mkdir()
    assert newest(checkpoints) == (None, [])


def test_the_newest_two_are_kept_and_other_files_are_left_alone(checkpoints):
    checkpoints.new_name()
    (checkpoints.folder / "checkpoint-notes").write_text("mine")
    paths = [write(checkpoints, step) for step in range(4)]
    assert sorted(checkpoints.folder.iterdir()) == [
        *paths[2:],
        checkpoints.folder / "checkpoint-notes",
    ]
    assert newest(checkpoints) == (3, [])


def test_setting_aside_keeps_whole_checkpoints_and_no_draft(checkpoints):
    write(checkpoints, 1)
    checkpoints.new_name()
    assert newest(CheckpointFolder(checkpoints.set_aside())) == (1, [])
    assert (newest(checkpoints), checkpoints.set_aside()) == ((None, []), None)


def test_a_torn_checkpoint_is_named_and_skipped(checkpoints):
    write(checkpoints, 1)
    name = checkpoints.new_name()
    checkpoints.write_part(name, "a", [b"half"])
    step, [warning] = newest(checkpoints)
    assert step == 1 and name in warning and "torn" in warning


@pytest.mark.parametrize("file", ["manifest", "a", "b"])
def test_every_damaged_byte_and_every_truncation_is_caught(checkpoints, file):
    write(checkpoints, 1)
    path = write(checkpoints, 2) / file
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            step, [warning] = newest(checkpoints)
            assert step == 1 and f"{path.parent} is damaged: its file {file} " in warning


def test_a_part_of_another_checkpoint_is_caught(checkpoints):
    older, newer = write(checkpoints, 1), write(checkpoints, 2)
    (newer / "a").write_bytes((older / "a").read_bytes())
    assert newest(checkpoints)[0] == 1


def test_a_damaged_checkpoint_does_not_displace_a_good_one(checkpoints):
    good = write(checkpoints, 1)
    (write(checkpoints, 2) / "a").unlink()
    assert newest(checkpoints)[0] == 1
    assert [good, write(checkpoints, 3)] == sorted(checkpoints.folder.iterdir())


def test_work_is_not_started_afresh_over_damaged_checkpoints(checkpoints):
    (write(checkpoints, 1) / "manifest").unlink()
    with pytest.raises(CheckpointError, match=r"no checkpoint in .* is whole.*manifest"):
        newest(checkpoints)


def test_a_newer_format_is_refused_rather_than_skipped(checkpoints):
    write(checkpoints, 1)
    (write(checkpoints, 2) / "manifest").write_bytes(
        with_checksum(json.dumps({"format": 3}).encode())
    )
    with pytest.raises(CheckpointError, match=r"format 3.*upgrade"):
        newest(checkpoints)


@pytest.mark.parametrize("syncs", range(3))
def test_a_full_disk_costs_no_checkpoint(checkpoints, monkeypatch, syncs):
    kept = [write(checkpoints, 1), write(checkpoints, 2)]
    allowed = iter(range(syncs))

    def fsync(_):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        write(checkpoints, 3)
    checkpoints.discard("checkpoint-00000003")
    assert sorted(checkpoints.folder.iterdir()) == kept
    assert newest(checkpoints) == (2, [])


def test_a_folder_that_is_not_shared_is_named(checkpoints, tmp_path):
    name = checkpoints.new_name()
    with pytest.raises(OSError, match="do all peers share"):
        CheckpointFolder(tmp_path / "elsewhere").write_part(name, "a", [b"x"])
