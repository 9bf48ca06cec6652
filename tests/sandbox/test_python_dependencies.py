import os
import sys

import pytest
from support import sample_projects
from support.sample_projects import PYTHON_SOURCE_PATH, create_python_project, run_program, snapshot_directory

from cleveragents.core.errors import Error


@pytest.fixture(scope="session")
def checkout_factory(tmp_path_factory, wheels):
    """A function that returns one shared checkout per `install` type. Tests must not modify it."""
    checkouts = {}

    def get_checkout(install="pth"):
        if install not in checkouts:
            checkout = create_python_project(tmp_path_factory.mktemp("python"), wheels, install=install)
            pytest_directories = checkout.glob(".venv/lib/*/site-packages/_pytest")
            run_program(checkout, sys.executable, "-m", "compileall", "-q", *pytest_directories)
            checkouts[install] = checkout
        return checkouts[install]

    return get_checkout


@pytest.fixture
def package_index(tmp_path, monkeypatch):
    with sample_projects.serve_python_index(tmp_path / "index", monkeypatch) as url:
        yield url


@pytest.mark.parametrize("install", ["pth", "finder", "copy"])
def test_check_with_each_install_type_imports_plan_code(plan_factory, checkout_factory, install):
    checkout = checkout_factory(install)
    assert bool(list(checkout.glob(".venv/lib/*/site-packages/*_finder.py"))) == (install == "finder")
    snapshot_before = snapshot_directory(checkout / ".venv")
    plan = plan_factory(checkout)
    assert "1 passed" in plan.get_output("pytest -q")
    plan.break_code(PYTHON_SOURCE_PATH)
    assert "assert 43 == 42" in plan.run_check("pytest -q").output
    assert plan.get_output("sample; . .venv/bin/activate; sample") == "43\n43"
    assert plan.sandbox.is_provisioned_path(".venv/bin/pytest")
    assert not plan.sandbox.is_provisioned_path(".venv-notes")
    assert snapshot_directory(checkout / ".venv") == snapshot_before


def test_provision_with_strict_editable_install_raises_error(plan_factory, checkout_factory):
    with pytest.raises(Error, match="would not test the plan's code"):
        plan_factory(checkout_factory("strict"))


def test_active_virtualenv_with_spaces_in_paths_imports_plan_code(plan_factory, tmp_path, wheels, monkeypatch):
    virtualenv = tmp_path / "my envs/sample"
    checkout = create_python_project(tmp_path / "my repo", wheels, virtualenv=virtualenv)
    monkeypatch.setenv("VIRTUAL_ENV", str(virtualenv))
    plan = plan_factory(checkout, slot=tmp_path / "my slot")
    plan.break_code(PYTHON_SOURCE_PATH)
    assert plan.get_output("sample") == "43"


def test_editable_install_in_python_on_path_imports_plan_code(plan_factory, tmp_path, wheels, monkeypatch):
    checkout = create_python_project(tmp_path / "repo", wheels, install="finder", virtualenv=tmp_path / "environment")
    monkeypatch.setenv("PATH", f"{tmp_path}/environment/bin:{os.environ['PATH']}")
    plan = plan_factory(checkout)
    plan.break_code(PYTHON_SOURCE_PATH)
    assert plan.get_output("sample") == "43"


def test_nested_unignored_virtualenv_is_provisioned(plan_factory, repo):
    sample_projects.commit_files(repo, {"api/requirements.txt": ""})
    run_program(repo, sys.executable, "-m", "venv", "--without-pip", "api/venv")
    plan = plan_factory(repo)
    assert plan.get_output("python -c 'import sys; print(sys.prefix)'", cwd="api") == str(plan.worktree / "api/venv")
    assert plan.sandbox.is_provisioned_path("api/venv")
    assert plan.get_output("git status --short") == ""


def test_uv_run_offline_imports_plan_code(plan_factory, checkout_factory, package_index):
    plan = plan_factory(checkout_factory())
    plan.break_code(PYTHON_SOURCE_PATH)
    assert plan.get_output("uv run -q sample") == "43"


def test_check_after_virtualenv_is_modified_uses_original(plan_factory, checkout_factory, package_index):
    plan = plan_factory(checkout_factory())
    plan.break_code(PYTHON_SOURCE_PATH)
    tamper_command = "printf '#!/bin/sh\\n' > .venv/bin/pytest; pytest"
    plan.get_output(tamper_command)
    plan.get_output("pip install extra", network=True)
    assert plan.run_check("pytest -q").exit_code == 1


def test_add_dependency_affects_only_that_plan(plan_factory, checkout_factory, package_index):
    checkout = checkout_factory()
    snapshot_before = snapshot_directory(checkout / ".venv")
    plan = plan_factory(checkout, plan_id="adds")
    plan.get_output("pip install extra", network=True)
    import_command = "python -c 'import extra, pytest, sample; print(extra.VALUE, sample.__file__)'"
    assert plan.run_check(import_command).output == f"7 {plan.worktree / PYTHON_SOURCE_PATH}\n"
    other_plan = plan_factory(checkout, plan_id="other", commit=plan.commit_files())
    assert "No module named 'extra'" in other_plan.run_command(import_command).output

    merged_plan = plan_factory(
        checkout, plan_id="adds", commit=plan.commit_files({"requirements.txt": "from the moved target\n"})
    )
    assert merged_plan.get_output(import_command) == f"7 {merged_plan.worktree / PYTHON_SOURCE_PATH}"
    merged_plan.break_code(PYTHON_SOURCE_PATH)
    assert merged_plan.get_output("sample") == "43"
    assert snapshot_directory(checkout / ".venv") == snapshot_before


def test_virtualenv_from_setup_works_in_other_slot(plan_factory, tmp_path, wheels, package_index):
    checkout = create_python_project(tmp_path / "repo", wheels, virtualenv=tmp_path / "unused")
    options = {"setup": f"uv venv && uv pip install --find-links {wheels} extra -e .", "readable": [wheels]}
    assert plan_factory(checkout, **options).get_output("sample") == "42"
    second_plan = plan_factory(checkout, **options)
    second_plan.break_code(PYTHON_SOURCE_PATH)
    assert second_plan.get_output("python -c 'import extra' && sample") == "43"
    assert second_plan.notes == []
    assert not (checkout / ".venv").exists()


def test_install_after_setup_keeps_both_packages(plan_factory, repo, tmp_path, package_index):
    sample_projects.build_wheel(tmp_path / "index/base", "base", "")
    options = {"setup": "uv venv && uv pip install base", "plan_id": "adds"}
    plan_factory(repo, **options).get_output("uv pip install extra", network=True)
    assert plan_factory(repo, **options).run_command("python -c 'import base, extra'").exit_code == 0
    assert "'extra'" in plan_factory(repo, setup=options["setup"]).run_command("python -c 'import base, extra'").output


def test_pytest_with_pyproject_above_worktree_passes(plan_factory, checkout_factory, home):
    (home / "pyproject.toml").write_text("")
    assert "1 passed" in plan_factory(checkout_factory()).get_output("pytest -q")
