"""The user's commit hooks and signing run for commits on the target branch, and for no other commit."""

import os
import subprocess
from pathlib import Path

import pytest
from support import require_programs, skip_unavailable
from support.cli_driver import edit_file, run_command, write_file
from support.fixtures import forked_project  # noqa: F401
from support.goal_router import GoalRouter
from support.model_server import call_tool

FIX = edit_file("app.py", "0", "1")
NO_TODO = "if git diff --cached | grep '^+.*TODO'; then echo 'No TODOs, please.'; exit 1; fi"
UPPERCASE_COMMAND = "sed -i 's/.*/\\U&/' new.txt"


def install_plain_hook(project):
    project.write_script(".git/hooks/pre-commit", NO_TODO)


def install_symlinked_hook(project):
    project.write_script("scripts/lint", NO_TODO)
    (project.root / ".git/hooks/pre-commit").symlink_to("../../scripts/lint")


def install_husky(project):
    project.commit_files({".husky/pre-commit": NO_TODO})
    project.write_files(
        {".husky/_/.gitignore": "*", ".husky/_/h": 'sh -e "$(dirname "$(dirname "$0")")/$(basename "$0")"'}
    )
    project.write_script(".husky/_/pre-commit", '. "$(dirname "$0")/h"')
    project.run_git("config", "core.hooksPath", ".husky/_")


def install_external_husky(project):
    """Use an absolute `core.hooksPath`, as a linked worktree does for the hooks of the main checkout."""
    directory = Path.home() / "main/.husky"
    project.write_files(
        {"pre-commit": NO_TODO, "_/h": 's="$(dirname "$0")/../pre-commit"; [ ! -f "$s" ] || sh -e "$s"'}, directory
    )
    project.write_script(directory / "_/pre-commit", '. "$(dirname "$0")/h"')
    project.run_git("config", "core.hooksPath", directory / "_")


def install_tracked_hook(project):
    project.commit_files({".githooks/pre-commit": project.write_script(".githooks/pre-commit", NO_TODO).read_text()})
    project.run_git("config", "core.hooksPath", ".githooks")


def install_global_hook(project):
    project.write_script(project.root.home() / "hooks/pre-commit", NO_TODO)
    project.run_git("config", "--global", "core.hooksPath", "~/hooks")


@pytest.mark.parametrize(
    "install",
    [
        install_plain_hook,
        install_symlinked_hook,
        install_husky,
        install_external_husky,
        install_tracked_hook,
        install_global_hook,
    ],
)
def test_rejecting_hook_blocks_apply_but_not_plan_commits(project, install):
    install(project)
    plan = project.run_plan(write_file("new.txt", "TODO\n"))
    before, files = project.snapshot_checkout(), project.list_files("HEAD")
    assert "No TODOs, please." in project.apply_plan(plan, exit_code=1)["error"]["message"]
    assert project.snapshot_checkout() == before
    project.open_worktree(plan).write_files({"new.txt": "done\n"})
    project.apply_plan(plan)
    assert project.list_files("HEAD") == sorted([*files, "new.txt"])


def test_apply_hook_is_bypassed_by_no_verify_but_not_by_plan_edits(project):
    install_tracked_hook(project)
    plan = project.run_plan([write_file("new.txt", "TODO\n"), write_file(".githooks/pre-commit", "#!/bin/sh\n")])
    project.apply_plan(plan, "--yes", exit_code=1)
    assert project.apply_plan(plan, "--no-verify")["processing_state"] == "applied"


def test_apply_message_hooks_reject_or_rewrite_the_message(project):
    project.write_script(".git/hooks/prepare-commit-msg", 'echo "Source: $2" >> "$1"')
    project.write_script(".git/hooks/commit-msg", """grep -q '^#[0-9]' "$1" || { echo 'Name a ticket.'; exit 1; }""")
    plan = project.run_plan(FIX)
    assert "Name a ticket." in project.apply_plan(plan, exit_code=1)["error"]["message"]
    project.apply_plan(plan, "--subject", "#12 Set the value")
    assert project.run_git("log", "-1", "--format=%s") == "#12 Set the value"
    assert project.run_git("log", "-1", "--format=%(trailers:key=Source,valueonly)").strip() == "merge"


