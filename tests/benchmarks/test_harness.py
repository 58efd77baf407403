"""Rounds, and contenders that cannot run."""

import os
import subprocess
import sys

import harness
import hpl_fetch
import isolation
import pytest
from harness import NotRun, Samples, alternate


def test_contenders_take_turns_and_a_slow_one_stops_early():
    order = []

    def contender(name):
        return lambda: order.append(name) or {"place": len(order)}

    results = alternate({name: contender(name) for name in "abc"}, 3, fewer={"c": 1})
    assert "".join(order) == "abcabab"
    assert results == {
        "place": {"a": Samples([1, 4, 6]), "b": Samples([2, 5, 7]), "c": Samples([3])}
    }


@pytest.mark.parametrize(
    ("rival", "reason"),
    [
        (["no-such-launcher"], "there is no `no-such-launcher` command"),
        (harness.python_command("-c", "print('{\"s\": 1}'); exit(3)"), "status 3"),
        (harness.python_command("-c", "pass"), "no figures"),
        (harness.needing("no_such_module", lambda: {"s": 1}), "no_such_module is not installed"),
        (lambda: sys.exit("wrong answer\nand a long log"), "wrong answer"),
    ],
)
def test_a_rival_that_cannot_run_has_a_reason_in_place_of_figures(rival, reason):
    by_name = alternate({"ours": lambda: {"s": 2}, "rival": rival}, 2)["s"]
    assert by_name["ours"] == Samples([2, 2])
    with pytest.raises(NotRun, match=reason):
        _ = by_name["rival"].median


def test_a_rival_that_fails_late_keeps_no_figure():
    answers = [{"s": 1}]
    assert isinstance(
        alternate({"ours": lambda: {"s": 2}, "rival": answers.pop}, 2)["s"]["rival"], NotRun
    )


def test_our_own_failure_is_not_passed_over():
    with pytest.raises(NotRun):
        alternate({"ours": ["no-such-launcher"], "rival": lambda: {"s": 1}}, 1)


def test_a_rival_counts_at_its_best_setting_that_ran():
    absent = NotRun("absent")
    by_name = {"ours": Samples([0]), "x 1": absent, "x 2": Samples([2]), "x 3": Samples([3])}
    assert harness.best(by_name, "x", min) == Samples([2])
    assert harness.best(by_name, "x") == Samples([3])
    assert harness.best(by_name, "x 1") is absent


def test_a_contender_ends_with_its_block_and_so_do_its_children():
    with harness.running(["sh", "-c", "sleep 600 & echo started; wait"]) as process:
        assert process.stdout.readline() == "started\n"
        copy = os.dup(process.stdout.fileno())
    with open(copy) as output:
        assert output.read() == ""  # a survivor would hold the pipe open


def test_without_a_namespace_an_isolated_rival_does_not_start(tmp_path, monkeypatch):
    unshare, trace = tmp_path / "unshare", tmp_path / "started"
    unshare.write_text("#!/bin/sh\necho Operation not permitted >&2; exit 1\n")
    unshare.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NotRun, match=r"no network namespace .*Operation not permitted"):
        isolation.run("-c", f"open({str(trace)!r}, 'w')")
    assert not trace.exists()


def test_an_isolated_program_has_loopback_and_refuses_a_namespace_in_use():
    program = """
import isolation, socket
isolation.enter()
socket.create_connection((listener := socket.create_server(("127.0.0.1", 0))).getsockname())
print("connected", flush=True)
isolation.enter()
"""
    try:
        command = isolation.command("-c", program)
    except NotRun as reason:
        pytest.skip(str(reason))
    done = subprocess.run(command, cwd=harness.FOLDER, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "connected\n")
    assert "lo is up" in done.stderr


def test_two_hosts_reach_each_other_and_have_no_other_route():
    try:
        with isolation.two_hosts() as hosts:
            routes = [harness.output_of([*host.prefix, "ip", "route"]) for host in hosts]
            first, second = hosts
            address = first.address, 7400
            listen = (
                f"import socket; s = socket.create_server({address}); print(flush=True); input()"
            )
            server = [*first.prefix, *harness.python_command("-c", listen)]
            with harness.running(server, stdin=subprocess.PIPE) as process:
                process.stdout.readline()
                dial = f"import socket; socket.create_connection({address}, 30).close()"
                client = subprocess.run([*second.prefix, *harness.python_command("-c", dial)])
    except NotRun as reason:
        pytest.skip(str(reason))
    assert client.returncode == 0
    assert [[line.split()[0] for line in each.splitlines()] for each in routes] == [
        ["10.77.0.0/24"]
    ] * 2


def test_without_hpl_or_the_tools_to_fetch_it_the_reason_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.delenv("HPL", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(hpl_fetch, "FOLDER", tmp_path)
    with pytest.raises(NotRun, match=r"needs apt-get.*set `HPL`"):
        hpl_fetch.program()
