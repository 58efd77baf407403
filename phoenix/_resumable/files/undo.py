"""Puts the paths of one journal folder back as they were at the start of an epoch.

Each step compares a path with its pre-image and repairs the difference, and the journal is cleared
only afterwards. So a process may be killed at any point, and the next one simply begins again.
"""

import os
import shutil
from contextlib import suppress
from typing import Any

from phoenix._resumable.files import journal
from phoenix._resumable.files.journal import START, describe, epochs, names_in
from phoenix.errors import CheckpointError


def check_history(folder: str, epoch: int, rank: int, described: dict[str, Any]) -> None:
    """Raise unless the folder can go back to the checkpoint that `described` it."""
    cure = "to go on with the files as they are, apart from cutting back appended ones,"
    if not os.path.isdir(folder):
        raise CheckpointError(
            f"{described['file'] or 'the files'} cannot be put back to the checkpoint without the "
            f"hidden folder {folder}, which is removed when a job finishes; run where that folder "
            f"is visible or, {cure} create it empty"
        )
    if not os.path.exists(f"{folder}/README"):  # the user has taken that cure
        journal.write_lengths(folder, epoch, rank, described)
    elif not has_token(folder, epoch, rank, described):
        raise CheckpointError(
            f"{described['file'] or 'the files'} cannot be put back to this checkpoint, because "
            f"the job has since gone back to an earlier one, or no longer keeps it; resume from "
            f"the checkpoint that was last used or, {cure} empty {folder}"
        )


def has_token(folder: str, epoch: int, rank: int, described: dict[str, Any]) -> bool:
    try:
        return bool(journal.read(f"{folder}/epochs/{epoch}/rank.{rank}") == described)
    except (OSError, ValueError):
        return False


def undo(folder: str, epoch: int) -> str | None:
    """Undo `epoch` and all later ones. Return the folder of what was kept aside, if anything."""
    shutil.rmtree(f"{folder}/writers", ignore_errors=True)
    later = [(number, place) for number, place in epochs(folder) if number >= epoch]
    states, data = _pre_images(later, epoch)
    for path, state in states.items():
        if epoch != START and state["kind"] == "file":
            check_length(path, state["length"], data.get(path))
    for number, place in later:  # the later checkpoints cannot be restored from here on
        for name in names_in(place):
            if number > epoch and name.startswith("rank."):
                os.unlink(f"{place}/{name}")

    aside = _KeptAside(folder)
    returning = {_identity(place) for place in data.values()}
    for path in sorted(states, reverse=True):  # a folder's contents come before the folder
        if _is_reachable(path) and _is_in_the_way(states[path], data.get(path), returning):
            aside.take(path, is_needed=_identity(path) not in returning)
    for path in sorted(states):
        if _is_reachable(path):
            _bring_back(states[path], data.get(path), aside)

    for number, place in reversed(later):
        if number > epoch:
            os.rename(place, journal.temporary_in(folder))
            continue
        for name in names_in(place):
            if not name.startswith("rank."):
                os.unlink(f"{place}/{name}")
    for name in names_in(folder):
        if name.startswith("temporary."):
            remove_tree(f"{folder}/{name}")
    return aside.folder if os.path.exists(aside.folder) else None


def check_length(path: str, length: int, stand_in: str | None = None) -> None:
    found = describe(stand_in or path).get("length")
    if (found or 0) < length:
        now = "is missing" if found is None else f"has only {found:,}"
        raise CheckpointError(
            f"{path} had {length:,} bytes at the checkpoint, and {now}; put the file back, or "
            "start the job afresh"
        )


