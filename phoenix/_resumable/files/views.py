"""The file system as the program sees it: the real one, or a copy-on-write overlay on top of it.

A rehearsal has an overlay that all ranks share. A replay has a private one, on top of either.
"""

import errno
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Final

from phoenix._resumable.files.journal import (
    HIDDEN,
    Change,
    UndoJournal,
    key_of,
    publish,
    temporary_in,
)
from phoenix._resumable.files.undo import remove_tree

Act = Callable[..., Any]  # makes the real call, given the real place of each path
_FOLLOWS_LINKS: Final = (Change.APPEND, Change.OVERWRITE, Change.EMPTY, Change.METADATA)
_MOST_LINKS: Final = 40


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class DiskView:
    """The real file system. Paths are absolute, and changes go to the journal first."""

    def __init__(self, journal: UndoJournal | None) -> None:
        self._journal = journal
        self._left_in_place: set[str] = set()

    def resolve(self, path: str, follow: bool = True) -> str:
        """Remove the symbolic links from a path: all of them, or all but its last part."""
        parent, name = os.path.split(path.rstrip("/") or "/")
        if follow or name in (".", ".."):
            return os.path.realpath(path)
        return os.path.join(os.path.realpath(parent), name)

    def locate(self, path: str, follow: bool = True) -> str:
        """Return the real place from which to read `path`."""
        return path

    def visible(self, place: str) -> str:
        """Return the path by which the program knows a real place."""
        return place

    def entries(self, path: str) -> dict[str, str]:
        """List a folder. Each name has "d" for a folder, "f" for a file, "l" for a link, or ""."""
        with os.scandir(path) as found:
            return {each.name: _letter(each) for each in found if not each.name.startswith(HIDDEN)}

    def change(self, change: Change, paths: Sequence[str], act: Act) -> Any:
        resolved = [self.resolve(path, change in _FOLLOWS_LINKS) for path in paths]
        if self._journal:
            self._journal.before(change, resolved)
        try:
            return act(*paths)
        except OSError as error:
            # A folder that holds only a journal must stay, but the program may remove and make it.
            path = resolved[0]
            if change is Change.REMOVE and error.errno == errno.ENOTEMPTY:
                if not self.entries(path):
                    return self._left_in_place.add(path)
            elif change is Change.CREATE and path in self._left_in_place:
                return self._left_in_place.remove(path)
            raise


