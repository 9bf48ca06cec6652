"""`gc` deletes only data that can be regenerated or is reachable from another ref."""

import os
import shutil
import time

import pytest
from support.cli_driver import edit_file, run_command, wait_until, write_file
from support.fixtures import forked_project  # noqa: F401

FIX_CALL = edit_file("app.py", "0", "1")


def list_removed_kinds(report):
    return sorted(item["kind"] for item in report["removed"])


def test_gc_removes_merged_plan_and_dry_run_only_reports_it(project, home):
    plan = project.run_plan(FIX_CALL, check="true")
    user_worktree = project.open_worktree(plan)
    project.apply_plan(plan)
    project.run_cli("plan", "list")
    refs, files = project.run_git("for-each-ref"), set(home.rglob("*"))
    dry_run_report = project.run_json("gc", "--dry-run")
    assert (project.run_git("for-each-ref"), set(home.rglob("*"))) == (refs, files)

    report = project.run_json("gc")
    assert report["removed"] == dry_run_report["removed"]
    assert report["freed_bytes"] > 0
    assert {"worktree", "branch", "pool slot"} <= set(list_removed_kinds(report))
    assert not user_worktree.root.exists()
    assert project.run_git("for-each-ref", "--format=%(refname)") == "refs/heads/main"
    assert project.get_status(plan)["processing_state"] == "applied"
    assert "Freed 0.0 MiB" in project.run_cli("gc").stdout


def test_gc_deletes_only_old_journals_of_closed_plans(project):
    old_plan, recent_plan, open_plan = (project.run_plan(write_file(name, "")) for name in "abc")
    project.run_json("plan", "apply", old_plan["id"], recent_plan["id"])
    for plan in (old_plan, open_plan):
        for path in (project.get_journal_path(plan), project.get_journal_path(plan).parent):
            os.utime(path, (time.time() - 31 * 86400,) * 2)
    project.run_json("gc")
    assert [project.get_journal_path(plan).exists() for plan in (old_plan, recent_plan, open_plan)] == [
        False,
        True,
        True,
    ]
    project.run_json("gc", "--older-than", "0")
    assert [project.get_journal_path(plan).exists() for plan in (recent_plan, open_plan)] == [False, True]
    project.run_json("gc", "--older-than", "soon", exit_code=2)


@pytest.mark.parametrize("state", ["open", "cancelled", "applied"])
@pytest.mark.parametrize("name", ["app.py", "untracked.txt", "ignored.txt"])
def test_gc_keeps_unmerged_work_and_force_saves_rescue_ref(project, state, name):
    project.write_files({".git/info/exclude": "ignored.txt\n"})
    plan = project.run_plan(FIX_CALL)
    user_worktree = project.open_worktree(plan)
    if state != "open":
        project.run_json("plan", "apply" if state == "applied" else "cancel")
    user_worktree.write_files({name: "by hand\n"})
    assert [item["name"] for item in project.run_json("gc")["kept"]] == [plan["name"]]
    assert user_worktree.read_file(name) == "by hand\n"

    tip, report = project.run_git("rev-parse", plan["branch"]), project.run_json("gc", "--force")
    assert not user_worktree.root.exists()
    assert sorted(report["rescued"]) == project.list_rescue_refs()
    project.run_git("reflog", "expire", "--expire=all", "--all")
    project.run_git("gc", "--prune=now")
    assert project.run_git("show", f"{report['rescued'][0]}:{name}") == "by hand"
    project.run_git("branch", plan["branch"], tip)
    assert project.get_status(plan)["processing_state"] == {"open": "complete"}.get(state, state)


def test_gc_keeps_squashed_plan_commits_reachable(project):
    plan = project.run_plan(FIX_CALL)
    project.apply_plan(plan, "--squash")
    tip = project.run_git("rev-parse", plan["branch"])
    assert [project.run_git("rev-parse", ref) for ref in project.run_json("gc")["rescued"]] == [tip]


def test_gc_with_plan_id_collects_only_that_plan(project):
    first_plan, second_plan = project.run_plan(FIX_CALL), project.run_plan(FIX_CALL)
    assert [item["name"] for item in project.run_json("gc", "--force", first_plan["id"])["removed"]] == [
        first_plan["branch"]
    ]
    assert [plan["id"] for plan in project.run_json("plan", "list")] == [second_plan["id"]]


@pytest.mark.parametrize(
    "blocker", ["a nested repo", "a submodule's commit", "a rebase", "the user", "the user's checkout"]
)
def test_gc_force_keeps_worktree_in_use_or_with_nested_repo(project, tmp_path, blocker):
    if blocker == "a submodule's commit":
        project.run_git(
            "-c", "protocol.file.allow=always", "submodule", "add", project.copy_to(tmp_path / "lib").root, "lib"
        )
        project.run_git("commit", "-m", "Add a submodule")
    plan = project.run_plan(FIX_CALL)
    if blocker == "the user's checkout":
        project.run_git("switch", plan["branch"])
    user_worktree = project.open_worktree(plan)
    if blocker == "a nested repo":
        user_worktree.run_git("init", "nested")
        user_worktree.commit_files({"file": ""}, root=user_worktree.root / "nested")
    if blocker == "a submodule's commit":
        user_worktree.run_git("-c", "protocol.file.allow=always", "submodule", "update", "--init")
        user_worktree.commit_files({"file": ""}, root=user_worktree.root / "lib")
    if blocker == "a rebase":
        user_worktree.run_git("rebase", "--exec", "false", "main", check=False)
    report = (user_worktree if blocker == "the user" else project).run_json("gc", "--force")
    assert [item["name"] for item in report["kept"]] == [plan["name"]]
    assert user_worktree.root.exists()
    assert project.run_git("branch", "--list", plan["branch"])


def test_gc_prunes_only_missing_plan_worktrees(project, tmp_path):
    project.run_git("worktree", "add", tmp_path / "unplugged")
    for directory in (project.open_worktree(project.run_plan(FIX_CALL)).root, tmp_path / "unplugged"):
        shutil.rmtree(directory)
    assert list_removed_kinds(project.run_json("gc")).count("worktree") == 1
    assert "unplugged" in project.run_git("worktree", "list")


def test_gc_removes_pool_of_deleted_repo(project, home, tmp_path):
    (deleted_project := project.copy_to(tmp_path / "gone")).run_plan(FIX_CALL)
    shutil.rmtree(deleted_project.root)
    assert "pool slot" in list_removed_kinds(project.run_json("gc"))
    assert not list(home.glob(".local/state/*/repos/*/pool/*/"))


def test_gc_deletes_large_slot_in_background(project, home):
    project.commit_files({".gitignore": "large\n"})
    project.run_plan(run_command("head -c 20M /dev/zero > large; echo x >> app.py"))
    report = project.run_json("gc")
    assert report["freed_bytes"] > 20 * 2**20
    assert not list(home.glob(".local/state/*/repos/*/pool/*/"))
    wait_until(lambda: not list(home.glob(".local/state/*/trash/*")))