def remove_tree(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def _pre_images(
    later: list[tuple[int, str]], epoch: int
) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Return each path's earliest record, and the earliest copy of each file that needs one.

    A copy from a later epoch than the record will do, since the file only grew in between.
    """
    states: dict[str, dict[str, Any]] = {}
    copies: dict[str, str] = {}
    lengths: dict[str, int] = {}
    for number, place in later:
        for name in names_in(place):
            key, _, suffix = name.partition(".")
            if suffix == "data":
                copies.setdefault(key, f"{place}/{name}")
            elif not suffix:
                state = journal.read(f"{place}/{name}")
                states.setdefault(state["path"], state)
            elif number == epoch:
                # The ranks flushed a shared file one after another, so the last saw all of it.
                for path, length in journal.read(f"{place}/{name}")["lengths"].items():
                    lengths[path] = max(length, lengths.get(path, 0))
    for path, length in lengths.items():
        known = states[path] if states.get(path, {}).get("kind") == "file" else {}
        states[path] = known | {"path": path, "kind": "file", "length": length}
    keys = {path: journal.key_of(path) for path in states if states[path].get("length")}
    return states, {path: copies[key] for path, key in keys.items() if key in copies}


def _identity(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_dev, status.st_ino


def _is_reachable(path: str) -> bool:
    """False if a folder above `path` is now missing, or is a link that leads to other files."""
    parent = os.path.dirname(path)
    return os.path.isdir(parent) and os.path.realpath(parent) == parent


def _is_in_the_way(
    state: dict[str, Any], data: str | None, returning: set[tuple[int, int]]
) -> bool:
    now = describe(state["path"])
    if now["kind"] == "absent":
        return False
    if (now["kind"], now.get("target")) != (state["kind"], state.get("target")):
        return True
    if state.get("length") == 0:  # to cut a file that was renamed to here would cut its pre-image
        return _identity(state["path"]) in returning
    return data is not None and _identity(data) != _identity(state["path"])


def _bring_back(state: dict[str, Any], data: str | None, aside: "_KeptAside") -> None:
    path, kind = state["path"], state["kind"]
    if not os.path.lexists(path):
        if kind == "folder":
            os.mkdir(path)
        elif kind == "link":
            os.symlink(state["target"], path)
        elif data:
            journal.link_or_copy(data, path)
        elif state.get("length") == 0:
            open(path, "xb").close()
        else:
            return
    if "mode" in state and describe(path)["mode"] != state["mode"]:
        with suppress(PermissionError):
            os.chmod(path, state["mode"])
    if kind == "file" and os.path.getsize(path) > state["length"]:
        aside.cut(path, state["length"])


class _KeptAside:
    """A new folder for whatever one roll-back takes away. It is created on first use."""

    def __init__(self, journal_folder: str) -> None:
        self._base, name = os.path.split(journal_folder)
        top = os.path.join(self._base, name.replace(journal.UNDO_PREFIX, journal.KEPT_PREFIX))
        number = max((int(name) for name in names_in(top) if name.isdecimal()), default=0)
        self.folder = f"{top}/{number + 1}"

    def take(self, path: str, *, is_needed: bool) -> None:
        state = describe(path)
        if state["kind"] == "folder" and not os.listdir(path):
            os.rmdir(path)
        elif not is_needed or state.get("length") == 0:
            os.unlink(path)
        elif state["kind"] == "folder":  # what is left in it was not written by the job
            for name in os.listdir(path):
                shutil.move(f"{path}/{name}", self._place(f"{path}/{name}"))
            os.rmdir(path)
        else:
            shutil.move(path, self._place(path))

    def cut(self, path: str, length: int) -> None:
        with open(path, "rb") as file, open(self._place(f"{path}.from-{length}"), "xb") as tail:
            file.seek(length)
            shutil.copyfileobj(file, tail)
        mode = describe(path)["mode"]
        if is_read_only := not os.access(path, os.W_OK):
            os.chmod(path, mode | 0o200)
        os.truncate(path, length)
        if is_read_only:
            os.chmod(path, mode)

    def _place(self, path: str) -> str:
        os.makedirs(os.path.dirname(place := self.folder), mode=0o700, exist_ok=True)
        *folders, name = path.removeprefix(self._base + "/").strip("/").split("/")
        for each in folders:
            place += f"/{each}"
            while os.path.islink(place) or os.path.isfile(place):
                place += "~"
        os.makedirs(place, exist_ok=True)
        place += f"/{name}"
        while os.path.lexists(place):
            place += "~"
        return place
