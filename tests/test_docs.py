"""The manual's samples run, its links lead somewhere, and its reference leaves nothing out."""

import argparse
import ast
import importlib
import os
import re
import shutil
import sys

import pytest

from phoenix._cli import main, options
from tests.support import docs
from tests.support.docs import PAGES, ROOT
from tests.support.jobs import SCRIPTS, wait_until

REFERENCE = [ROOT / "docs/reference.md", *sorted(ROOT.glob("docs/reference/*.md"))]
LONG_S = 300


def parse(command):
    """What the real parser makes of a command of Phoenix's, wherever in the line that starts."""
    match docs.words(command):
        case ["phoenix", *arguments]:
            return main._parse(arguments)
        case words if "phoenix-run" in words:
            return options.parse_options(words[words.index("phoenix-run") + 1 :], {})
        case ["docker" | "kubectl", *words] if "phoenix" in words and "exec" in words:
            return main._parse(words[words.index("phoenix") + 1 :])
    return None


def needs_only_loopback(command):
    match docs.words(command):
        case ["python", script, *_]:
            return not script.startswith("benchmarks/")
        case ["phoenix", verb, *_] if verb != "add":
            return not getattr(parse(command), "listen", None)
        case ["phoenix-run", *_]:
            given = parse(command)
            is_far = given.peer_hosts or given.listen or given.discover or ":" in (given.join or "")
            return not is_far
    return False


def local_shell_samples():
    for sample in docs.samples("sh"):
        if all(map(needs_only_loopback, sample.commands)):
            is_quick = len(sample.commands) == 1 and sample.prints
            marks = [] if is_quick else [pytest.mark.slow, pytest.mark.timeout(2 * LONG_S)]
            yield pytest.param(sample, marks=marks, id=str(sample))


