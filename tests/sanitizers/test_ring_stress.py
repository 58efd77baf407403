"""Runs ring_stress.c on the rings, and on broken copies of them that it must catch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkout import ROOT, output_of

NATIVE = ROOT / "phoenix" / "_native"
# ThreadSanitizer finds bytes that are not ordered by their count. It also serialises atomics, so
# only the plain build lets the processor reorder a store and a load, and lose a wake-up that way.
SANITIZED, PLAIN = ("-O1", "-g", "-fsanitize=thread"), ("-O3",)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc"
    ),
]


def stress(folder, flags, capacity, seconds, *, rings=NATIVE / "rings.c", patience_s=20):
    program, source = folder / "ring_stress", Path(__file__).with_name("ring_stress.c")
    common = "-std=gnu11", "-Wall", "-Werror", "-pthread", f"-I{NATIVE}"
    output_of("gcc", *common, *flags, source, rings, "-o", program)
    argv = [program, str(capacity), str(seconds), str(patience_s)]
    # Older sanitizers cannot start where the kernel randomises addresses widely.
    if not subprocess.run(["setarch", "-R", "true"], capture_output=True, timeout=60).returncode:
        argv = ["setarch", "-R", *argv]
    env = {"PATH": os.environ["PATH"], "TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("capacity", [1, 16, 256])
@pytest.mark.parametrize("flags", [SANITIZED, PLAIN], ids=["sanitized", "plain"])
def test_every_byte_and_every_wake_up_arrives(tmp_path, flags, capacity):
    ran = stress(tmp_path, flags, capacity, 3)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert min(map(int, ran.stdout.split())) > 10, "an end hardly slept"


def relaxed(field):
    store = f"(&rings->mine->{field}, rings->{field}"
    return f"atomic_store{store})", f"atomic_store_explicit{store}, memory_order_relaxed)"


@pytest.mark.parametrize(
    ("change", "report"),
    [
        (relaxed("written"), "data race"),
        (relaxed("consumed"), "data race"),
        (("take_request(rings, WANTS_ROOM)", "false"), "lost wake-up"),
    ],
    ids=["relaxed-written", "relaxed-consumed", "no-wake-up-for-room"],
)
def test_a_broken_ring_is_caught(tmp_path, change, report):
    text, broken = (NATIVE / "rings.c").read_text(), tmp_path / "rings.c"
    assert text.count(change[0]) == 1, "rings.c has changed; break the new code in the same way"
    broken.write_text(text.replace(*change))
    ran = stress(tmp_path, SANITIZED, 16, 60, rings=broken, patience_s=3)
    assert ran.returncode and report in ran.stderr, ran
