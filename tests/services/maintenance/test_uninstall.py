"""`uninstall` lists unmerged work, then removes CleverAgents state and keeps the user's data."""

from support.cli_driver import edit_file, write_file
from support.fixtures import forked_project  # noqa: F401

FIX_CALL = edit_file("app.py", "0", "1")


def test_uninstall_removes_all_repo_state(project, home):
    project.commit_files({".cleveragents/config.toml": "[sandbox]\nnetwork = true\n"})
    project.run_cli("trust", "--yes")
    plan = project.run_plan(FIX_CALL, check="true")
    project.open_worktree(plan)
    project.apply_plan(plan)
    before, files = project.snapshot_checkout(), set(home.rglob("*"))
    dry_run_report = project.run_json("uninstall", "--dry-run")
    assert set(home.rglob("*")) == files
    assert project.get_journal_path(plan).exists()

    report = project.run_json("uninstall")
    assert [item["name"] for item in report["removed"]] == [item["name"] for item in dry_run_report["removed"]]
    assert project.snapshot_checkout() == before
    assert len(project.run_git("worktree", "list").splitlines()) == 1
    assert not [*home.glob(".local/state/*/repos/*"), *project.root.glob(".git/cleveragents")]
    assert project.run_json("run", "Anything", exit_code=3)["error"]["code"] == "untrusted"


def test_uninstall_lists_unmerged_work_and_keeps_branches_and_edits(project):
    collected_plan = project.run_plan(write_file("forced.txt", ""))
    (rescue_ref,) = project.run_json("gc", "--force")["rescued"]
    plan = project.run_plan(FIX_CALL)
    (user_worktree := project.open_worktree(plan)).write_files({"hand.txt": "by hand\n"})
    refs = project.run_git("for-each-ref")
    message = project.run_json("uninstall", exit_code=3)["error"]["message"]
    assert all(name in message for name in (plan["branch"], str(user_worktree.root), rescue_ref, collected_plan["id"]))
    assert project.run_git("for-each-ref") == refs

    project.run_json("uninstall", "--yes")
    assert (project.list_rescue_refs(), project.get_journal_path(plan).exists()) == ([], False)
    assert [change["path"] for change in project.apply_plan(plan)["changes"]] == ["app.py", "hand.txt"]


def test_uninstall_lists_and_keeps_detached_worktree(project):
    plan = project.run_plan(FIX_CALL)
    user_worktree = project.open_worktree(plan)
    project.apply_plan(plan)
    user_worktree.run_git("switch", "--detach")
    user_worktree.commit_files({"hand.txt": "by hand\n"})
    project.run_json("gc", "--force")
    assert str(user_worktree.root) in project.run_json("uninstall", exit_code=3)["error"]["message"]
    project.run_json("uninstall", "--yes")
    assert user_worktree.read_file("hand.txt") == "by hand\n"


def test_uninstall_with_chat_session_requires_confirmation(project):
    project.run_cli("session", "create")
    assert "a chat session" in project.run_json("uninstall", exit_code=3)["error"]["message"]