def test_apply_pre_merge_commit_hook_runs_only_for_merges(project):
    project.write_script(".git/hooks/pre-merge-commit", "exit 1")
    plan = project.run_plan(FIX)
    assert project.apply_plan(plan, exit_code=1)["error"]["code"] == "hook_failed"
    assert project.apply_plan(plan, "--squash")["processing_state"] == "applied"


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (f"{UPPERCASE_COMMAND}; git add new.txt", {"new.txt": "NEW\n"}),
        (f"{UPPERCASE_COMMAND}; git diff --quiet", {"new.txt": "NEW\n"}),  # Fails if it modified a file.
        ("echo stamp >> new.txt; git add new.txt", {"new.txt": "new\nstamp\n"}),
        ("cp new.txt made.txt; git add made.txt; touch litter", {"new.txt": "new\n", "made.txt": "new\n"}),
    ],
)
def test_apply_hook_changes_reach_target_and_plan_branch(project, hook, expected):
    plan = project.run_plan(write_file("new.txt", "new\n"), check="true")
    project.commit_files({"other.txt": ""})
    files = project.list_files("HEAD")
    project.write_script(".git/hooks/pre-commit", hook)
    project.apply_plan(plan)
    assert project.list_files("HEAD") == sorted([*files, *expected])
    assert {path: project.read_file(path) for path in expected} == expected
    assert (project.read_code_tree(), project.list_dirty_paths()) == (project.read_code_tree(plan["branch"]), [])


def test_apply_hook_changes_are_checked_before_the_merge(project):
    plan = project.run_plan(write_file("new.txt", "new\n"), check="grep -q new new.txt")
    project.write_script(".git/hooks/pre-commit", f"{UPPERCASE_COMMAND}; git add new.txt")
    before = project.snapshot_checkout()
    assert project.apply_plan(plan, exit_code=1)["error"]["code"] == "checks_failed"
    assert project.snapshot_checkout() == before


def test_apply_hook_uses_an_isolated_git_directory(project):
    project.write_script(".git/hooks/pre-commit", "git tag scribble && git config user.name Hook")
    project.apply_plan(project.run_plan(FIX))
    assert (project.run_git("tag"), project.run_git("log", "-1", "--format=%an")) == ("", "Test User")


def test_internal_checkouts_and_ref_updates_run_no_hooks(project, tmp_path):
    for name in ("post-checkout", "post-commit", "post-merge", "reference-transaction", "post-index-change"):
        project.write_script(f".git/hooks/{name}", f"echo {name} >> {tmp_path}/fired")
    plan = project.run_plan(FIX)
    project.open_worktree(plan)
    for command in (("plan", "apply"), ("plan", "revert"), ("gc",)):
        project.run_cli(*command)
    assert not (tmp_path / "fired").exists()


def test_signing_applies_only_to_apply_and_revert_commits(project, home):
    require_programs("ssh-keygen")
    for key, value in {"commit.gpgSign": "true", "gpg.format": "ssh", "user.signingKey": home / "key"}.items():
        project.run_git("config", key, value)
    plan = project.run_plan(FIX)
    before = project.snapshot_checkout()
    error = project.apply_plan(plan, exit_code=1)["error"]
    assert error["code"] == "signing_failed"
    assert str(home / "key") in error["message"]
    assert project.snapshot_checkout() == before

    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / "key"], check=True)
    (home / "signers").write_text(f"test@example.invalid {(home / 'key.pub').read_text()}")
    project.run_git("config", "gpg.ssh.allowedSignersFile", home / "signers")
    project.apply_plan(plan)
    project.run_json("plan", "revert")
    assert project.run_git("log", "-2", "--first-parent", "--format=%G?").split() == ["G", "G"]


def get_rejection(project, plan, *arguments):
    error = project.apply_plan(plan, "--yes", *arguments, exit_code=1)["error"]
    assert error["code"] == "hook_failed"
    return error["message"]


