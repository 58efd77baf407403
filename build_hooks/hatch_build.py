"""Has hatchling put the C extension in a wheel, or beside its sources for an editable install.

If the extension cannot be built, the install still succeeds, and the wheel is a pure one.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ExtensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        script = Path(self.root, "build_hooks", "compile_extension.py")
        place = [] if version == "editable" else ["--into", self._scratch.name]
        subprocess.run([sys.executable, script, "--optional", *place], check=True)
        for built in Path(self._scratch.name).glob("*.so"):
            build_data["force_include"][str(built)] = f"phoenix/_native/{built.name}"
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
