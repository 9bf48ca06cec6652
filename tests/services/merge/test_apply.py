"""`plan apply`: the merge commit, its target branch, and the state that it must not change."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cli_driver import edit_file, report_done, run_command, wait_until, write_file
from support.fixtures import forked_project  # noqa: F401

FIX = edit_file("app.py", "0", "1")


def test_apply_writes_merge_message_and_is_idempotent(project):
    plan = project.run_plan(FIX, check="grep -q 1 app.py", goal="Set the value\n\nIt must be 1.")
    project.apply_plan(plan)
    message = project.run_git("log", "-1", "--format=%B")
    assert message.startswith("Merge plan: Set the value\n")
    for part in ("It must be 1.", "Changed it.", "passed: grep -q 1 app.py", f"Plan: {plan['id']}"):
        assert part in message

    before = project.snapshot_checkout()
    assert project.apply_plan(plan)["processing_state"] == "applied"
    assert project.run_json("plan", "execute", plan["id"])["processing_state"] == "applied"
    assert project.snapshot_checkout() == before


def test_apply_squash_creates_one_single_parent_commit(project):
    plan = project.run_plan(FIX, write_file("new.txt", "new\n"))
    tip = project.commit_files({"other.txt": "other\n"})
    project.apply_plan(plan, "--squash")
    assert project.run_git("log", "-1", "--format=%P %s") == f"{tip} Change the value"
    assert project.list_files("HEAD") == ["README.md", "app.py", "new.txt", "other.txt"]
    project.commit_files({"app.py": "VALUE = 7\n"})
    assert project.get_status(plan)["processing_state"] == "applied"


def test_apply_with_dirty_checkout_keeps_unrelated_changes(project):
    project.commit_files({"both.txt": "0\n", "gone.txt": "0\n"})
    plan = project.run_plan(FIX)
    project.write_files({"README.md": "stashed\n"})
    project.run_git("stash")
    project.write_files({"both.txt": "staged\n", "added.txt": "added\n", "gone.txt": None, "loose.txt": "loose\n"})
    project.run_git("add", "both.txt", "added.txt")
    project.write_files({"both.txt": "unstaged\n"})
    git_queries = (("status", "--porcelain"), ("diff",), ("diff", "--cached"), ("stash", "list"))
    before = [project.run_git(*args) for args in git_queries]
    project.apply_plan(plan)
    assert [project.run_git(*args) for args in git_queries] == before
    assert (project.read_file("app.py"), project.read_file("loose.txt")) == ("VALUE = 1\n", "loose\n")


OBSTACLES = {
    "unstaged": ({"app.py": "mine\n"}, [], "app.py"),
    "truncated": ({"app.py": "VALUE"}, [], "app.py"),
    "staged": ({"app.py": "mine\n"}, ["add", "app.py"], "app.py"),
    "deleted": ({"app.py": None}, [], "app.py"),
    "hidden from status": ({"app.py": "VALUE"}, ["update-index", "--assume-unchanged", "app.py"], "app.py"),
    "untracked": ({"out/new.txt": "mine\n"}, [], "out/new.txt"),
    "ignored file": ({"out/new.txt": "mine\n", ".git/info/exclude": "out\n"}, [], "out/new.txt"),
    "ignored directory": ({"out/new.txt/inner": "mine\n", ".git/info/exclude": "out\n"}, [], "out/new.txt"),
    "file at a directory path": ({"out": "mine\n", ".git/info/exclude": "out\n"}, [], "out"),
}


@pytest.mark.parametrize("kind", OBSTACLES)
def test_apply_with_blocking_file_stops_and_changes_nothing(project, kind):
    files, command, blocking_path = OBSTACLES[kind]
    plan = project.run_plan([FIX, write_file("out/new.txt", "new\n")])
    project.write_files(files)
    project.run_git(*command or ["status"])
    project.run_git("config", "merge.autostash", "true")
    before = project.snapshot_checkout()
    result = project.apply_plan(plan, exit_code=3)
    assert result["error"]["code"] == "checkout_in_the_way"
    assert blocking_path in result["error"]["message"]
    assert result["processing_state"] == "complete"
    assert project.snapshot_checkout() == before


@pytest.mark.parametrize("options", ["--squash", "--no-ff", "--no-commit --autostash", "-s ours"])
def test_apply_with_user_merge_options_keeps_checkout_intact(project, options):
    plan = project.run_plan(FIX)
    project.run_git("config", "branch.main.mergeOptions", options)
    project.run_git("config", "merge.autostash", "true")
    project.run_git("config", "merge.ff", "false")
    project.write_files({"README.md": "staged\n"})
    project.run_git("add", "README.md")
    project.apply_plan(plan)
    assert (project.list_dirty_paths(), project.read_file("app.py")) == (["M  README.md"], "VALUE = 1\n")
    assert project.run_git("rev-parse", "HEAD^2") == project.run_git("rev-parse", plan["branch"])


@pytest.mark.parametrize("location", ["nowhere", "another worktree", "a deleted worktree", "the plan's branch is here"])
def test_apply_with_target_not_checked_out_here_keeps_worktrees_clean(project, tmp_path, location):
    plan = project.run_plan(FIX)
    project.run_git("switch", *([plan["branch"]] if "plan" in location else ["-c", "side"]))
    other = project.with_root(tmp_path / "other")
    if "worktree" in location:
        project.run_git("worktree", "add", other.root, "main")
    if "deleted" in location:
        other.root.rename(tmp_path / "away")
    project.apply_plan(plan)
    assert project.run_git("show", "main:app.py") == "VALUE = 1"
    assert project.list_dirty_paths() == []
    assert project.read_file("app.py") == ("VALUE = 1\n" if "plan" in location else "VALUE = 0\n")
    if location == "another worktree":
        assert (other.list_dirty_paths(), other.read_file("app.py")) == ([], "VALUE = 1\n")


@pytest.mark.parametrize("operation", ["rebase", "merge", "cherry-pick"])
@pytest.mark.parametrize("checkout_owner", ["target", "plan"])
def test_apply_during_unfinished_git_operation_stops(project, operation, checkout_owner):
    project.run_git("switch", "-c", "side")
    project.commit_files({"README.md": "side\n"})
    project.run_git("switch", "main")
    project.commit_files({"README.md": "main\n"})
    plan = project.run_plan(FIX)
    checkout = project if checkout_owner == "target" else project.open_worktree(plan)
    checkout.run_git(operation, "side", check=False)
    before = checkout.snapshot_checkout(), project.run_git("for-each-ref")
    assert operation in project.apply_plan(plan, exit_code=3)["error"]["message"]
    assert (checkout.snapshot_checkout(), project.run_git("for-each-ref")) == before
    checkout.run_git(operation, "--abort")
    assert project.apply_plan(plan)["processing_state"] == "applied"


def test_apply_with_locked_index_stops_and_keeps_the_lock(project):
    plan = project.run_plan(FIX)
    (lock := project.root / ".git/index.lock").touch()
    before = project.snapshot_checkout()
    assert "index.lock" in project.apply_plan(plan, exit_code=3)["error"]["message"]
    assert project.snapshot_checkout() == before
    lock.unlink()
    assert project.apply_plan(plan)["processing_state"] == "applied"


def test_apply_into_other_branch_merges_only_plan_changes(project):
    project.run_git("branch", "release")
    project.commit_files({"feature.txt": "not for release\n"})
    plan = project.run_plan(FIX)
    assert project.apply_plan(plan, "--into", "nothing", exit_code=2)["error"]["code"] == "no_target"
    assert project.apply_plan(plan, "--into", "release")["target"] == "release"
    assert project.list_files("release") == ["README.md", "app.py"]
    assert (project.run_git("show", "release:app.py"), project.read_file("app.py")) == ("VALUE = 1", "VALUE = 0\n")
    assert project.get_status(plan)["processing_state"] == "applied"


def test_apply_after_amended_base_omits_the_original_commit(project):
    project.commit_files({"secret.txt": "oops\n"})
    plan = project.run_plan(FIX)
    project.run_git("rm", "secret.txt")
    project.run_git("commit", "--amend", "--allow-empty", "--no-edit")
    project.apply_plan(plan)
    assert project.run_git("log", "--oneline", "--full-history", "--", "secret.txt") == ""


def test_apply_empty_or_cancelled_plan_is_rejected(project):
    plan = project.run_plan()
    assert project.apply_plan(plan, exit_code=1)["error"]["code"] == "empty_changeset"
    assert project.run_json("plan", "cancel", "--reason", "Not needed")["reason"] == "Not needed"
    assert project.apply_plan(plan, exit_code=1)["error"]["code"] == "plan_closed"


def test_dry_run_and_status_report_conflicts_overlaps_and_obstacles(project):
    first, second = project.run_plan(FIX), project.run_plan(edit_file("app.py", "0", "2"), write_file("two.txt", "2\n"))
    unrelated = project.run_plan(write_file("apart.txt", "3\n"))
    before = project.snapshot_checkout(), project.run_git("for-each-ref")
    preview = project.apply_plan(first, "--dry-run")
    assert (preview["merge"]["clean"], preview["merge"]["target_moved"]) == (True, False)
    assert preview["overlaps"] == [{"id": second["id"], "name": second["name"], "paths": ["app.py"]}]
    assert (project.snapshot_checkout(), project.run_git("for-each-ref")) == before

    project.apply_plan(first)
    project.write_files({"apart.txt": "mine\n"})
    assert project.get_status(second)["merge"]["conflicts"] == [{"path": "app.py", "kind": "contents"}]
    assert "app.py (contents)" in project.run_cli("plan", "apply", second["id"], "--dry-run").stdout
    assert project.get_status(second)["processing_state"] == "complete"
    assert "apart.txt" in project.get_status(unrelated)["merge"]["obstacle"]


def test_apply_semantic_conflict_fails_checks_until_execute_fixes_it(project, model):
    project.commit_files({"lib.sh": "greet() { :; }\n"})
    check = "for use in use*.sh; do [ ! -e $use ] || sh -e $use || exit 1; done"
    rename_plan = project.run_plan(edit_file("lib.sh", "greet", "welcome"), check=check)
    caller_plan = project.run_plan(write_file("use.sh", ". ./lib.sh\ngreet\n"), check=check)
    project.apply_plan(rename_plan)
    before = project.snapshot_checkout()
    result = project.apply_plan(caller_plan, exit_code=1)
    assert (result["error"]["code"], result["processing_state"]) == ("checks_failed", "constrained")
    assert project.snapshot_checkout() == before

    model.queue_turns(edit_file("use.sh", "greet", "welcome"), report_done())
    project.run_json("plan", "execute", caller_plan["id"])
    assert "greet: not found" in model.requests[-2].latest_input
    assert [change["path"] for change in project.apply_plan(caller_plan)["changes"]] == ["use.sh"]
    assert project.read_file("use.sh") == ". ./lib.sh\nwelcome\n"


def test_apply_with_waived_check_records_the_waiver(project):
    plan = project.run_plan(FIX, check="test ! -e flag")
    project.commit_files({"flag": ""})
    project.apply_plan(plan, "--waive", "nonsense", exit_code=2)
    project.apply_plan(plan, "--waive", "test")
    assert "waived: test ! -e flag" in project.run_git("log", "-1")
    assert "waived by Test User" in project.read_file(plan["file"])


def test_apply_several_plans_continues_after_a_conflict(project):
    plans = [project.run_plan(turn) for turn in (FIX, edit_file("app.py", "0", "2"), write_file("new.txt", "new\n"))]
    results = project.run_json("plan", "apply", *(plan["id"] for plan in plans), exit_code=3)
    assert [result["processing_state"] for result in results] == ["applied", "conflicted", "applied"]
    assert project.read_file("app.py") == "VALUE = 1\n"
    assert project.read_file("new.txt") == "new\n"
    assert project.list_dirty_paths() == []


def apply_with_paused_check(project, home, plan, callback, exit_code=0):
    """Apply `plan`, and call `callback` while its `BLOCKING_CHECK` runs on the merged tree. Return the JSON output."""
    project.commit_files({"wait": ""})
    with ThreadPoolExecutor() as pool:
        future = pool.submit(project.apply_plan, plan, exit_code=exit_code)
        marker_paths = wait_until(lambda: list(home.glob(".local/state/*/repos/*/pool/*/tree/waiting")))
        callback()
        os.unlink(marker_paths[0])
        return future.result()


BLOCKING_CHECK = "[ ! -e wait ] || [ -e late.txt ] || { touch waiting; while [ -e waiting ]; do sleep 0.02; done; }"


def test_apply_with_commit_during_checks_reruns_them(project, home):
    plan = project.run_plan(FIX, check=f"{BLOCKING_CHECK}; test ! -e late.txt")
    result = apply_with_paused_check(
        project, home, plan, lambda: project.commit_files({"late.txt": "late\n"}), exit_code=1
    )
    assert (result["error"]["code"], project.read_file("app.py")) == ("checks_failed", "VALUE = 0\n")


def test_apply_with_dirty_file_edited_during_checks_keeps_both_edits(project, home):
    project.commit_files({"list.txt": "a\nb\nc\nd\ne\n"})
    project.write_files({"list.txt": "mine\nb\nc\nd\ne\n"})
    plan = project.run_plan(edit_file("list.txt", "\ne", "\nagent"), check=BLOCKING_CHECK, args=["--dirty"])
    apply_with_paused_check(
        project, home, plan, lambda: project.write_files({"list.txt": "mine\nb\nlate\nd\ne\n", "late.txt": ""})
    )
    assert project.read_file("list.txt") == "mine\nb\nlate\nd\nagent\n"
    assert project.run_git("show", "HEAD:list.txt") == "a\nb\nc\nd\nagent"


def test_apply_with_reformatting_check_commits_its_changes(project):
    plan = project.run_plan(run_command("echo one > one.up"), check="sed -i 's/.*/\\U&/' *.up")
    project.commit_files({"two.up": "two\n"})
    project.apply_plan(plan)
    assert project.read_file("one.up") == "ONE\n"
    assert project.read_file("two.up") == "TWO\n"
    assert project.list_dirty_paths() == []
