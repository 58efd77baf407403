"""Describes what users and their checkpoints rely on, as lines of text."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import os
import re
import signal
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import trio

import phoenix
from phoenix import linalg
from phoenix._cli import main as command
from phoenix._cli import options
from phoenix._cli.commands.bench import RESULT_VARIABLE
from phoenix._cli.running_job import JobHandle
from phoenix._codec import user_classes
from phoenix._comm.collectives import ALGORITHMS
from phoenix._observe.status_collector import relayed_link
from phoenix._runtime.current import PEER
from phoenix.linalg import Matrix
from phoenix.linalg._solvers import equilibration
from tests.support.jobs import Jobs, wait_until
from tests.support.programs import start_counter

PACKAGE = Path(phoenix.__file__).parent
# Importing phoenix.mpi.MPI starts MPI. tests/mpi/test_names.py holds its names to mpi4py's.
MODULES = ["phoenix", "phoenix.errors", "phoenix.linalg", "phoenix.testing"]
# Users are handed these, and never make them.
_HANDED = {"Checkpoint", "Comm", "Factors", "Matrix", "Operation", "Request", "VpSet"}
_HANDED |= {"Expression", "PendingArray"}
_PRIVATE_BASES = {"object", "Generic", "Operand"}
_NOT_PROTOCOLS = {"__init__", "__new__", "__post_init__", "__repr__", "__replace__"}
_NOT_PROTOCOLS |= {"__setattr__", "__delattr__", "__annotate_func__", "__annotate__"}
# The tags of the library's own classes whose values can be in a checkpoint.
_SAVED = [
    "phoenix.collectives.channel:SentAside",
    "phoenix.ranks.comm:Comm",
    "phoenix.ranks.comm:SplitChoice",
    "phoenix.ranks.mailbox:Wildcard",
    "phoenix.ranks.request:Request",
    "phoenix.space.vpset:VpSet",
    "phoenix.linalg.layouts:Layout",
]


def public_names(module):
    """Two more names are public, but a star import must not hide the built-in functions."""
    return [*module.__all__, *{phoenix: ["open"], linalg: ["sum"]}.get(module, [])]


def python_names():
    seen = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted(public_names(module)):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if seen.setdefault(id(value), path) != path:
                yield f"{path} is {seen[id(value)]}"
            elif inspect.isclass(value):
                yield from _class(path, value)
            elif callable(value):
                yield _function(path, value)
            else:
                yield f"{path} = {value!r}"


def _class(path, cls):
    bases = [base.__name__ for base in cls.__bases__ if base.__name__ not in _PRIVATE_BASES]
    yield f"class {path}({', '.join(bases)})"
    if cls.__name__ not in _HANDED and inspect.isfunction(cls.__init__):
        yield _function(f"{path}.__init__", cls.__init__)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("phoenix")]
    for name in sorted({name for base in ours for name in _members(base)}):
        value = getattr(cls, name, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        is_protocol = is_method and name.startswith("__") and name not in _NOT_PROTOCOLS
        if is_protocol:
            yield f"{path}.{name}"
        elif not name.startswith("_"):
            yield _function(f"{path}.{name}", value) if is_method else f"{path}.{name}"


def _members(cls):
    assigned = re.findall(r"self\.(\w+)(?=[\w., ]*(?::[^=\n]+)? = )", inspect.getsource(cls))
    return [*vars(cls), *inspect.get_annotations(cls), *assigned]


def _function(path, function):
    signature = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    is_async = inspect.iscoroutinefunction(inspect.unwrap(function))
    return f"{'await ' * is_async}{path}{inspect.Signature(parameters)}"


def algorithms():
    for collective, choices in sorted(ALGORITHMS.items()):
        yield from (f"{collective} {name}" for name in sorted(choices.by_name))


def commands():
    yield from _arguments(options._parser())
    yield from _arguments(command._parser())
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    variables = set(re.findall(r'"(PHOENIX_\w+)"', sources)) - {RESULT_VARIABLE}
    yield from (f"${name}" for name in sorted(variables))


def _arguments(parser, name=None):
    name = name or parser.prog
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for verb, subparser in sorted(action.choices.items()):
                yield from _arguments(subparser, f"{name} {verb}")
        elif action.dest != "help":
            value = [] if action.nargs == 0 else [action.metavar]
            if action.nargs == "?":
                value = [f"[{action.metavar}]"]
            variables = re.findall(r"\[(PHOENIX_\w+)\]$", action.help or "")
            yield " ".join([name, *action.option_strings, *value, *(f"${v}" for v in variables)])


def status_keys():
    """Of a real job that has a checkpoint, and a peer that does not answer."""
    with tempfile.TemporaryDirectory() as folder, Jobs(folder) as jobs:
        start_counter(jobs, 2, "--recover", "--checkpoint-every", 0.1)
        job = JobHandle(str(jobs.job_file))
        answers = [wait_until(lambda: _once_saved(job.ask("health")), "a checkpoint")]
        os.kill(answers[0]["peers"][1]["pid"], signal.SIGSTOP)
        answers += [job.ask("health"), {"relayed": [relayed_link(0, 1, [2])]}]
    return sorted({key for answer in answers for key in _keys(answer, "")})


def _once_saved(status):
    is_whole = all(peer["state"] == "running" for peer in status["peers"])
    return is_whole and status["checkpoint"] and status["events"] and status


def _keys(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")


def saved_classes():
    for name in phoenix.__all__:
        getattr(phoenix, name)  # a class registers its tag when its module is imported
    for cls in map(user_classes.find_class, _SAVED):
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else []
        yield " ".join([user_classes.class_name(cls), *(field.name for field in fields)])


def recorded_calls():
    """A resumed program must make the very calls that its checkpoint has recorded."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        # As in a replay of the first release's calls, where nothing comes before an LU.
        with patch.object(equilibration, "is_inherited_call", lambda: True):
            calls = phoenix.testing.run(every_call, peers=2)
        calls += phoenix.testing.run(later_matrix_calls, peers=2)
    return [f"{call.name} {call.digest.hex()} {call.total}" for call in calls]