class OverlayView(DiskView):
    """Sends every change to `folder`/files, and marks removed paths in `folder`/removed."""

    def __init__(self, lower: DiskView, folder: str, journal: UndoJournal | None) -> None:
        self.folder, self._lower, self._store = folder, lower, DiskView(journal)
        self._files, self._removed = f"{folder}/files", f"{folder}/removed"
        for each in (self._files, self._removed):
            os.makedirs(each, exist_ok=True)

    def resolve(self, path: str, follow: bool = True) -> str:
        done, links = "", 0
        parts = [part for part in reversed(path.split("/")) if part]
        while parts:
            part = parts.pop()
            if part in ("", ".", ".."):
                done = done.rpartition("/")[0] if part == ".." else done
            elif (parts or follow) and os.path.islink(place := self._place(f"{done}/{part}")):
                if (links := links + 1) > _MOST_LINKS:
                    raise os_error(errno.ELOOP)
                target = os.readlink(place)
                parts += reversed(target.split("/"))
                done = "" if target.startswith("/") else done
            else:
                done += f"/{part}"
        return done or "/"

    def locate(self, path: str, follow: bool = True) -> str:
        return self._place(self.resolve(path, follow))

    def visible(self, place: str) -> str:
        if place.startswith(self._files + "/"):
            return place.removeprefix(self._files)
        return self._lower.visible(place)

    def entries(self, path: str) -> dict[str, str]:
        path = self.resolve(path)
        upper, found = self._files + path, {}
        if self._place(path) != upper:
            removed = set(os.listdir(self._removed))
            for name, letter in self._lower.entries(path).items():
                if key_of(os.path.join(path, name)) not in removed:
                    found[name] = letter
            if not os.path.isdir(upper):
                return found
        return found | self._store.entries(upper)

    def change(self, change: Change, paths: Sequence[str], act: Act) -> Any:
        paths = [self.resolve(path, change in _FOLLOWS_LINKS) for path in paths]
        path, target = paths[0], paths[-1]
        in_the_way = self._place(target)
        is_folder = os.path.isdir(in_the_way) and not os.path.islink(in_the_way)
        if change in (Change.CREATE, Change.LINK) and os.path.lexists(in_the_way):
            raise os_error(errno.EEXIST)
        hides = change in (Change.REMOVE, Change.RENAME)
        if hides and is_folder and paths != [path, path] and self.entries(target):
            raise os_error(errno.ENOTEMPTY)
        if len(paths) == 2:
            self._copy_up(path, with_contents=True, with_children=True)
        # Contents that are about to go are not copied. An empty file takes their place.
        is_doomed = change is Change.EMPTY or hides
        is_new = self._copy_up(target, with_contents=not is_doomed)
        try:
            result = self._store.change(change, [self._files + each for each in paths], act)
        except OSError:
            if is_new and is_doomed:
                remove_tree(self._files + target)
            raise
        for each in paths if hides else ():
            self._hide(each)
        return result

    def imitate(self, change: Change, paths: Sequence[str], act: Act) -> None:
        """Repeat a change that succeeded in the first run, on what the overlay holds of it."""
        with suppress(OSError):
            paths = [self.resolve(path, change in _FOLLOWS_LINKS) for path in paths]
            uppers = [self._files + path for path in paths]
            os.makedirs(os.path.dirname(uppers[-1]), exist_ok=True)
            if change in (Change.REMOVE, Change.RENAME) and paths != [paths[0]] * 2:
                remove_tree(uppers[-1])
                self._hide(paths[0])
            act(*uppers)

    def own_place(self, path: str) -> str:
        """Return the place for the overlay's own version of a file, whatever lies below."""
        with suppress(OSError):
            upper = self._files + self.resolve(path)
            os.makedirs(os.path.dirname(upper), exist_ok=True)
            if not os.path.isdir(upper):
                return upper
        return temporary_in(self.folder)

    def _place(self, path: str) -> str:
        upper = self._files + path
        exists = os.path.lexists(upper)
        if exists and (os.path.islink(upper) or not os.path.isdir(upper)):
            return upper
        above = path
        while above:
            if os.path.lexists(f"{self._removed}/{key_of(above)}"):
                return upper
            above = above.rpartition("/")[0]
        lower = self._lower.locate(path, follow=False)
        return upper if exists and (os.path.islink(lower) or not os.path.isdir(lower)) else lower

    def _hide(self, path: str) -> None:
        marker = f"{self._removed}/{key_of(path)}"
        self._store.change(Change.APPEND, [marker], lambda place: open(place, "ab").close())

    def _copy_up(self, path: str, *, with_contents: bool, with_children: bool = False) -> bool:
        """Give the overlay its own version of `path`, if that exists. Return whether it is new."""
        upper, source = self._files + path, self._place(path)
        is_new = not os.path.lexists(upper)
        if is_new:
            self._copy_up(os.path.dirname(path), with_contents=True)
        if os.path.isdir(source) and not os.path.islink(source):
            with suppress(FileExistsError):
                self._store.change(Change.CREATE, [upper], os.mkdir)
            for name in self.entries(path) if with_children else ():
                self._copy_up(f"{path}/{name}", with_contents=True, with_children=True)
        elif is_new and os.path.lexists(source):
            temporary = temporary_in(self.folder)
            if with_contents or os.path.islink(source):
                shutil.copy2(source, temporary, follow_symlinks=False)
            else:
                open(temporary, "xb").close()
                shutil.copymode(source, temporary)
            return bool(self._store.change(Change.CREATE, [upper], lambda _: publish(temporary, _)))
        return is_new


def _letter(entry: os.DirEntry[str]) -> str:
    return "l" if entry.is_symlink() else "d" if entry.is_dir() else "f" if entry.is_file() else ""
