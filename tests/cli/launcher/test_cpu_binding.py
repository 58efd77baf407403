import json
import os

import pytest

from phoenix._cli.launcher import cpu_binding


def test_binding_uses_every_core_before_a_second_hardware_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_binding, "allowed_cpus", lambda: {0, 1, 2, 3, 5})
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3"]):
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    assert cpu_binding.binding_order(tmp_path) == [0, 2, 5, 1, 3]
    assert cpu_binding.show_cpus([0, 1, 2, 3, 5]) == "0-3,5"


def test_bound_peers_run_where_the_report_says_with_all_their_threads(jobs):
    program = jobs.program("""
        threads = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
        print([os.getpid(), *set().union(*threads)])
    """)
    ran = jobs.run("-n", 3, "--bind-to", "core", "--report-bindings", program)
    bindings = dict(map(json.loads, ran.stdout.splitlines()))
    assert len(set(bindings.values())) == min(3, len(os.sched_getaffinity(0)))
    assert all(
        f"pid {pid}) is bound to core {cpu}\n" in ran.stderr for pid, cpu in bindings.items()
    )


@pytest.mark.parametrize(("peers", "threads"), [(1, "8"), (3, "2"), (20, "1")])
def test_peers_share_the_cores_for_blas(peers, threads, monkeypatch):
    monkeypatch.setattr(cpu_binding, "usable_cores", lambda: 8)
    capped = cpu_binding.with_thread_caps({"MKL_NUM_THREADS": "5"}, peers)
    assert capped["OPENBLAS_NUM_THREADS"] == capped["OMP_NUM_THREADS"] == threads
    assert capped["MKL_NUM_THREADS"] == "5"


def test_the_users_openmp_setting_is_not_overridden_by_a_librarys():
    assert cpu_binding.with_thread_caps({"OMP_NUM_THREADS": "3"}, 2) == {"OMP_NUM_THREADS": "3"}
