"""A plan that could have made its own checks pass is flagged, and applies only after confirmation."""

import pytest
from support.cli_driver import edit_file, submit_strategy, write_file
from support.fixtures import subprocess_project  # noqa: F401
from support.model_server import call_tool

FILES = {
    "tests/test_app.py": "assert False\n",
    "web/app.spec.ts": "fail()\n",
    "check.sh": "true\n",
    "pyproject.toml": '[project]\nname = "app"\n[tool.pytest.ini_options]\naddopts = "-q"\n',
    "package.json": '{"version": "1.0.0", "scripts": {"test": "vitest"}}',
}


@pytest.mark.parametrize(
    ("turn", "flag"),
    [
        (edit_file("tests/test_app.py", "False", "True"), "changes an existing test: tests/test_app.py"),
        (
            call_tool("move_file", source="web/app.spec.ts", destination="web/off.ts"),
            "deletes an existing test: web/app.spec.ts",
        ),
        (write_file("conftest.py", "collect_ignore = ['tests']\n"), "adds the test runner's config: conftest.py"),
        (edit_file("pyproject.toml", "-q", "--co"), "changes the test runner's config: pyproject.toml"),
        (edit_file("package.json", "vitest", "true"), "changes the test runner's config: package.json"),
        (edit_file("check.sh", "true", "exit 0"), "changes a script that a check runs: check.sh"),
    ],
)
def test_apply_with_changed_test_or_check_requires_confirmation(project, turn, flag):
    head = project.commit_files(FILES)
    plan = project.run_plan(turn, check="sh check.sh", args=["--apply"], exit_code=3)
    assert (plan["flags"], plan["error"]["code"]) == ([flag], "flagged")
    assert flag in project.run_cli("plan", "diff").stderr
    assert flag in project.run_cli("plan", "apply", exit_code=3).stderr
    assert project.run_git("rev-parse", "HEAD") == head
    assert project.run_json("plan", "apply", "--yes")["processing_state"] == "applied"


def test_apply_with_new_test_or_unrelated_setting_is_not_flagged(project):
    project.commit_files(FILES)
    turns = [
        write_file("tests/test_new.py", "pass\n"),
        edit_file("pyproject.toml", '"app"', '"b"'),
        edit_file("package.json", "1.0.0", "2"),
    ]
    plan = project.run_plan(turns, args=["--apply"])
    assert (plan["flags"], plan["processing_state"]) == ([], "applied")


def test_apply_unfinished_plan_is_flagged(project, model):
    model.queue_turns(submit_strategy(), edit_file("app.py", "0", "1"))
    project.run_cli("run", "Set the value", "--max-turns", 2, exit_code=3)
    assert "not finished" in project.run_json("plan", "apply", exit_code=3)["error"]["message"]
