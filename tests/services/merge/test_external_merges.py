"""Plans that were merged with plain git, edited manually, or reverted."""

import pytest
from support.cli_driver import edit_file, write_file
from support.fixtures import forked_project  # noqa: F401

FIX = edit_file("app.py", "0", "1")


def apply_with_cli(project, plan):
    project.apply_plan(plan)


def squash_with_cli(project, plan):
    project.apply_plan(plan, "--squash")


def merge_with_git(project, plan):
    project.run_git("merge", "--no-ff", "--no-edit", plan["branch"])


def squash_with_git(project, plan):
    project.run_git("merge", "--squash", plan["branch"])
    project.run_git("commit", "-m", "Squashed")


def rebase_with_git(project, plan):
    project.run_git("cherry-pick", f"{plan['base']}..{plan['branch']}")


def sync_and_fast_forward(project, plan):
    project.run_json("plan", "sync", plan["id"])
    project.run_git("merge", "--ff-only", plan["branch"])


def pull_squash(project, plan):
    """Squash `plan` on a forge between two unrelated commits, and then pull that branch with a merge."""
    project.run_git("switch", "-c", "forge", plan["base"])
    project.commit_files({"colleague.txt": "before\n"})
    squash_with_git(project, plan)
    project.commit_files({"colleague.txt": "after\n"})
    project.run_git("switch", "main")
    project.run_git("merge", "--no-edit", "forge")


@pytest.mark.parametrize("should_collect", [False, True])
@pytest.mark.parametrize(
    "merge_plan",
    [
        apply_with_cli,
        squash_with_cli,
        merge_with_git,
        squash_with_git,
        rebase_with_git,
        sync_and_fast_forward,
        pull_squash,
    ],
)
def test_merge_by_any_method_is_detected_and_can_be_reverted(project, merge_plan, should_collect):
    initial_tree = project.read_code_tree()
    plan = project.run_plan([FIX, write_file("new.txt", "new\n")])
    project.commit_files({"before.txt": "before\n"})
    merge_plan(project, plan)
    project.commit_files({"after.txt": "after\n"})
    if should_collect:
        project.run_json("gc")
        assert project.run_git("branch", "--list", plan["branch"]) == ""
    status = project.get_status(plan)
    assert status["processing_state"] == "applied"
    assert [change["path"] for change in status["changes"]] == ["app.py", "new.txt"]

    tip = project.run_git("rev-parse", "HEAD")
    other_files = {path: entry for path, entry in project.read_code_tree().items() if path != "new.txt"}
    for _ in range(2):
        assert project.run_json("plan", "revert", plan["id"])["reverted"]
        assert project.run_git("rev-parse", "HEAD^") == tip
    assert (project.read_code_tree(), project.list_dirty_paths()) == (other_files | initial_tree, [])
    assert "reverted: true" in project.read_file(plan["file"])
    assert [item["processing_state"] for item in project.run_json("plan", "list")] == ["cancelled"]


@pytest.mark.parametrize("merge_plan", [merge_with_git, squash_with_git, rebase_with_git])
def test_status_merged_only_on_upstream_is_applied(project, tmp_path, merge_plan):
    plan = project.run_plan(FIX)
    project.open_worktree(plan).commit_files({"hand.txt": "by hand\n"})
    forge = project.copy_to(tmp_path / "forge")
    forge.commit_files({"colleague.txt": ""})
    merge_plan(forge, plan)
    forge.commit_files({"app.py": "VALUE = 2\n"})
    project.run_git("remote", "add", "--fetch", "origin", forge.root)
    project.run_git("branch", "--set-upstream-to", "origin/main")
    assert project.get_status(plan)["processing_state"] == "applied"
    assert "Pull" in project.run_json("plan", "revert", exit_code=1)["error"]["hint"]


def test_status_cancelled_then_merged_is_applied(project):
    plan = project.run_plan(FIX)
    project.run_json("plan", "cancel")
    merge_with_git(project, plan)
    assert project.get_status(plan)["processing_state"] == "applied"
    project.run_json("gc")
    assert project.get_status(plan)["processing_state"] == "applied"


def test_status_without_target_at_plan_tip_stays_complete(project):
    project.run_git("switch", "--detach")
    plan = project.run_plan(FIX)
    project.run_git("switch", "--detach", plan["branch"])
    for checkout in (project, project.open_worktree(plan)):
        assert checkout.get_status(plan)["processing_state"] == "complete"


def test_status_after_git_reset_or_revert_reflects_it(project):
    plan = project.run_plan(FIX)
    project.apply_plan(plan)
    project.run_git("reset", "--hard", "HEAD^")
    assert project.get_status(plan)["processing_state"] == "complete"
    project.apply_plan(plan)
    project.run_git("revert", "--no-edit", "-m", "1", "HEAD")
    assert project.get_status(plan)["reverted"]


@pytest.mark.parametrize("merge_plan", [apply_with_cli, squash_with_cli, merge_with_git])
def test_commit_on_applied_plan_branch_reopens_the_plan(project, merge_plan):
    initial_tree = project.read_code_tree()
    plan = project.run_plan(FIX)
    worktree = project.open_worktree(plan)
    merge_plan(project, plan)
    # Git's rename detection could match this plan's record with the first plan's.
    project.apply_plan(project.run_plan(write_file("other.txt", "")))
    worktree.commit_files({"more.txt": "more\n"})
    assert project.get_status(plan)["processing_state"] == "complete"
    project.apply_plan(plan)
    assert project.read_file("more.txt") == "more\n"
    project.run_json("plan", "revert", plan["id"])
    assert project.read_code_tree() == initial_tree | {"other.txt": project.read_code_tree()["other.txt"]}


@pytest.mark.parametrize("method_name", ["write_files", "commit_files"])
def test_user_edit_in_worktree_is_included_and_makes_checks_stale(project, method_name):
    plan = project.run_plan(FIX, check="grep -q 1 app.py")
    change_files = getattr(project.open_worktree(plan), method_name)
    change_files({"app.py": "VALUE = 2\n", "hand.txt": "by hand\n"})
    assert [(check["passed"], check["stale"]) for check in project.get_status(plan)["checks"]] == [(None, True)]
    assert "+by hand" in project.run_cli("plan", "diff").stdout
    assert project.apply_plan(plan, exit_code=1)["error"]["code"] == "checks_failed"
    change_files({"app.py": "VALUE = 11\n"})
    project.apply_plan(plan)
    assert (project.read_file("app.py"), project.read_file("hand.txt")) == ("VALUE = 11\n", "by hand\n")


def test_apply_manually_rebased_branch_creates_a_merge(project):
    plan = project.run_plan(FIX)
    project.commit_files({"other.txt": ""})
    project.open_worktree(plan).run_git("rebase", "main")
    assert [change["path"] for change in project.apply_plan(plan)["changes"]] == ["app.py"]
    assert project.run_git("rev-parse", "HEAD^2") == project.run_git("rev-parse", plan["branch"])


def test_revert_with_conflict_dirty_file_or_unapplied_plan_stops(project):
    plan = project.run_plan(FIX)
    assert project.run_json("plan", "revert", exit_code=1)["error"]["code"] == "not_applied"
    project.apply_plan(plan)
    assert "plan revert" in project.run_json("plan", "cancel", plan["id"], exit_code=1)["error"]["hint"]
    for change_files, code in ((project.write_files, "checkout_in_the_way"), (project.commit_files, "conflict")):
        change_files({"app.py": "VALUE = 2\n"})
        before = project.snapshot_checkout()
        assert project.run_json("plan", "revert", exit_code=3)["error"]["code"] == code
        assert project.snapshot_checkout() == before