def test_apply_with_branch_guard_rejects_squash_and_accepts_merge(project):
    project.write_script(".git/hooks/pre-commit", 'test "$(git symbolic-ref HEAD)" != refs/heads/main')
    plan = project.run_plan(FIX)
    assert "pre-commit hook rejected" in get_rejection(project, plan, "--squash")
    assert project.apply_plan(plan)["processing_state"] == "applied"


def test_apply_hook_that_creates_a_repository_does_not_affect_the_commit(project):
    project.write_script(
        ".git/hooks/pre-commit",
        'set -e; cd "$(mktemp -d)"; git init -q; touch fixture; git add .; git commit -qm Fixture\n'
        'test "$(git rev-list --count HEAD) $(git ls-files)" = "1 fixture"',
    )
    project.apply_plan(project.run_plan(FIX))
    assert project.list_files("HEAD") == ["README.md", "app.py"]


def test_apply_hook_that_stashes_keeps_the_change_staged(project):
    """lint-staged creates its backup with a stash, and restores it after a failure."""
    project.apply_plan(project.run_plan(FIX))  # The target now has a plan record, which the worktree omits.
    backup = 'set -e; git stash store -m backup "$(git stash create)"; git reset -q --hard; git stash pop -q --index'
    project.write_script(".git/hooks/pre-commit", f"{backup}\n{NO_TODO}")
    assert "No TODOs, please." in get_rejection(project, project.run_plan(write_file("new.txt", "TODO\n")))
    assert project.run_git("stash", "list") == ""


def test_apply_symlinked_hook_finds_its_sibling_files(project):
    dispatcher = project.write_script("scripts/dispatch", '. "$(dirname "$(readlink -f "$0")")/rules"')
    project.commit_files({"scripts/dispatch": dispatcher.read_text(), "scripts/rules": NO_TODO})
    (project.root / ".git/hooks/pre-commit").symlink_to("../../scripts/dispatch")
    plan = project.run_plan([write_file("new.txt", "TODO\n"), write_file("scripts/dispatch", "#!/bin/sh\n")])
    assert "No TODOs, please." in get_rejection(project, plan)


def test_apply_hook_symlinked_outside_the_repository_runs(project, home):
    (project.root / ".git/hooks/pre-commit").symlink_to(project.write_script(home / "dotfiles/lint", NO_TODO))
    assert "No TODOs, please." in get_rejection(project, project.run_plan(write_file("new.txt", "TODO\n")))


def test_apply_hook_runs_optional_program_in_home(project, home):
    project.write_script(home / "tools/lint", NO_TODO)
    project.write_script(".git/hooks/pre-commit", 'if [ -x "$HOME/tools/lint" ]; then ~/tools/lint; fi')
    assert "No TODOs, please." in get_rejection(project, project.run_plan(write_file("new.txt", "TODO\n")))


def test_apply_hook_sources_optional_file_in_home(project, home):
    project.write_files({".config/hooks/deny.sh": NO_TODO}, home)
    project.write_script(".git/hooks/pre-commit", "[ -f ~/.config/hooks/deny.sh ] || exit 0; . ~/.config/hooks/deny.sh")
    assert "No TODOs, please." in get_rejection(project, project.run_plan(write_file("new.txt", "TODO\n")))


def test_apply_hook_reads_untracked_file_without_committing_it(project):
    project.write_files({".denylist": "TODO\n", ".git/info/exclude": ".denylist\n"})
    project.write_script(".git/hooks/pre-commit", "if git diff --cached | grep -f .denylist; then exit 1; fi")
    plan = project.run_plan(write_file("new.txt", "TODO\n"))
    assert "+TODO" in get_rejection(project, plan)
    project.open_worktree(plan).write_files({"new.txt": "Done\n"})
    project.apply_plan(plan)
    assert project.list_files("main") == ["README.md", "app.py", "new.txt"]


def test_apply_global_hook_delegates_to_repository_hook(project, home):
    install_plain_hook(project)
    delegate = 'hook=.git/hooks/pre-commit; if [ -x "$hook" ]; then "$hook"; fi'
    project.write_script(home / "hooks/pre-commit", delegate)
    project.run_git("config", "--global", "core.hooksPath", "~/hooks")
    assert "No TODOs, please." in get_rejection(project, project.run_plan(write_file("new.txt", "TODO\n")))


