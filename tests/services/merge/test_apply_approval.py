"""Apply merges only the reviewed revision, and only into the intended branch."""

import pytest
from support.cli_driver import edit_file, report_done, run_command, write_file
from support.fixtures import forked_project  # noqa: F401

from cleveragents.api import Client, Error

TESTS = {"tests/test_app.py": "def test_app(): ...\n", "tests/test_other.py": "def test_other(): ...\n"}
EDIT = edit_file("app.py", "0", "1")


@pytest.fixture
def conflicted_plan(project):
    project.commit_files(TESTS)
    plan = project.run_plan(EDIT)
    project.commit_files({"app.py": "VALUE = 2\n"})
    assert project.apply_plan(plan, exit_code=3)["error"]["code"] == "conflict"
    return plan


def get_error_code(operation, *arguments, **options):
    with pytest.raises(Error) as raised:
        operation(*arguments, **options)
    return raised.value.code


def test_apply_revision_from_before_the_resolution_is_rejected(project, conflicted_plan):
    client, tip = Client(project.root), project.run_git("rev-parse", "main")
    revision = client.status(conflicted_plan["id"]).revision
    project.open_worktree(conflicted_plan).write_files(
        {"app.py": "VALUE = 3\n", "README.md": "Unseen\n", "tests/test_app.py": None}
    )
    assert get_error_code(client.apply, conflicted_plan["id"], revision, yes=True) == "plan_changed"
    assert project.run_git("rev-parse", "main") == tip


def test_status_conflict_being_resolved_shows_the_resolution(project, conflicted_plan):
    client = Client(project.root)
    project.open_worktree(conflicted_plan).write_files({"app.py": "VALUE = 3\n", "tests/test_app.py": None})
    status = client.status(conflicted_plan["id"])
    assert "-VALUE = 2\n+VALUE = 3\n" in client.diff(status.id)
    assert status.flags == ["deletes an existing test: tests/test_app.py"]
    assert get_error_code(client.apply, status.id, status.revision) == "flagged"
    assert client.apply(status.id, client.status(status.id).revision, yes=True).processing_state == "applied"


def test_apply_revision_of_the_resolution_merges_it(project, conflicted_plan):
    client = Client(project.root)
    project.open_worktree(conflicted_plan).write_files({"app.py": "VALUE = 3\n"})
    client.apply(conflicted_plan["id"], client.status(conflicted_plan["id"]).revision)
    assert project.read_file("app.py") == "VALUE = 3\n"


def test_apply_yes_does_not_cover_flag_from_agent_resolution(project, conflicted_plan):
    project.server.queue_turns(
        write_file("app.py", "VALUE = 3\n"), run_command("rm tests/test_other.py"), report_done(), report_done()
    )
    error = project.apply_plan(conflicted_plan, "--yes", "--resolve", "agent", exit_code=3)["error"]
    assert error["code"] == "flagged"
    assert "tests/test_other.py" in project.list_files("main")


def test_apply_revision_rewritten_by_a_hook_is_rejected(project):
    plan, client = project.run_plan(EDIT), Client(project.root)
    project.write_script(".git/hooks/pre-commit", "echo Unseen > README.md")
    assert get_error_code(client.apply, plan["id"], client.status(plan["id"]).revision) == "plan_changed"
    assert "+Unseen" in client.diff(plan["id"])
    assert client.apply(plan["id"], client.status(plan["id"]).revision).processing_state == "applied"


@pytest.mark.parametrize("options", [[], ["--squash"]])
@pytest.mark.parametrize("should_collect", [False, True])
def test_apply_based_on_an_applied_plan_merges_into_its_target(project, options, should_collect):
    first = project.run_plan(EDIT)
    second = project.run_plan(write_file("second.txt", "2\n"), goal="Add a file", args=["--base", first["branch"]])
    project.apply_plan(first, *options)
    if should_collect:
        project.run_json("gc")
    assert project.get_status(second)["target"] == "main"
    assert project.apply_plan(second)["processing_state"] == "applied"
    assert project.list_files("main") == ["README.md", "app.py", "second.txt"]
    assert project.get_status(first)["processing_state"] == "applied"


@pytest.fixture
def nested_plans(project):
    """An open plan, and a second one that is applied to its branch."""
    first = project.run_plan(EDIT)
    options = ["--base", first["branch"], "--apply"]
    return first, project.run_plan(write_file("second.txt", "2\n"), goal="Add a file", args=options)


def test_revert_applied_through_another_plan_reverts_on_its_target(project, nested_plans):
    first, second = nested_plans
    project.apply_plan(first)
    project.run_json("plan", "revert", second["id"])
    assert project.list_files("main") == ["README.md", "app.py"]
    assert project.read_file("app.py") == "VALUE = 1\n"
    assert project.get_status(first)["processing_state"] == "applied"


def test_revert_squashed_into_another_plan_is_rejected(project, nested_plans):
    first, second = nested_plans
    project.apply_plan(first, "--squash")
    assert project.run_json("plan", "revert", second["id"], exit_code=1)["error"]["code"] == "no_history"
    assert project.read_file("app.py") == "VALUE = 1\n"


def test_status_applied_to_a_cancelled_plan_reopens(project, nested_plans):
    first, second = nested_plans
    project.run_json("gc")
    project.run_json("plan", "cancel", first["id"])
    assert project.get_status(second)["processing_state"] == "complete"
    project.apply_plan(second, "--into", "main")
    assert project.read_file("second.txt") == "2\n"
    assert project.read_file("app.py") == "VALUE = 0\n"


def test_apply_based_on_a_cancelled_plan_is_rejected(project):
    first = project.run_plan(EDIT)
    second = project.run_plan(write_file("second.txt", "2\n"), goal="Add a file", args=["--base", first["branch"]])
    project.run_json("plan", "cancel", first["id"])
    assert project.apply_plan(second, exit_code=2)["error"]["code"] == "no_target"
    project.apply_plan(second, "--into", "main")
    assert project.read_file("app.py") == "VALUE = 0\n"
    assert project.read_file("second.txt") == "2\n"


@pytest.mark.parametrize("key", ["waived", "skipped"])
def test_apply_fetched_record_with_waived_failing_check_is_rejected(project, tmp_path, key):
    plan = project.run_plan(EDIT, check="grep -q 1 app.py")
    worktree = project.open_worktree(plan)
    record = worktree.read_file(plan["file"]).replace("passed: true", f"{key}: true")
    worktree.commit_files({"app.py": "VALUE = 5\n", plan["file"]: record})
    project.run_git("clone", "--quiet", project.root, tmp_path / "clone")
    clone = project.with_root(tmp_path / "clone")
    assert clone.apply_plan(plan, exit_code=1)["error"]["code"] == "checks_failed"
    assert clone.apply_plan(plan, "--waive", "grep")["processing_state"] == "applied"


def test_apply_local_waiver_persists_for_the_next_apply(project):
    project.commit_files(TESTS)
    plan = project.run_plan(EDIT, check="grep -q 1 app.py")
    project.open_worktree(plan).write_files({"app.py": "VALUE = 5\n", "tests/test_app.py": None})
    assert project.apply_plan(plan, "--waive", "grep", exit_code=3)["error"]["code"] == "flagged"
    assert project.apply_plan(plan, "--yes")["processing_state"] == "applied"
