import math

import pytest

from phoenix._runtime.host import cores

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("group", "root", "source", "files", "expected"),
    [
        ("0::/", "/", V2, {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b", "/", V2, {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 0.5),
        ("0::/a", "/", V2, {"a/cpu.max": "max 100000", "b/cpu.max": "1 1"}, math.inf),
        ("3:cpu,cpuacct:/d/x", "/d/x", V1, {"cpu.cfs_quota_us": 30, "cpu.cfs_period_us": 10}, 3),
        ("3:cpu:/", "/", V1, {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 10}, math.inf),
        ("3:cpuset:/", "/", V1, {"cpu.cfs_quota_us": 1, "cpu.cfs_period_us": 1}, math.inf),
        ("junk", "/", V2, {}, math.inf),
    ],
)
def test_the_tightest_quota_counts(group, root, source, files, expected, tmp_path):
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(f"37 36 0:33 {root} {tmp_path}/fs rw shared:1 - {source}\n")
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{text}\n")
    assert cores.quota(tmp_path) == expected


@pytest.mark.parametrize(("quota", "usable"), [(0.2, 1), (2.5, 2), (9, 4), (math.inf, 4)])
def test_usable_cores_are_the_fewer_of_affinity_and_quota(quota, usable, monkeypatch):
    monkeypatch.setattr(cores, "quota", lambda: quota)
    monkeypatch.setattr(cores, "allowed_cpus", lambda: {0, 1, 6, 7})
    assert cores.usable_cores() == usable
