"""Phoenix as a user gets it: in a new environment, with no checkout in sight."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from build_hooks.compile_extension import FILE_NAME, missing_requirement
from tests.support.checkout import ROOT, copy_project, output_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def built_wheel(source):
    # `build` makes the wheel from the source distribution, so that is tested too.
    output_of(sys.executable, "-m", "build", "--outdir", source / "dist", source)
    (wheel,) = (source / "dist").glob("phoenix_runtime-*.whl")
    assert wheel.name.endswith("-py3-none-any.whl") == (missing_requirement() is not None)
    return wheel


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    output_of(*git, "init")
    output_of(*git, "add", ".")
    output_of(*git, "commit", "--no-gpg-sign", "--message", "The working tree")
    return f"git+{source.as_uri()}"


def files_under(folder):
    return {
        path.relative_to(folder) for path in folder.rglob("*") if path.suffix in (".py", ".typed")
    }


@pytest.mark.parametrize(
    ("requirement", "compiler"),
    [(built_wheel, None), (git_url, None), (built_wheel, "no-such-compiler")],
)
def test_an_installed_copy_solves_a_system_on_two_peers(
    requirement, compiler, jobs, tmp_path_factory, monkeypatch
):
    if compiler:
        monkeypatch.setenv("CC", compiler)
    is_compiled = missing_requirement() is None
    source = copy_project(tmp_path_factory.mktemp("source"))
    environment = tmp_path_factory.mktemp("environment")
    scripts = environment / "bin"
    output_of(sys.executable, "-m", "venv", environment)
    output_of(scripts / "pip", "install", "--no-compile", requirement(source))
    packaged = files_under(source / "phoenix")
    shutil.rmtree(source)
    shutil.copy(ROOT / "examples" / "lu.py", jobs.folder)
    jobs.env.pop("PYTHONPATH", None)
    jobs.env.pop("PHOENIX_PURE_PYTHON", None)

    def run(script, *arguments):
        command = jobs.spawn(scripts / script, *arguments)
        assert command.wait() == 0, command
        return command

    package = Path(run("python", "-c", "import phoenix; print(phoenix.__path__[0])").stdout[:-1])
    assert package.is_relative_to(environment)
    assert files_under(package) == packaged
    assert (package / "_native" / FILE_NAME).exists() == is_compiled
    assert "status" in run("phoenix", "--help").stdout
    ran = run("phoenix-run", "-n", 2, "lu.py", "--size", 300, "--json")
    is_told = sys.platform == "linux" and not is_compiled
    assert ran.stderr.count("without its C extension") == is_told
    result = json.loads(ran.stdout)
    assert (result["n"], result["peers"], result["passed"]) == (300, 2, True)


def test_an_editable_install_builds_the_extension_beside_its_sources(tmp_path_factory):
    source = copy_project(tmp_path_factory.mktemp("source"))
    target = tmp_path_factory.mktemp("target")
    options = "--no-deps", "--target", target, "--editable", source
    output_of(sys.executable, "-m", "pip", "install", *options)
    assert (source / "phoenix/_native" / FILE_NAME).exists() == (missing_requirement() is None)
