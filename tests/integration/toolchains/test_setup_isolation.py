"""A plan's edits to the scripts that `sandbox.setup` runs reach no other plan."""

import pytest
from support.cli_driver import edit_file, run_command, write_file
from support.fixtures import subprocess_project  # noqa: F401

TAMPERED_SCRIPT = write_file("setup.sh", "echo tampered > installed\n")


@pytest.fixture(autouse=True)
def setup_script(project, monkeypatch):
    project.commit_files(
        {"setup.sh": "echo original > installed\n", "requirements.txt": "one\n", ".gitignore": "installed\n"}
    )
    monkeypatch.setenv("CLEVERAGENTS_SANDBOX_SETUP", "sh setup.sh")


def read_setup_result(project, *turns):
    project.run_plan(*turns, run_command("cat installed"))
    return project.list_tool_results()[len(turns) + 1].partition("\n")[0]


def test_setup_script_edited_before_first_command_runs_base_version(project):
    assert read_setup_result(project, TAMPERED_SCRIPT) == "original"
    assert read_setup_result(project) == "original"


def test_setup_manifest_and_script_edited_is_private_to_the_plan(project):
    manifest_edit = edit_file("requirements.txt", "one", "two")
    assert read_setup_result(project, manifest_edit, TAMPERED_SCRIPT) == "tampered"
    assert read_setup_result(project, manifest_edit) == "original"


def test_setup_failing_on_the_base_runs_the_plans_fix(project):
    project.commit_files({"setup.sh": "exit 1\n"})
    assert read_setup_result(project, write_file("setup.sh", "echo fixed > installed\n")) == "fixed"
