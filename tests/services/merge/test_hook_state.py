"""Differential tests: hooks log their arguments, environment and git state under plain git and under CleverAgents."""

import os
import re
import subprocess

import pytest
from support import skip_unavailable
from support.cli_driver import edit_file, write_file
from support.fixtures import forked_project  # noqa: F401

HOOKS = ("pre-commit", "pre-merge-commit", "prepare-commit-msg", "commit-msg")
CHANGE = [edit_file("app.py", "0", "1"), write_file("new.txt", "new\n")]
# The log is in the git directory, and commit-msg prints it and fails. A sandboxed hook has no other output.
LOGGING_HOOK = r"""
git_directory=$(git rev-parse --git-dir)
{
  echo "hook: $0 $*"
  echo "cwd: $(git rev-parse --show-prefix --is-inside-work-tree | xargs)"
  echo "branch: $(git symbolic-ref HEAD) $(git rev-parse HEAD)"
  echo "staged: $(git diff --cached --name-status | xargs)"
  echo "unstaged: $(git diff --name-status | xargs)"
  echo "state: $(cd "$git_directory"; ls MERGE_HEAD MERGE_MSG MERGE_MODE 2>/dev/null | xargs)"
  echo "merged: $(git name-rev --name-only --refs 'refs/heads/*' MERGE_HEAD 2>/dev/null)"
  echo "upstream: $(git rev-parse --abbrev-ref '@{upstream}' 2>/dev/null)"
  echo "remote: $(git symbolic-ref refs/remotes/origin/HEAD) $(git rev-parse origin/main) $(git remote get-url origin)"
  echo "config: $(git config --get-all hooks.reviewer | tr '\n' ,) $(git config ticket.prefix)"
  echo "whitespace: $(git config core.whitespace)"
  echo "env: ${GIT_DIR-unset} ${GIT_WORK_TREE-unset} $GIT_EDITOR [${GIT_PREFIX-unset}] $GIT_EXEC_PATH"
  echo "reflog: $GIT_REFLOG_ACTION"
  echo "index: $GIT_INDEX_FILE"
  echo "author: $GIT_AUTHOR_NAME $GIT_AUTHOR_EMAIL ${GIT_AUTHOR_DATE:+dated}"
} >> "$git_directory/hook.log"
[ "${0##*/}" != commit-msg ] || { echo BEGIN; cat "$git_directory/hook.log"; echo END; exit 1; }
"""


@pytest.fixture(params=["system", "current"])
def git_version(request, monkeypatch):
    if request.param == "current":
        if not (program := os.environ.get("TEST_CURRENT_GIT")):
            skip_unavailable("TEST_CURRENT_GIT is not set")
        monkeypatch.setenv("PATH", f"{os.path.dirname(program)}:{os.environ['PATH']}")


@pytest.fixture
def plan(git_version, project, tmp_path):
    project.run_git("init", "--quiet", "--bare", remote := tmp_path / "remote.git")
    project.run_git("remote", "add", "origin", remote)
    project.run_git("push", "--quiet", "--set-upstream", "origin", "main")
    project.run_git("remote", "set-head", "origin", "main")
    for key, value in [
        ("hooks.reviewer", 'A "B" \\ #C'),
        ("hooks.reviewer", "D"),
        ("ticket.prefix", "APP"),
        ("core.whitespace", "tab-in-indent"),
    ]:
        project.run_git("config", "--add", key, value)
    return project.run_plan(CHANGE, check="true")


def install_hooks(project):
    for hook in HOOKS:
        project.write_script(f".git/hooks/{hook}", LOGGING_HOOK)


def parse_log(output):
    return re.search(r"BEGIN\n(.*)END", output, re.DOTALL)[1].splitlines()


def run_rejected_git(project, *arguments):
    return parse_log(subprocess.run(["git", *arguments], cwd=project.root, capture_output=True, text=True).stderr)


def run_rejected_command(project, *arguments):
    return parse_log(project.run_json("plan", *arguments, exit_code=1)["error"]["message"])


def stage_change(project):
    project.write_files({"app.py": "VALUE = 1\n", "new.txt": "new\n"})
    project.run_git("add", "app.py", "new.txt")


def test_apply_squash_hook_state_matches_git_commit(project, plan):
    install_hooks(project)
    actual = run_rejected_command(project, "apply", "--squash")
    stage_change(project)
    assert actual == run_rejected_git(project, "commit", "-m", "Change")


def test_apply_merge_hook_state_matches_git_commit_and_git_merge(project, plan):
    install_hooks(project)
    actual = run_rejected_command(project, "apply")
    project.run_git("switch", "--quiet", "--force-create", plan["branch"])
    stage_change(project)
    for hook in ("prepare-commit-msg", "commit-msg"):
        (project.root / ".git/hooks" / hook).unlink()
    project.run_git("commit", "-m", "Change")
    project.run_git("switch", "--quiet", "main")
    install_hooks(project)
    assert actual == run_rejected_git(project, "merge", "--no-ff", "-m", "Merge", plan["branch"])


def test_revert_hook_state_matches_git_commit(project, plan):
    project.apply_plan(plan)
    install_hooks(project)
    actual = run_rejected_command(project, "revert")
    project.write_files({"app.py": "VALUE = 0\n", "new.txt": None})
    project.run_git("add", "--update")
    assert actual == run_rejected_git(project, "commit", "-m", "Revert")


def test_publish_hook_state_matches_git_commit_on_published_branch(project, plan):
    install_hooks(project)
    actual = run_rejected_command(project, "publish", "--squash", "--branch", "topic/value")
    project.run_git("switch", "--quiet", "--create", "topic/value")
    stage_change(project)
    assert actual == run_rejected_git(project, "commit", "-m", "Change")
