"""Checks, commands and `tool run` see the code tree, without any plan's record."""

import pytest
from support.cli_driver import edit_file, run_command
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

RENAME_OPTIONS = {"goal": "Rename VALUE", "check": "! git grep -q VALUE"}


@pytest.mark.parametrize(
    "check",
    [
        "! git grep VALUE",
        "! git grep --cached VALUE",
        "! git grep VALUE HEAD",
        "! grep -r VALUE .",
        "git --no-replace-objects diff --quiet HEAD",
        'test -z "$(git status --porcelain)"',
    ],
)
def test_check_search_ignores_goal_in_plan_record(project, check):
    plan = project.run_plan(edit_file("app.py", "VALUE", "COUNT"), goal="Rename VALUE", check=check)
    assert plan["processing_state"] == "complete"


def test_check_search_ignores_applied_plan_records(project):
    project.run_plan(edit_file("app.py", "VALUE", "COUNT"), args=["--apply"], **RENAME_OPTIONS)
    plan = project.run_plan(
        edit_file("app.py", "0", "1"), run_command("git diff --name-only main"), args=["--apply"], **RENAME_OPTIONS
    )
    assert plan["processing_state"] == "applied"
    assert project.list_tool_results()[-1] == "app.py\n[Exit code 0]"


def test_check_requiring_plan_file_fails(project):
    options = {"check": "test -d .cleveragents/plans", "env": {"CLEVERAGENTS_PLAN_MAX_REPAIRS": "0"}, "exit_code": 3}
    assert project.run_plan(edit_file("app.py", "0", "1"), **options)["error"]["code"] == "checks_failed"


def test_tool_run_lists_files_without_records(project):
    project.run_plan(edit_file("app.py", "0", "1"), args=["--apply"])
    output = project.run_cli("tool", "run", "run_command", "--input", '{"command": "git ls-files; ls -A"}').stdout
    assert "app.py" in output
    assert ".cleveragents" not in output


def test_command_overwriting_plan_record_is_undone(project):
    command = (
        "mkdir -p .cleveragents/plans; echo x > $(git --no-replace-objects ls-tree -r --name-only HEAD^ | head -1)"
    )
    plan = project.run_plan(edit_file("app.py", "0", "1"), run_command(command))
    assert "holds the plans' own records" in project.list_tool_results()[2]
    assert project.read_record(plan)["id"] == plan["id"]


def test_file_tools_with_explicit_path_read_plan_records(project):
    earlier_plan = project.run_plan(edit_file("app.py", "0", "1"), goal="An earlier goal", args=["--apply"])
    project.run_plan(
        call_tool("read_file", path=earlier_plan["file"]),
        call_tool("list_files", path=".cleveragents/plans"),
        call_tool("search_files", pattern="^goal: An earlier", path=".cleveragents/plans"),
        call_tool("search_files", pattern="An earlier"),
    )
    content, listing, matches, default_matches = project.list_tool_results()[1:5]
    assert "goal: An earlier goal" in content
    assert earlier_plan["file"] in listing.splitlines()
    assert matches.startswith(f"{earlier_plan['file']}:")
    assert default_matches == "No matches."