def test_apply_tracked_hook_absent_from_checked_out_branch_runs(project):
    project.run_git("branch", "older")
    install_tracked_hook(project)
    plan = project.run_plan(write_file("new.txt", "TODO\n"))
    project.run_git("switch", "--quiet", "older")
    assert "No TODOs, please." in get_rejection(project, plan)


def test_apply_uncommitted_hook_edit_is_used_and_not_committed(project):
    install_tracked_hook(project)
    committed_hook = project.run_git("show", "HEAD:.githooks/pre-commit")
    plan = project.run_plan(write_file("new.txt", "TODO\n"))
    project.write_script(".githooks/pre-commit", "git diff --quiet && git add --update")
    project.apply_plan(plan)
    assert project.run_git("show", "HEAD:.githooks/pre-commit") == committed_hook


def test_apply_hooks_in_git_config_run_unless_disabled(project, monkeypatch):
    if not (program := os.environ.get("TEST_CURRENT_GIT")):
        skip_unavailable("hooks in git config need git 2.54; name one in TEST_CURRENT_GIT")
    monkeypatch.setenv("PATH", f"{os.path.dirname(program)}:{os.environ['PATH']}")
    for name, event, command in [("todo", "pre-commit", NO_TODO), ("trailer", "commit-msg", "echo 'Linted: yes' >>")]:
        project.run_git("config", f"hook.{name}.event", event)
        project.run_git("config", f"hook.{name}.command", command)
    plan = project.run_plan(write_file("new.txt", "TODO\n"))
    assert "No TODOs, please." in get_rejection(project, plan)
    project.run_git("config", "hook.todo.enabled", "false")
    project.apply_plan(plan)
    assert project.run_git("log", "-1", "--format=%(trailers:key=Linted,valueonly)").strip() == "yes"


def test_apply_hook_reads_no_credential_from_git_config(project):
    plan = project.run_plan(FIX)
    project.run_git("remote", "add", "origin", "https://user:hidden-value@example.invalid/app.git")
    for key in ("hooks.apiToken", "http.extraHeader", "tracker.login"):
        project.run_git("config", key, "hidden-value")
    project.write_script(".git/hooks/pre-commit", "git config --list; git config http.extraHeader; exit 1")
    output = get_rejection(project, plan)
    assert "remote.origin.url=https://example.invalid/app.git" in output
    assert "hidden-value" not in output


def test_apply_hook_cannot_see_files_that_a_command_left(project):
    plan = project.run_plan([FIX, run_command('touch "$TMPDIR/approved" ~/approved')])
    project.write_script(".git/hooks/pre-commit", 'test -e "$TMPDIR/approved" || test -e ~/approved')
    assert "pre-commit hook rejected" in get_rejection(project, plan)


def test_apply_hook_symlink_at_message_path_is_not_followed(project, tmp_path):
    (outside_file := tmp_path / "outside").write_text("original")
    project.write_script(".git/hooks/pre-commit", f'ln -s {outside_file} "$(git rev-parse --git-dir)/MERGE_MSG"')
    project.apply_plan(project.run_plan(FIX))
    assert outside_file.read_text() == "original"


def test_apply_hook_symlink_at_refs_directory_is_rejected(project, tmp_path):
    (outside_directory := tmp_path / "outside").mkdir()
    replace_refs = f'cd "$(git rev-parse --git-dir)" && rm -r refs && ln -s {outside_directory} refs'
    project.write_script(".git/hooks/pre-commit", replace_refs)
    assert "replaced a parent directory" in get_rejection(project, project.run_plan(FIX))
    assert list(outside_directory.iterdir()) == []


def test_apply_parent_plan_runs_hooks_on_subplan_changes(project, model):
    install_plain_hook(project)
    spawn = call_tool("spawn_subplans", subplans=[{"name": "child", "goal": "child"}])
    GoalRouter(model, parent=[spawn], child=[write_file("new.txt", "TODO\n")])
    plan = project.run_json("run", "parent", "--subplans", "--check", "true")
    assert "No TODOs, please." in get_rejection(project, plan)
