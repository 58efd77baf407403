"""`phoenix status`, `top` and `stacks`, the metrics and the log, on real jobs."""

import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import termios
import urllib.request

import pytest

from tests.support.hosts import Hosts
from tests.support.jobs import PATIENCE_S, SCRIPTS, wait_until
from tests.support.programs import finish, join, start_counter

STUCK = """
    async def program(comm):
        print("arrived")
        if comm.rank == 0:
            time.sleep(600)
        await comm.recv(0, tag=7)

    async def dawdle():
        await trio.sleep(600)

    async def main():
        phoenix.log("\\x1b[2J[bold]")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(dawdle)
            await phoenix.run_ranks(program, size=3)
    phoenix.run(main)
"""

CHATTER = """
    async def chat(vps):
        for eighth in range(8):
            await P_send(eighth << 61, None)

    async def main():
        while True:
            await phoenix.once(trio.sleep, 0.1)
            await phoenix.gather(chat)
    phoenix.run(main)
"""


def states(jobs):
    return [peer["state"] for peer in jobs.members()]


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE_S) as response:
        return response.read().decode()


@pytest.mark.slow
def test_a_stuck_job_is_seen_through_even_with_its_lead_stopped(jobs):
    flags = "--job-file", jobs.job_file, "--metrics", 0
    launcher = jobs.start("-n", 3, *flags, jobs.program(STUCK))
    launcher.wait_for("arrived", 3)
    launcher.wait_for(re.escape(r"\x1b[2J[bold]"))

    def stacks():
        text = jobs.phoenix("stacks").stdout
        return (
            text.count("waits for a message from rank 0, tag 7") == 2 and "0: runs" in text and text
        )

    text = wait_until(stacks, "every rank to be where it stays")
    assert re.search(r"rank 0: runs\n +File .*program.py.*, in program\n +time.sleep", text)
    assert text.count("dawdle: waits in trio.sleep") == 3

    def top():
        rows = re.findall(
            r"^ +(\d) \S+ +33.3% +(\d+)%", jobs.phoenix("top", "--interval", 0.2).stdout, re.M
        )
        return [(peer, int(busy) > 50) for peer, busy in rows] == [("0", 1), ("1", 0), ("2", 0)]

    wait_until(top, "top to show the one busy peer")

    pid = jobs.members()[0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: states(jobs) == ["unresponsive", "running", "running"], "the silence")
    assert re.search(rf"^0 .* {pid} .* unresponsive$", jobs.phoenix("status").stdout, re.MULTILINE)
    assert re.search(r"peer 0 .*\n +is unresponsive", jobs.phoenix("stacks").stdout)
    [port] = launcher.wait_for(r"metrics are at http://127.0.0.1:(\d+)/metrics")
    metrics = scrape(port)
    assert re.search(r'phoenix_peer_responsive\{.*peer="0"\} 0', metrics)
    assert re.search(r'phoenix_peer_memory_bytes\{.*peer="2"\} [1-9]', metrics)
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: states(jobs) == ["running"] * 3, "the peer to answer again")


@pytest.mark.slow
def test_a_peer_that_holds_the_gil_is_unresponsive_and_the_job_goes_on(jobs):
    program = jobs.program("""
        import ctypes
        async def main():
            if 0 in P_get_assigned_vps():
                fd = os.open("pipe", os.O_RDWR)
                print("holding")
                ctypes.PyDLL(None).read(fd, ctypes.create_string_buffer(1), 1)
            await phoenix.once(print, "done")
        phoenix.run(main)
    """)
    os.mkfifo(jobs.folder / "pipe")
    launcher = jobs.start("-n", 3, "--job-file", jobs.job_file, program)
    launcher.wait_for("holding")
    wait_until(lambda: states(jobs) == ["unresponsive", "running", "running"], "the silence")
    (jobs.folder / "pipe").write_bytes(b"x")
    assert launcher.wait() == 0 and "done" in launcher.stdout


class Terminal:
    def __init__(self, jobs, *arguments):
        self.fd, far_end = pty.openpty()
        termios.tcsetwinsize(far_end, (24, 80))
        env = {k: v for k, v in jobs.env.items() if k not in ("COLUMNS", "LINES")}
        streams = {"stdin": far_end, "stdout": far_end, "stderr": far_end}
        self.process = subprocess.Popen(
            [SCRIPTS / "phoenix", *arguments], env=env | {"TERM": "xterm-256color"}, **streams
        )
        os.close(far_end)

    def wait_for(self, pattern):
        text = ""

        def is_shown():
            nonlocal text
            if select.select([self.fd], [], [], 1)[0]:
                text += os.read(self.fd, 1 << 16).decode(errors="replace")
            return re.search(pattern, text)

        wait_until(is_shown, f"{pattern!r} on the terminal")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)


