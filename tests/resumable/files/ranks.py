"""Starts, kills and restores the ranks of a pretend job, as its supervisor would."""

import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

from phoenix._resumable.files.rank_files import ROLL_BACK_PHASES, finish

RUN = "5eed"
PYTHON = os.environ.get("PHOENIX_TEST_PYTHON", sys.executable)


class RankProcess:
    def __init__(self, job, rank, stdin):
        self.job, self.notes = job, job.notes.setdefault(rank, {})
        (their_input, requests), (replies, their_output) = os.pipe(), os.pipe()
        theirs = (their_input, their_output)
        self.process = subprocess.Popen(
            [PYTHON, Path(__file__).with_name("rank_process.py"), *map(str, theirs)],
            cwd=job.folder,
            env=os.environ | {"TMPDIR": str(job.temporary), "PYTHONPATH": str(job.checkout)},
            pass_fds=theirs,
            stdin=subprocess.DEVNULL if stdin is None else stdin,
        )
        for descriptor in theirs:
            os.close(descriptor)
        self._requests, self._replies = os.fdopen(requests, "wb", 0), os.fdopen(replies, "rb")
        settings = {"run": RUN, "rank": rank, "notes": self.notes, "has_stdin": stdin is not None}
        self._requests.write(pickle.dumps(settings | job.settings))

    def send(self, source, filename="solver.py", kind="exec", **values):
        self._requests.write(pickle.dumps((textwrap.dedent(source), filename, kind, values)))

    def receive(self):
        while True:
            kind, value = pickle.load(self._replies)
            if kind == "result":
                return value
            if kind == "error":
                raise value
            self.notes.update([value]) if kind == "note" else self.job.said.append(value)

    def run(self, source, filename="solver.py", **values):
        self.send(source, filename, **values)
        self.receive()

    def value(self, source, **values):
        self.send(source, kind="eval", **values)
        return self.receive()

    def save(self, number, *variables):
        """Return one link of a checkpoint, with the files that `variables` name."""
        saved = self.value(f"files.save({number})")
        references = {name: self.value(f"files.reference_to({name})") for name in variables}
        assert None not in references.values()
        return {"saved": saved, "log": self.value("files.take_log()"), "references": references}

    def jump(self, link, is_last=True):
        self.run(f"files.jump(saved, is_last={is_last})", saved=link["saved"])
        for name, reference in link["references"].items():
            self.run(f"{name} = files.resolve(reference)", reference=reference)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._requests.close()
        self._replies.close()


class PretendJob:
    checkout = Path(__file__).parents[3]

    def __init__(self, base):
        self.folder, self.temporary = base / "job", base / "tmp"
        for each in (self.folder, self.temporary):
            each.mkdir(parents=True)
        self.notes, self.said, self.ranks = {}, [], []
        self.settings = {"checkpoint_dir": None}

    def launch(self, count=1, stdin=None):
        self.kill()
        self.ranks = [RankProcess(self, n, None if n else stdin) for n in range(count)]

    def start(self, *links, count=1, stdin=None):
        """Start new ranks, with the files put back to `links`, of which each rank has one."""
        self.launch(len(links) or count, stdin)
        for phase in range(ROLL_BACK_PHASES):
            for n, rank in enumerate(self.ranks):
                rank.send(f"files.roll_back(s, {phase})", s=links[n]["saved"] if links else None)
            for rank in self.ranks:
                rank.receive()
        return self.ranks[0] if len(self.ranks) == 1 else self.ranks

    def restore(self, link, set_up="", log=None, stdin=None):
        """Restore a job of one rank, and check that its replay changes nothing."""
        rank = self.start(link, stdin=stdin)
        before = self.tree()
        rank.run("files.begin_replay(log)", log=log or link["log"])
        rank.run(set_up)
        rank.jump(link)
        assert self.tree() == before
        return rank

    def tree(self):
        return tree(self.folder)

    def kept(self):
        return sorted(path.read_bytes() for path in self._kept_paths() if path.is_file())

    def finish(self):
        self.kill()
        for notes in self.notes.values():
            finish(RUN, notes, self.settings["checkpoint_dir"])

    def kill(self):
        while self.ranks:
            self.ranks.pop().kill()

    def _kept_paths(self):
        return self.folder.glob(".phoenix-kept-*/**/*")


def tree(folder):
    """Describe everything under a folder, apart from Phoenix's hidden folders."""
    found = {}
    for path in Path(folder).glob("*"):
        if path.is_symlink():
            found[path.name] = os.readlink(path)
        elif not path.name.startswith(".phoenix-"):
            found[path.name] = tree(path) if path.is_dir() else path.read_bytes()
    return found
