"""Build the package, install it with only its declared dependencies, and run it outside the checkout."""

import json
import os
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from support import sample_projects, skip_unavailable
from support.cli_driver import edit_file, report_done, submit_strategy
from support.fixtures import subprocess_project  # noqa: F401
from support.sample_projects import run_program

from cleveragents.sandbox.runner import choose_backend

CHECKOUT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repo with the checkout's current files, including uncommitted ones."""
    if not (CHECKOUT / ".git").exists():
        skip_unavailable("needs a git checkout")
    copy = tmp_path_factory.mktemp("source")
    for name in run_program(CHECKOUT, "git", "ls-files", "-zco", "--exclude-standard").split("\0")[:-1]:
        if os.path.lexists(CHECKOUT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name, follow_symlinks=False)
    return sample_projects.commit_files(copy)


@pytest.fixture(scope="module")
def dependencies(tmp_path_factory, outer_environment):
    pyproject = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    requirements = [*pyproject["project"]["dependencies"], *pyproject["build-system"]["requires"]]
    return sample_projects.download_wheels(tmp_path_factory.mktemp("dependencies"), outer_environment, requirements)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def build_wheel(source, dependencies, output_directory):
    """Build the sdist and then the wheel from it, in `output_directory`. Return the wheel's path."""
    offline_env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(dependencies)}
    run_program(source, sys.executable, "-m", "build", "--outdir", output_directory, env=os.environ | offline_env)
    (wheel,) = output_directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert len(names) == len(set(names))
    assert [name for name in names if name.endswith("/system.md")] == ["cleveragents/templates/prompts/system.md"]
    return wheel


@pytest.mark.parametrize("package_type", ["wheel", "git"])
def test_installed_package_runs_demo_and_plan(project, model, source, dependencies, tmp_path, package_type):
    package = (
        build_wheel(source, dependencies, tmp_path / "dist") if package_type == "wheel" else f"git+{source.as_uri()}"
    )
    virtualenv = sample_projects.create_virtualenv(tmp_path, tmp_path / "env", dependencies, package)
    (site_packages,) = virtualenv.glob("lib/*/site-packages")
    assert {path.name.partition("-")[0] for path in site_packages.iterdir()}.isdisjoint(
        {"templates", "tests", "pytest"}
    )
    installed_templates = read_files(site_packages / "cleveragents/templates")
    assert installed_templates == read_files(source / "templates")
    assert any(".cleveragents" in path.parts for path in installed_templates)

    keyless_env = os.environ | {"PATH": f"{virtualenv / 'bin'}:{os.environ['PATH']}"}
    demo = json.loads(run_program(tmp_path, "cleveragents", "demo", "--format", "json", env=keyless_env))
    assert (demo["used_model"], demo["plan"]["processing_state"]) == (False, "applied")

    model.queue_turns(submit_strategy(), edit_file("app.py", "0", "1"), report_done())
    environment = keyless_env | model.env
    sandbox_options = [] if choose_backend() else ["--sandbox", "off"]
    run_program(
        project.root, "cleveragents", "run", "Set it", "--check", "grep 1 app.py", *sandbox_options, env=environment
    )
    assert "+VALUE = 1" in run_program(project.root, "agents", "plan", "diff", env=environment)
    run_program(project.root, "git", "agents", "plan", "apply", env=environment)
    assert project.read_file("app.py") == "VALUE = 1\n"
    assert model.rejections == []