def type_in(sample, jobs):
    """Run the commands as a reader would, in a folder with the examples and the page's programs.

    A reader sees a launcher's peers arrive before typing on. Returns the lines of output.
    """
    shutil.copytree(ROOT / "examples", jobs.folder / "examples")
    for program in docs.samples("python", [sample.page]):
        (name,) = (word for word in docs.words(program.commands[0]) if word.endswith(".py"))
        (jobs.folder / name).write_text(program.text)
    path = [str(SCRIPTS), os.path.dirname(sys.executable), os.environ["PATH"]]
    # One BLAS thread, so that on a large machine too a job outlasts the commands aimed at it.
    jobs.env |= {"PATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}
    started, peers = [], 0
    for command in sample.commands:
        foreground, in_background = re.subn(r" &(?= +#|$)", "", command)
        started.append(jobs.spawn("bash", "-c", foreground))
        if in_background:
            peers += parse(command).peers
            wait_until(lambda n=peers: len(jobs.members()) == n, f"the peers of {command}")
        else:
            assert started[-1].wait(LONG_S) == 0, started[-1]
    for process in started:
        assert process.wait(LONG_S) == 0, process
    return [line for process in started for line in process.stdout.splitlines()]


def program_samples():
    for sample in docs.samples("python"):
        marks = [pytest.mark.slow] if sample.page in REFERENCE else []
        yield pytest.param(sample, marks=marks, id=str(sample))


@pytest.mark.parametrize("sample", list(program_samples()))
def test_a_program_prints_what_it_says(sample, jobs):
    assert sample.text.startswith(("# python ", "# phoenix-run ")), "begin with its command"
    assert sample.prints, "mark its output with `# prints: `"
    assert needs_only_loopback(sample.commands[0])
    assert type_in(sample, jobs) == sample.prints


@pytest.mark.parametrize("sample", list(local_shell_samples()))
def test_a_shell_sample_succeeds(sample, jobs):
    output = type_in(sample, jobs)
    assert [line for line in sample.prints if line not in output] == []


def test_the_commands_in_shell_samples_parse():
    parsed = [parse(command) for sample in docs.samples("sh") for command in sample.commands]
    assert sum(each is not None for each in parsed) > 20


def test_the_make_targets_exist():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    text = "\n".join(page.read_text() for page in PAGES)
    commands = "\n".join(sample.text for sample in docs.samples("sh"))
    cited = {*re.findall(r"`make ([\w-]+)", text), *re.findall(r"(?m)^make ([\w-]+)", commands)}
    assert {"run", "test"} <= cited <= targets


def test_no_sample_escapes_by_its_language():
    assert {sample.language for sample in docs.samples()} == {"python", "sh", "text"}


def test_links_lead_to_files_and_headings():
    broken = [
        f"{page.relative_to(ROOT)}: {os.path.relpath(target, ROOT)}#{anchor}"
        for page in PAGES
        for target, anchor in docs.links(page)
        if not target.exists() or (anchor and anchor not in docs.anchors(target))
    ]
    assert broken == []


def test_every_page_is_listed_one_level_up():
    for page in PAGES[1:]:
        index = ROOT / "README.md" if page.parent.name == "docs" else page.parent.with_suffix(".md")
        assert page in {target for target, _ in docs.links(index)}


def test_the_pages_that_other_files_cite_exist():
    patterns = ["phoenix/**/*.py", "examples/*.py", "benchmarks/**/*.py", "deploy/**/*.*", "*.yml"]
    cited = {
        path
        for pattern in patterns
        for file in ROOT.glob(pattern)
        for path in re.findall(rb"docs/[\w/-]+\.md", file.read_bytes())
    }
    assert cited
    assert [path for path in cited if not (ROOT / path.decode()).exists()] == []


def test_the_source_files_that_the_docs_cite_exist():
    cited = {path for page in PAGES for path in re.findall(r"`(\w+/[\w/]+\.py)`", docs.prose(page))}
    assert cited
    assert [p for p in cited if not ((ROOT / p).exists() or (ROOT / "phoenix" / p).exists())] == []


def test_the_design_leads_through_functions_that_exist():
    design = (ROOT / "docs/design.md").read_text()
    steps = re.findall(r"^\| `(\S+\.py)` \| (.*?) \|", design, re.MULTILINE)
    assert steps
    for path, names in steps:
        for name in re.findall(r"`(\S+)`", names):
            scope = ast.parse((ROOT / "phoenix" / path).read_text())
            for part in name.split("."):
                scope = next((n for n in scope.body if getattr(n, "name", None) == part), None)
                assert scope, f"{path} has no {name}"


def test_the_readme_gives_each_example_one_line():
    listed = re.findall(r"(?m)^\| \[\S+\]\(examples/(\S+)\) \| .+ \|$", docs.prose(PAGES[0]))
    assert sorted(listed) == sorted(path.name for path in ROOT.glob("examples/*.py"))


def mentioned_in_the_reference():
    spans = [span for page in REFERENCE for span in re.findall(r"`([^`]+)`", docs.prose(page))]
    return {word for span in spans for word in re.findall(r"-*\w[\w-]*", span)}


@pytest.mark.parametrize("part", ["", ".errors", ".linalg", ".testing", ".mpi"])
def test_the_reference_has_every_exported_name(part):
    exported = importlib.import_module(f"phoenix{part}").__all__
    assert set(exported) - mentioned_in_the_reference() == set()


def test_the_reference_has_every_member_of_a_public_class():
    surface = (ROOT / "tests/surface.txt").read_text()
    members = set(re.findall(r"phoenix\.(?:linalg\.)?[A-Z]\w+\.([a-z]\w*)", surface))
    assert "allreduce" in members
    assert members - mentioned_in_the_reference() == set()


def flags_and_verbs(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for verb, command in action.choices.items():
                yield verb
                yield from flags_and_verbs(command)


def test_the_reference_has_every_flag():
    flags = {*flags_and_verbs(options._parser()), *flags_and_verbs(main._parser())}
    assert {"--recover", "status", "--predict"} <= flags
    assert flags - {"-h", "--help"} - mentioned_in_the_reference() == set()
