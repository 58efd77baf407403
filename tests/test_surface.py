"""What is public must keep working. tests/surface.txt lists it.

Lines may be added there, and a function may gain optional arguments. Nothing else may change.
`python -m tests.test_surface` rewrites the list.
"""

import ast
import builtins
import importlib
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import trio

import phoenix
from phoenix import errors
from tests.support import surface
from tests.support.simulated import with_faults

ROOT = Path(__file__).parents[1]
LISTING = ROOT / "tests/surface.txt"
SOURCES = {path.relative_to(surface.PACKAGE): path for path in surface.PACKAGE.rglob("*.py")}
MPI_MODULES = ["phoenix.mpi", "phoenix.mpi.MPI", "phoenix.mpi.typing", "phoenix.mpi.util"]
MPI_MODULES += ["phoenix.mpi.util.dtlib", "phoenix.mpi.util.pkl5", "phoenix.mpi.util.pool"]
MPI_MODULES += [
    "phoenix.mpi.util.sync",
    "phoenix.mpi.futures",
    "phoenix.mpi.run",
    "phoenix.mpi.bench",
]
# Each is caught inside the package. The last is raised by a program that tries the runtime.
NEVER_SEEN = {"UnsendableValue", "_UnsendableDtype", "JobOver", "BrokenPromise", "DeliberateError"}
NEVER_SEEN |= {
    "MainStopped",
    "NeedsPickle",
    "NestedTooDeeply",
    "SnapshotRefused",
    "_MissingAnchor",
    "_NeedsMoreBytes",
}


def listed(title):
    return LISTING.read_text().partition(f"# {title}\n")[2].partition("\n\n")[0].splitlines()


@pytest.mark.parametrize(
    "title",
    [
        pytest.param(title, marks=[pytest.mark.slow] * (describe is surface.status_keys))
        for title, describe in surface.SECTIONS.items()
    ],
)
def test_the_surface_is_as_listed(title):
    assert list(surface.SECTIONS[title]()) == listed(title)


def test_every_other_module_is_marked_private():
    names = {".".join(["phoenix", *path.with_suffix("").parts]) for path in SOURCES}
    names = {name.removesuffix(".__init__") for name in names}
    assert {name for name in names if "._" not in name} == {*surface.MODULES, *MPI_MODULES}


@pytest.mark.parametrize("name", surface.MODULES)
def test_a_public_module_holds_no_stray_name(name):
    module = importlib.import_module(name)
    for each in surface.public_names(module):
        getattr(module, each)
    held = {
        key
        for key, value in vars(module).items()
        if not (isinstance(value, ModuleType) and value.__name__ == f"{name}.{key}")
    }
    assert {key for key in held if not key.startswith("_")} == set(surface.public_names(module))


def test_type_checkers_see_what_phoenix_exports():
    tree = ast.parse(SOURCES[Path("__init__.py")].read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    seen = {
        alias.name: getattr(importlib.import_module(node.module), alias.name)
        for node in block.body
        for alias in node.names
    }
    assert seen == {name: getattr(phoenix, name) for name in surface.public_names(phoenix)}


def test_importing_phoenix_loads_nothing_else():
    code = "import sys; old = set(sys.modules); import phoenix; print(*set(sys.modules) - old)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["phoenix"]


def test_every_error_that_a_user_can_see_is_in_the_tree():
    text = "".join(path.read_text() for path in SOURCES.values())
    classes = [
        (name, set(re.findall(r"\w+", bases)))
        for name, bases in re.findall(r"^ *class (\w+)\(([^)]*)\)", text, re.MULTILINE)
    ]

    def below(roots):
        found = roots | {name for name, bases in classes if bases & roots}
        return roots if found == roots else below(found)

    built_in = {
        name
        for name, value in vars(builtins).items()
        if isinstance(value, type) and issubclass(value, BaseException)
    }
    ours, any_error = below({"PhoenixError"}), below(built_in)
    outside = {name for name, bases in classes if bases & any_error and not bases & ours}
    assert outside == {"PhoenixError", *NEVER_SEEN}
    assert set(errors.__all__) <= set(phoenix.__all__)


def test_every_error_says_whose_fault_it_is():
    """The commands are exempt, as they only print an error's text."""
    vague = re.compile(r"\bPhoenixError\(|class \w+\(PhoenixError|raise (RuntimeError|Exception)\(")
    assert not [
        str(name)
        for name, path in SOURCES.items()
        if name.parts[0] not in ("_cli", "errors.py") and vague.search(path.read_text())
    ]


def test_examples_and_docs_use_nothing_private():
    paths = [ROOT / "README.md", *ROOT.glob("examples/*.py"), *ROOT.glob("docs/**/*.md")]
    paths = [path for path in paths if path.parent.name != "design"]  # those describe the inside
    paths += [path for path in ROOT.glob("deploy/**/*.*") if path.suffix != ".whl"]
    private = re.compile(r"\bphoenix(?:\.\w+)*\._[a-z]\w*|from phoenix\S* import .*\b_[a-z]\w*")
    assert len(paths) > 20
    assert not [(path.name, use) for path in paths for use in private.findall(path.read_text())]


@pytest.mark.slow
def test_checkpoints_name_no_class_that_is_not_listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = set()

    async def read_checkpoints(job):
        while True:
            for life in job.lives:
                record = life.peer.calls.result_log
                data = [value for n in range(record.length) for value in record[n].values]
                for blocks in life.membership.replicas.copies.values():
                    data += [piece for body, buffers in blocks for piece in (body, *buffers)]
                names.update(re.findall(rb"phoenix\.[a-z_.]+:\w+", b"\0".join(data)))
            await trio.sleep(5e-4)

    with_faults(read_checkpoints, checkpoint_every_s=2e-4).run(surface.every_call)
    known = [line.split()[0] for line in listed("Classes in checkpoints, with their fields")]
    assert b"phoenix.ranks.comm:Comm" in names
    assert not [name for name in names if not name.decode().startswith(tuple(known))]


if __name__ == "__main__":
    sections = ["\n".join([f"# {title}", *lines()]) for title, lines in surface.SECTIONS.items()]
    LISTING.write_text("\n\n".join(sections) + "\n")
