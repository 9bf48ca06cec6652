"""`run --dirty`: apply commits only the agent's changes, and preserves the user's uncommitted changes."""

import pytest
from support.cli_driver import edit_file, write_file
from support.forked import ForkedProject
from support.model_server import call_tool

from cleveragents.core.stored_values import SNAPSHOT_SUBJECT


def build_text(**replacements):
    return "".join(f"{replacements.get(name, name)}\n\n\n" for name in ("one", "two", "three", "four"))


AGENT_EDITS = [edit_file("list.txt", "four", "agent"), write_file("new.txt", "new\n")]


@pytest.fixture
def project(project):
    """A checkout with staged, unstaged and untracked changes, each of which contains `MINE`."""
    project = ForkedProject(project.root, project.server)
    project.commit_files({"list.txt": build_text()})
    project.write_files({"list.txt": build_text(one="MINE staged"), "added.txt": "MINE\n"})
    project.run_git("add", ".")
    project.write_files(
        {"list.txt": build_text(one="MINE staged", two="MINE"), "loose.txt": "MINE\n", "README.md": None}
    )
    return project


def run_dirty_plan(project, *turns):
    return project.run_plan(*turns, args=["--dirty"], check="test -e app.py")


def list_user_edit_commits(project):
    return project.run_git("log", "--format=%s", "--full-history", "-m", "-GMINE", "main").splitlines()


def test_run_without_dirty_reports_omitted_changes(project, model):
    model.respond = lambda request: "Thinking."
    stderr = project.run_cli("run", "Look", "--max-turns", 1, exit_code=3).stderr
    assert "--dirty" in stderr
    assert project.run_git("rev-parse", "--short", "HEAD") in stderr


@pytest.mark.parametrize("options", [[], ["--squash"]])
def test_run_dirty_reads_user_edits_and_applies_only_agent_edits(project, options):
    before, dirty_paths = project.snapshot_checkout(), project.list_dirty_paths()
    plan = run_dirty_plan(project, call_tool("read_file", path="loose.txt"), AGENT_EDITS)
    assert "MINE" in project.list_tool_results()[1]
    assert project.snapshot_checkout() == before
    assert [(change["path"], change["added"]) for change in plan["changes"]] == [("list.txt", 1), ("new.txt", 1)]

    applied = project.apply_plan(plan, *options)
    assert (applied["changes"], project.get_status(plan)["processing_state"]) == (plan["changes"], "applied")
    assert project.run_git("show", "HEAD:list.txt") + "\n" == build_text(four="agent")
    assert project.run_git("show", ":list.txt") + "\n" == build_text(one="MINE staged", four="agent")
    assert project.read_file("list.txt") == build_text(one="MINE staged", two="MINE", four="agent")
    assert (project.list_dirty_paths(), list_user_edit_commits(project), project.run_git("stash", "list")) == (
        dirty_paths,
        [],
        "",
    )


@pytest.mark.parametrize("user_action", ["edit", "commit all", "commit staged", "stash", "sync", "rebase", "merge"])
def test_apply_after_further_user_changes_keeps_them(project, user_action):
    plan = run_dirty_plan(project, AGENT_EDITS)
    user_edits = {"one": "MINE staged", "two": "MINE"}
    if user_action in ("edit", "sync"):
        project.write_files({"list.txt": build_text(**(user_edits := user_edits | {"three": "MINE later"}))})
    if user_action == "sync":
        project.run_json("plan", "sync")
        assert b"MINE later" in project.read_blob(plan, "list.txt")
    if user_action == "commit all":
        project.run_git("add", "--all")
    if user_action.startswith("commit"):
        project.run_git("commit", "-m", "By the user")
    if user_action == "stash":
        project.run_git("stash", "--include-untracked")
        user_edits = {}
    if user_action in ("rebase", "merge"):
        project.run_git("commit", "-m", "By the user", "--", "README.md")
        project.open_worktree(plan).run_git(user_action, "main")
    dirty_paths, history = project.list_dirty_paths(), list_user_edit_commits(project)

    project.apply_plan(plan)
    assert project.read_file("list.txt") == build_text(**user_edits, four="agent")
    assert (project.list_dirty_paths(), list_user_edit_commits(project)) == (dirty_paths, history)
    assert SNAPSHOT_SUBJECT not in project.run_git("log", "--format=%s")
    assert project.run_git("diff", "--numstat", "HEAD^", "HEAD", "--", "*.txt") == "1\t1\tlist.txt\n1\t0\tnew.txt"
    assert project.get_status(plan)["processing_state"] == "applied"


@pytest.mark.parametrize("path", ["list.txt", "loose.txt", "added.txt"])
def test_apply_inseparable_changes_stops_until_user_commits(project, path):
    plan = run_dirty_plan(project, edit_file(path, "MINE\n", "MINE, mended\n"))
    before = project.snapshot_checkout()
    error = project.apply_plan(plan, exit_code=3)["error"]
    assert path in error["message"]
    assert "Commit your own changes" in error["hint"]
    assert project.snapshot_checkout() == before
    project.run_git("add", "--all")
    project.run_git("commit", "-m", "By the user")
    project.apply_plan(plan)
    assert "MINE, mended" in project.read_file(path)
    assert project.list_dirty_paths() == []
    assert SNAPSHOT_SUBJECT not in project.run_git("log", "--format=%s")


def test_apply_edit_follows_uncommitted_rename(project):
    project.run_git("mv", "app.py", "main.py")
    project.apply_plan(project.run_plan(edit_file("main.py", "0", "1"), args=["--dirty"]))
    assert (project.read_file("main.py"), project.run_git("show", "HEAD:app.py")) == ("VALUE = 1\n", "VALUE = 1")
    assert "R  app.py -> main.py" in project.list_dirty_paths()


def test_apply_checks_run_on_current_uncommitted_files(project):
    plan = project.run_plan(AGENT_EDITS, args=["--dirty"], check="grep -q MINE loose.txt")
    project.write_files({"loose.txt": "changed since\n"})
    before = project.snapshot_checkout()
    assert project.apply_plan(plan, exit_code=1)["error"]["code"] == "checks_failed"
    assert project.snapshot_checkout() == before


def test_apply_conflict_with_later_user_edit_is_resolved_in_plan(project):
    plan = run_dirty_plan(project, AGENT_EDITS)
    project.write_files({"list.txt": build_text(one="MINE staged", two="MINE", four="MINE later")})
    before = project.snapshot_checkout()
    assert project.apply_plan(plan, exit_code=3)["processing_state"] == "conflicted"
    assert project.snapshot_checkout() == before
    project.apply_plan(plan, "--resolve", "ours")
    assert "MINE later" in project.read_file("list.txt")
    assert project.read_file("new.txt") == "new\n"
    assert list_user_edit_commits(project) == []
