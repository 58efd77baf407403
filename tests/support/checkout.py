"""The project's own files, for tests that build or install it."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGED = ["pyproject.toml", "README.md", "LICENSE", ".gitignore"]
PACKAGED += ["build_hooks", "phoenix", "examples"]


def copy_project(folder, *extra):
    """Copy the working tree's packaged files, and `extra` ones, to `folder`."""
    for name in (*PACKAGED, *extra):
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so")
            )
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def output_of(*argv, timeout_s=600, **options):
    """Run a command that must succeed, and return what it wrote to stdout."""
    words = [str(word) for word in argv]
    done = subprocess.run(
        words,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout_s,
        **options,
    )
    assert done.returncode == 0, f"{words}: status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
