import pytest

from phoenix._runtime.host.free_memory import free_bytes

# The line of /proc/self/cgroup, the mount's source, the limit's file, no limit, and the statistic.
VERSIONS = {
    "v1": ("4:memory:", "cgroup cgroup rw,memory", "memory.limit_in_bytes", 2**63, "total_rss"),
    "v2": ("0::", "cgroup2 cgroup2 rw", "memory.max", "max", "anon"),
}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"slurm/job": 5000}, 4700),
        ({"": 5000}, 4600),
        ({"slurm/job": 5000, "slurm/job/task": 4900}, 4700),
        ({"slurm/job": 5000, "slurm/job/task": 1000, "slurm/other": 10}, 900),
        ({"slurm/job": 200}, 0),
    ],
)
def test_the_cgroup_with_the_least_room_counts(version, limits, expected, tmp_path):
    group, source, limit_file, unlimited, statistic = VERSIONS[version]
    (tmp_path / "cgroup").write_text(f"1:cpu:/slurm/other\n{group}/slurm/job/task\n")
    (tmp_path / "mountinfo").write_text(f"37 36 0:33 / {tmp_path}/fs rw - {source}\n")
    for name, used in {"": 400, "slurm/job": 300, "slurm/job/task": 100, "slurm/other": 0}.items():
        (folder := tmp_path / "fs" / name).mkdir(parents=True)
        (folder / limit_file).write_text(f"{limits.get(name, unlimited)}\n")
        (folder / "memory.stat").write_text(f"cache 7\n{statistic} {used}\n")
    assert free_bytes(tmp_path) == expected


def test_without_cgroups_the_host_counts(tmp_path):
    assert free_bytes(tmp_path) > 2**20
