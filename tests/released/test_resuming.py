"""Plans and sessions that commit 5edf89e stored resume and apply. `scenarios.py` shows how each was created."""

from pathlib import Path

import pytest
from released.expected import EXPECTED, PLANS, get_plan_id
from released.snapshot import DATA_DIRECTORY
from support.cli_driver import report_done, run_command, submit_strategy


def resume_plan(project, name, command, *args):
    """Run `plan COMMAND` with a model that appends a second line. Return the first request to the model."""
    project.server.queue_turns(run_command(f"echo second >> {name}.txt"), report_done())
    assert project.run_json("plan", command, get_plan_id(name), *args)["processing_state"] == "complete"
    request = project.server.requests[0]
    tool_results = [message["text"] for message in request.messages if message["role"] == "tool"]
    assert sum(f"output-of-{name}" in text for text in tool_results) == 1
    return request


def apply_plan(project, name, *options):
    """Apply the plan, and return the lines of its file on the target. A repeated step would add a line."""
    assert project.run_json("plan", "apply", get_plan_id(name), *options)["processing_state"] == "applied"
    assert project.read_file("README.md") == "# App\n\nUncommitted.\n"
    return project.run_git("show", f"main:{name}.txt").splitlines()


def test_execute_queued_plan_completes(project, model):
    model.queue_turns(submit_strategy(), run_command("echo first >> queued.txt"), report_done())
    project.run_cli("plan", "execute", get_plan_id("queued"))
    assert apply_plan(project, "queued") == ["first"]


@pytest.mark.every_protocol
def test_execute_plan_paused_by_limit_continues_conversation(project, protocol):
    request = resume_plan(project, f"limit_{protocol}", "execute")
    tool_names = [call["name"] for message in request.messages for call in message["calls"]]
    assert tool_names == ["submit_strategy", "run_command", "record_decision"]
    assert apply_plan(project, f"limit_{protocol}") == ["first", "second"]


def test_approve_pending_call_runs_it(project):
    resume_plan(project, "approval", "approve")
    assert apply_plan(project, "approval") == ["first", "second"]
    assert project.read_file("ask.txt") == "approved\n"


def test_prompt_blocked_plan_delivers_answer(project):
    request = resume_plan(project, "question", "prompt", "Use green")
    assert "Use green" in request.latest_input
    assert "attached-text" in request.text
    assert apply_plan(project, "question") == ["first", "second"]


def test_execute_killed_plan_commits_partial_changes(project):
    resume_plan(project, "killed", "execute")
    assert apply_plan(project, "killed") == ["first", "second"]
    assert project.read_file("partial.txt") == "partial\n"


def test_prompt_corrected_plan_omits_undone_turns(project):
    request = resume_plan(project, "corrected", "prompt", "Add a line")
    assert "Use JSON" in request.text
    assert b"undone-content" not in request.raw
    assert apply_plan(project, "corrected") == ["first", "second"]
    assert "undone.txt" not in project.list_files("main")


def test_prompt_parent_plan_keeps_merged_subplans(project):
    resume_plan(project, "parent", "prompt", "Use green")
    assert apply_plan(project, "parent") == ["first", "second"]
    assert [project.read_file(f"child_{suffix}.txt") for suffix in "ab"] == ["first\n", "first\n"]
    assert project.run_json("why", "child_a.txt:1")["plan"] == get_plan_id("child_a")


def test_prompt_adopted_plan_keeps_user_comment(project):
    resume_plan(project, "adopted", "prompt", "Use green")
    assert apply_plan(project, "adopted") == ["first", "second"]
    assert "# A comment by the user." in project.run_git("show", "main:.cleveragents/plans/adopted.yaml")


def test_publish_published_plan_fast_forwards_stored_branch(project):
    remote = project.root.parent / "remote.git"
    old_tip = project.run_git("rev-parse", "feature/published", cwd=remote)
    resume_plan(project, "published", "prompt", "Add a line")
    project.run_cli("plan", "publish", get_plan_id("published"))
    assert project.run_git("branch", "--format=%(refname:short)", cwd=remote).split() == ["feature/published", "main"]
    assert project.run_git("merge-base", old_tip, "feature/published", cwd=remote) == old_tip
    assert project.run_git("show", "feature/published:published.txt", cwd=remote) == "first\nsecond"
    assert apply_plan(project, "published") == ["first", "second"]


@pytest.mark.parametrize("name", ["complete", "dirty"])
def test_apply_complete_plan_omits_uncommitted_changes(project, model, name):
    assert apply_plan(project, name) == ["first"]
    assert project.run_git("show", "main:README.md") == "# App"
    assert model.requests == []


def test_apply_constrained_plan_with_waive_option_succeeds(project):
    assert apply_plan(project, "waived", "--waive", "test ! -e waived.txt") == ["first"]


def test_apply_locally_waived_check_succeeds(project):
    assert apply_plan(project, "waived") == ["first"]


def test_apply_conflicted_plan_keeps_partial_resolution(project):
    plan_id = get_plan_id("conflicted")
    assert project.run_json("plan", "apply", plan_id, exit_code=3)["error"]["code"] == "conflict"
    worktree = Path(project.run_json("plan", "path", plan_id)["path"])
    assert project.run_git("diff", "--name-only", "--diff-filter=U", cwd=worktree) == "right.txt"
    (worktree / "right.txt").write_text("resolved after the upgrade\n")
    assert apply_plan(project, "conflicted") == ["first"]
    assert project.read_file("left.txt") == "resolved before the upgrade\n"
    assert project.read_file("right.txt") == "resolved after the upgrade\n"


@pytest.mark.parametrize("name", ["merged", "squashed"])
def test_revert_applied_plan_removes_its_changes(project, name):
    project.run_cli("plan", "revert", get_plan_id(name))
    assert f"{name}.txt" not in project.list_files("main")
    assert project.run_json("plan", "status", get_plan_id(name))["reverted"]


def test_gc_released_data_keeps_rescue_refs_and_open_plans(project):
    list_rescue_refs = ("for-each-ref", "--format=%(refname)", "refs/cleveragents/rescue/")
    rescue_refs = project.run_git(*list_rescue_refs).split()
    project.run_cli("gc")
    assert set(rescue_refs) <= set(project.run_git(*list_rescue_refs).split())
    statuses = [outputs["status"] for outputs in PLANS.values()]
    open_ids = {status["id"] for status in statuses if status["processing_state"] not in ("applied", "cancelled")}
    assert open_ids <= {plan["id"] for plan in project.run_json("plan", "list")}


def test_apply_plan_restored_from_rescue_ref_succeeds(project):
    ref = project.run_git("for-each-ref", "--format=%(refname)", "refs/cleveragents/rescue/*/branch-*")
    plan_id = ref.split("/")[3]
    project.run_git("branch", f"cleveragents/collected-{plan_id[-6:].lower()}", ref)
    project.run_cli("plan", "apply", plan_id)
    assert project.read_file("collected.txt") == "first\n"


@pytest.mark.parametrize("source", ["journal", "export"])
def test_session_tell_released_session_continues_conversation(project, model, source):
    session_id = EXPECTED["session"]["id"]
    if source == "export":
        session_id = project.run_json("session", "import", DATA_DIRECTORY / "session-export.json")["id"]
    model.queue_turns("It is short.")
    project.run_cli("session", "tell", session_id, "Is it long?")
    assert "The title is App." in model.requests[0].text
    messages = [message["text"] for message in project.run_json("session", "show", session_id)["messages"]]
    assert messages == ["What is the title?", "The title is App.", "Is it long?", "It is short."]