class Talker(phoenix.Rank):
    async def setup(self):
        self.half = await self.comm.split(self.comm.rank % 2)
        self.anybody, self.left = phoenix.ANY, 3
        self.request = self.comm.start(self.comm.barrier)
        await self.request.wait()

    async def step(self):
        await self.half.allreduce(1)
        await trio.sleep(0.01)
        self.left -= 1
        return self.left > 0

    async def finish(self):
        await self.comm.send("never received", 0)


def _dominant(i, j):
    return 100.0 * (i == j) + (3 * i + j) % 5


async def every_call():
    await phoenix.once(len, [phoenix.VpSet.range(0, 9), Path("a"), np.float32(1)])
    await phoenix.gather(str)
    await phoenix.map(abs, [-1, 2])
    async for _ in phoenix.messages():
        pass
    await phoenix.run_ranks(Talker, size=4)
    a = await Matrix.from_function((12, 12), _dominant, block=4, layout="cyclic")
    b = await Matrix.random((12, 12), block=4, layout="cyclic-2d")
    c = await Matrix.from_numpy(np.eye(12), block=4, layout=a.layout)
    await c.save("c.npy")
    await Matrix.load("c.npy", block=4, layout="cyclic")
    await (await b.redistribute("cyclic")).to_numpy()
    await linalg.matmul(a, c)
    await linalg.matmul(a, np.ones(12))
    await linalg.solve(a, np.ones(12))
    await linalg.lu_solve(await linalg.lu_factor(a), c)
    await linalg.hpl_residual(a, np.ones(12), np.ones(12))
    await a.free()
    return _calls_so_far()


async def later_matrix_calls():
    """No argument here is computed by BLAS, so the digests are the same on every processor."""
    a = await Matrix.from_function((12, 12), _dominant, block=4, layout="cyclic")
    symmetric, b = await (a + a.T), np.ones(12)
    await linalg.solve(a, b)
    await linalg.lu_solve(await linalg.lu_factor(a), b, trans=1)
    await linalg.slogdet(a)
    await linalg.inv(a)
    await linalg.cho_solve(await linalg.cho_factor(symmetric), b)
    await linalg.solve_triangular(a, b)
    await linalg.qr(a[:, :3], mode="economic")
    await linalg.lstsq(a[:, :3], b)
    await linalg.diagonal(a)
    await linalg.sum(a)
    await linalg.norm(a)
    await (b @ a)
    return _calls_so_far()


def _calls_so_far():
    record = PEER.get().calls.result_log
    return [record[number].signature for number in range(record.length)]


SECTIONS = {
    "Python": python_names,
    "Algorithms of collectives": algorithms,
    "Commands": commands,
    "Keys of phoenix status --json": status_keys,
    "Classes in checkpoints, with their fields": saved_classes,
    "Calls in checkpoints, with their digests and weights": recorded_calls,
}