@pytest.mark.slow
def test_top_follows_a_job_past_the_peer_that_it_was_given_and_past_a_recovery(jobs, request):
    founder = start_counter(jobs, 1, "--recover", "--checkpoint-every", 0.5)
    [first] = jobs.wait_for_members(1)
    jobs.env["PHOENIX_TOKEN"] = json.loads(jobs.job_file.read_text())["token"]
    top, quitter = (Terminal(jobs, "top", "--interval", "0.1", first["address"]) for _ in range(2))
    request.addfinalizer(top.close)
    request.addfinalizer(quitter.close)
    quitter.wait_for("peers: 1")
    os.write(quitter.fd, b"q")
    quitter.wait_for(r"\x1b\[\?1049l")
    assert quitter.process.wait(PATIENCE_S) == 0
    joiner = join(jobs, "-n", 3)
    top.wait_for("peers: 4")
    founder.signal(signal.SIGTERM)
    top.wait_for(r"peer 0 \(.*\) left")
    top.wait_for("last checkpoint")
    os.kill(jobs.wait_for_members(3)[0]["pid"], signal.SIGKILL)
    top.wait_for("recoveries: 1")
    assert "recoveries: 1" in jobs.phoenix("status", jobs.job_file).stdout
    (jobs.folder / "stop").touch()
    top.wait_for("has ended")
    assert (top.process.wait(PATIENCE_S), joiner.wait()) == (0, 0)


@pytest.mark.slow
def test_membership_is_logged_once_and_only_on_request(jobs):
    founder = start_counter(jobs, 2, "-v")
    joiner = join(jobs)
    jobs.wait_for_members(3)
    jobs.phoenix("leave", 2)
    founder.wait_for("left")
    finish(jobs, founder, joiner)
    events = re.findall(r"^phoenix-run: peer (\d) \(.*\) (\w+)$", founder.stderr, re.MULTILINE)
    assert events == [("0", "joined"), ("1", "joined"), ("2", "joined"), ("2", "left")]
    assert joiner.stderr == ""


def test_a_bad_trace_path_or_a_taken_port_is_refused_before_the_program_runs(jobs):
    program = jobs.program("print('ran')")
    (jobs.folder / "old.json").write_text("precious")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in [
            (("--trace", "absent/trace.json"), "does not exist"),
            (("--trace", "."), "not an ordinary file"),
            (("--trace", "old.json/trace.json"), "cannot write"),
            (("--trace", "old.json", "--metrics", taken.getsockname()[1]), "cannot listen"),
        ]:
            refused = jobs.run("-n", 1, *flags, program, status=2)
            assert words in refused.stderr and refused.stdout == ""
    assert (jobs.folder / "old.json").read_text() == "precious"


def test_a_trace_never_overwrites_the_program_its_input_or_the_job_file(jobs):
    program = jobs.program("import phoenix, trio; phoenix.run(trio.lowlevel.checkpoint)")
    kept = [jobs.folder / name for name in ("notes.txt", "input.json")]
    for path in kept:
        path.write_text("precious")
    for trace, words in [
        (program, "the job itself uses"),
        ("./input.json", "the job itself uses"),
        ("new.json", "the job itself uses"),
        ("notes.txt", "is not a trace"),
    ]:
        flags = "-n", 1, "--job-file", "new.json", "--trace", trace
        assert words in jobs.run(*flags, program, "input.json", status=2).stderr
    assert [path.read_text() for path in kept] == ["precious"] * 2
    older = jobs.folder / "older.trace"
    older.write_text('{"traceEvents":[]}')
    jobs.run("-n", 1, "--trace", older, program)
    assert "phoenix_job" in older.read_text()


@pytest.mark.slow
def test_a_peer_out_of_reach_is_asked_through_the_job_and_its_relay_is_shown(jobs):
    with Hosts(jobs) as hosts:
        first, walled = hosts.add(), [hosts.add(), hosts.add()]
        flags = "--job-file", jobs.job_file, "--listen", first.address
        launchers = [first.start("-n", 1, *flags, jobs.program(CHATTER))]
        for host in walled:
            host.firewall()
            launchers.append(host.start("--join", jobs.job_file))

        def relayed():
            status = first.status()
            return status and status["relayed"] and status

        status = wait_until(relayed, "a relayed link")
        assert status["relayed"] == [{"from": 1, "to": 2, "via": [0]}]
        assert {"from": 1, "to": 2, "kind": "relayed"} in status["links"]
        assert [peer["state"] for peer in status["peers"]] == ["running"] * 3
