"""The real pre-commit framework, husky and lefthook, under each sandbox."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import require_programs
from support.cli_driver import write_file
from support.fixtures import forked_project  # noqa: F401
from support.sample_projects import CONFINING_BACKENDS, require_backend

BAD_CODE, GOOD_CODE = "breakpoint()\n", "print()\n"
PRE_COMMIT_CONFIG = """\
repos:
- repo: local
  hooks:
  - {id: no-breakpoint, name: no-breakpoint, language: pygrep, entry: 'breakpoint\\(', types: [python]}
"""
LEFTHOOK_CONFIG = """\
pre-commit:
  commands:
    no-breakpoint:
      glob: '*.py'
      run: '! grep -Hn breakpoint {staged_files}'
"""
HUSKY_SCRIPT = "! git diff --cached --name-only -- '*.py' | xargs grep -Hn breakpoint /dev/null\n"
OPERATIONS = {"merge": ["apply"], "squash": ["apply", "--squash"], "publish": ["publish"]}


def run_program(project, *argv):
    require_programs(argv[0])
    subprocess.run(argv, cwd=project.root, check=True, capture_output=True)


def install_pre_commit(project):
    project.commit_files({".pre-commit-config.yaml": PRE_COMMIT_CONFIG})
    run_program(project, "pre-commit", "install", "--allow-missing-config")
    return ".pre-commit-config.yaml"


def install_husky(project):
    project.commit_files({".husky/pre-commit": HUSKY_SCRIPT})
    run_program(project, "husky")
    return ".husky/pre-commit"


def install_lefthook(project):
    project.commit_files({"lefthook.yml": LEFTHOOK_CONFIG})
    run_program(project, "lefthook", "install")
    return "lefthook.yml"


INSTALLERS = [install_pre_commit, install_husky, install_lefthook]


@pytest.fixture(params=CONFINING_BACKENDS)
def backend(request, monkeypatch):
    monkeypatch.setenv("CLEVERAGENTS_SANDBOX_MODE", require_backend(request.param))


def remove_from_path(monkeypatch, program):
    directories = [directory for directory in os.environ["PATH"].split(":") if not Path(directory, program).exists()]
    monkeypatch.setenv("PATH", ":".join(directories))


def get_rejection(project, plan, *arguments):
    error = project.apply_plan(plan, "--yes", *arguments, exit_code=1)["error"]
    assert error["code"] == "hook_failed"
    return error["message"]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("install", INSTALLERS)
def test_hook_manager_rejects_bad_code_and_accepts_good_code(project, backend, tmp_path, install, operation):
    install(project)
    project.run_git("init", "--quiet", "--bare", remote := tmp_path / "remote.git")
    project.run_git("remote", "add", "origin", remote)
    project.run_git("push", "--quiet", "--set-upstream", "origin", "main")
    plan = project.run_plan(write_file("new.py", BAD_CODE))
    state_before = project.snapshot_checkout(), project.run_git("ls-remote", "origin")

    error = project.run_json("plan", *OPERATIONS[operation], exit_code=1)["error"]
    assert error["code"] == "hook_failed"
    assert "new.py:1:breakpoint()" in error["message"]
    assert (project.snapshot_checkout(), project.run_git("ls-remote", "origin")) == state_before

    project.open_worktree(plan).write_files({"new.py": GOOD_CODE})
    project.run_json("plan", *OPERATIONS[operation])
    revision, repository = (plan["branch"], remote) if operation == "publish" else ("main", project.root)
    assert project.run_git("show", f"{revision}:new.py", cwd=repository) == GOOD_CODE.strip()


@pytest.mark.parametrize("content", [None, "{}\n"], ids=["deleted", "emptied"])
@pytest.mark.parametrize("install", INSTALLERS)
def test_apply_plan_that_disables_hook_manager_is_rejected(project, install, content):
    config_path = install(project)
    plan = project.run_plan(write_file("new.py", BAD_CODE))
    project.open_worktree(plan).write_files({config_path: content})
    assert "new.py:1:breakpoint()" in get_rejection(project, plan)


@pytest.mark.parametrize("install", INSTALLERS)
def test_apply_plan_that_edits_hook_config_commits_the_edit(project, install):
    config_path = install(project)
    expected_config = project.read_file(config_path) + "# Edited\n"
    plan = project.run_plan(write_file("new.py", GOOD_CODE))
    project.open_worktree(plan).write_files({config_path: expected_config})
    project.apply_plan(plan, "--yes")
    assert project.read_file(config_path) == expected_config


@pytest.mark.parametrize(("install", "program"), [(install_pre_commit, "pre-commit"), (install_lefthook, "lefthook")])
def test_apply_hook_manager_not_on_path_still_runs(project, backend, monkeypatch, install, program):
    install(project)
    remove_from_path(monkeypatch, program)
    assert "new.py:1:breakpoint()" in get_rejection(project, project.run_plan(write_file("new.py", BAD_CODE)))


def test_apply_lefthook_not_found_is_rejected(project):
    install_lefthook(project)
    # The script of a lefthook that has been uninstalled. Its fallbacks, such as `go tool`, are disabled too.
    script = project.read_file(".git/hooks/pre-commit")
    disabled_script = script.replace("elif ", "elif false && ")
    project.write_files({".git/hooks/pre-commit": disabled_script})
    assert "lefthook was not found" in get_rejection(project, project.run_plan(write_file("new.py", GOOD_CODE)))


def test_apply_ignored_lefthook_local_config_is_used(project):
    project.commit_files({"lefthook.yml": "pre-commit:\n  parallel: false\n", ".gitignore": "lefthook-local.yml\n"})
    project.write_files({"lefthook-local.yml": LEFTHOOK_CONFIG})
    run_program(project, "lefthook", "install")
    assert "new.py:1:breakpoint()" in get_rejection(project, project.run_plan(write_file("new.py", BAD_CODE)))


def test_apply_pre_commit_hook_installed_in_user_store_runs(project, backend, tmp_path):
    project.run_git("init", "--quiet", hook_repository := tmp_path / "hook-repository")
    hook_project = project.with_root(hook_repository)
    manifest = "- {id: lint, name: lint, language: script, entry: lint, types: [python]}\n"
    script = hook_project.write_script("lint", '! grep -Hn breakpoint "$@"').read_text()
    revision = hook_project.commit_files({".pre-commit-hooks.yaml": manifest, "lint": script})
    config = f"repos:\n- repo: {hook_repository}\n  rev: {revision}\n  hooks: [{{id: lint}}]\n"
    project.commit_files({".pre-commit-config.yaml": config})
    run_program(project, "pre-commit", "install", "--install-hooks")
    shutil.rmtree(hook_repository)
    assert "new.py:1:breakpoint()" in get_rejection(project, project.run_plan(write_file("new.py", BAD_CODE)))


def test_apply_skip_variable_skips_pre_commit_hook(project):
    install_pre_commit(project)
    project.apply_plan(project.run_plan(write_file("new.py", BAD_CODE)), env={"SKIP": "no-breakpoint"})
    assert project.read_file("new.py") == BAD_CODE
