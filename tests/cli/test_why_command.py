"""The `why` command, which uses only the data in git."""

import pytest
from support.cli_driver import report_done, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

CODE = "def parse(text):\n    return [float(part) for part in text.split(',') if part]\n"
LATER_DECISION = call_tool("record_decision", question="Docs too?", chosen="Yes")


@pytest.fixture
def plan(project):
    choice = call_tool("record_decision", question="Skip empty parts?", chosen="Skip", rationale="Trailing commas")
    return project.run_plan(
        choice, write_file("parse.py", CODE), LATER_DECISION, write_file("doc", "x"), check="true", goal="Accept commas"
    )


def list_choices(explanation):
    return [item["chosen"] for item in explanation["decisions"]]


def test_why_in_fresh_clone_follows_a_renamed_file(project, model, plan, tmp_path):
    project.apply_plan(plan)
    project.run_git("mv", "parse.py", "numbers.py")
    project.run_git("commit", "-qm", "Move")
    project.commit_files({"numbers.py": "# mine\n" + CODE})
    project.run_git("clone", "--quiet", "--single-branch", project.root, tmp_path / "clone")
    clone = project.with_root(tmp_path / "clone")
    explanation = clone.run_json("why", "numbers.py:3")
    assert explanation.items() >= {"plan": plan["id"], "goal": "Accept commas", "step": 3, "model": model.model}.items()
    assert list_choices(explanation) == ["Accept commas", "Edit what the goal names.", "Skip"]
    assert [(check["name"], check["passed"]) for check in explanation["checks"]] == [("true", True)]
    assert "Trailing commas" in clone.run_cli("why", "numbers.py:3").stdout
    user_line = clone.run_json("why", "numbers.py:1")
    assert (user_line["plan"], user_line["by"], user_line["commit"]) == (
        None,
        "person",
        project.run_git("rev-parse", "HEAD"),
    )
    assert "A user wrote this line" in clone.run_cli("why", "numbers.py:1").stdout


@pytest.mark.parametrize("squash_method", ["ours", "git's message", "no message"])
def test_why_after_squash_reports_the_plan_without_a_step(project, plan, squash_method):
    if squash_method == "ours":
        project.apply_plan(plan, "--squash")
    else:
        project.run_git("merge", "--squash", plan["branch"])
        project.run_git("commit", "-q", *(["-m", "Commas (#1)"] if squash_method == "no message" else ["--no-edit"]))
    project.run_git("branch", "-D", plan["branch"])
    explanation = project.run_json("why", "parse.py:2")
    assert (explanation["plan"], explanation["step"], list_choices(explanation)[-2:]) == (
        plan["id"],
        None,
        ["Skip", "Yes"],
    )
    assert "squashed" in project.run_cli("why", "parse.py:2").stdout


def test_why_after_rollback_reports_the_original_step(project, model):
    plan = project.run_plan(write_file('é "x".py', CODE), write_file('é "x".py', "gone\n"), check="true")
    project.run_cli(
        "plan",
        "rollback",
        plan["id"],
        next(entry["commit"] for entry in project.run_json("plan", "log") if entry["step"]),
    )
    model.queue_turns(report_done())
    project.run_cli("plan", "execute", "--apply")
    assert project.run_json("why", 'é "x".py:2')["step"] == 2


def test_why_attributes_manual_edit_in_plan_to_the_user(project, plan):
    project.open_worktree(plan).write_files({"doc": "by hand\n"})
    project.apply_plan(plan)
    assert project.run_json("why", "doc:1").items() >= {"by": "person", "plan": plan["id"], "model": None}.items()
    project.write_files({"doc": "not yet\n"})
    assert "not committed" in project.run_cli("why", "doc:1").stdout


def test_why_with_deleted_record_reads_it_from_history(project, plan):
    project.apply_plan(plan)
    project.run_git("branch", "-D", plan["branch"])
    project.commit_files({plan["file"]: None, "sub/file": ""})
    explanation = project.run_json("why", "../parse.py:1", cwd=project.root / "sub")
    assert (explanation["goal"], explanation["checks"][0]["passed"]) == ("Accept commas", True)


def test_why_in_shallow_clone_suggests_unshallow(project, plan, tmp_path):
    project.apply_plan(plan)
    project.run_git("clone", "--quiet", "--depth=1", f"file://{project.root}", tmp_path / "clone")
    assert "--unshallow" in project.with_root(tmp_path / "clone").run_cli("why", "app.py:1").stdout


@pytest.mark.parametrize(
    ("location", "expected_message"), [("app.py", "FILE:LINE"), ("app.py:9", "only 1 line"), ("no:1", "no such path")]
)
def test_why_with_invalid_location_reports_the_cause(project, location, expected_message):
    assert expected_message in project.run_cli("why", location, exit_code=2).stderr
