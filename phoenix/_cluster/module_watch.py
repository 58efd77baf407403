"""Notices that one of the user's modules has been edited while a cluster runs.

Peers that had imported it keep the old text and later ones get the new, so results may be mixed.
"""

import os
import sys
from contextlib import suppress
from time import perf_counter

from phoenix._runtime.failure import installed_folders

_TIME_SHARE = 0.02


class ModuleWatch:
    def __init__(self) -> None:
        self._times: dict[str, int | None] = {}  # by file: when it had last been changed
        self._modules = 0  # how many there were, when they were last listed
        self._check_at = 0.0

    def edited(self) -> list[str]:
        """Return the files that have changed since the last call. Very frequent calls skip this."""
        if perf_counter() < self._check_at:
            return []
        if len(sys.modules) != self._modules:
            self._list_files()
        began_at, edited = perf_counter(), []
        for file, before in list(self._times.items()):
            with suppress(OSError):
                now = self._times[file] = os.stat(file).st_mtime_ns
                edited += [file] * (before not in (None, now))
        self._check_at = began_at + (perf_counter() - began_at) / _TIME_SHARE
        return edited

    def _list_files(self) -> None:
        modules = dict(sys.modules)
        self._modules = len(modules)
        for module in modules.values():
            file = getattr(module, "__dict__", {}).get("__file__")
            is_own = isinstance(file, str) and not file.startswith(installed_folders())
            if is_own and module is not modules["__main__"]:
                self._times.setdefault(str(file), None)
