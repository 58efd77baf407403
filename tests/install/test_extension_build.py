"""The C extension is there where it should be, and is rebuilt when it should be."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from build_hooks import compile_extension
from tests.support.checkout import copy_project

MISSING = compile_extension.missing_requirement()
pytestmark = pytest.mark.skipif(MISSING is not None, reason=f"no C extension: {MISSING}")


def test_a_machine_that_can_build_the_extension_has_it():
    """Otherwise a failed build would only make the extension's tests skip."""
    spec = find_spec("phoenix._native._datapath")
    assert spec, "the extension is not built; `make extension` says why"
    assert compile_extension.is_current(Path(spec.origin)), "it is stale; run `make extension`"


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_changed_source_is_compiled_again_and_a_broken_one_leaves_no_build(tmp_path):
    folder = copy_project(tmp_path) / "phoenix" / "_native"
    built, header = folder / compile_extension.FILE_NAME, folder / "rings.h"

    def run(*flags):
        argv = [sys.executable, tmp_path / "build_hooks" / "compile_extension.py", *flags]
        return subprocess.run(argv, capture_output=True, text=True, timeout=120)

    assert run("--if-changed").returncode == 0
    first = built.stat()
    assert run("--if-changed").returncode == 0
    assert built.stat().st_mtime_ns == first.st_mtime_ns

    header.write_text(header.read_text() + "#error broken on purpose\n")
    os.utime(header, (first.st_mtime + 1,) * 2)
    tolerant = run("--if-changed", "--optional")
    assert tolerant.returncode == 0 and not built.exists()
    assert "broken on purpose" in tolerant.stderr and "pure Python" in tolerant.stderr
    assert run().returncode == 1
