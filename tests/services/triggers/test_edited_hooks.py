"""`hooks install` and `hooks uninstall` on an installed hook that the user has edited."""

import subprocess

import pytest
from support.fixtures import subprocess_project  # noqa: F401

# The counter ends a recursion, so that a regression fails instead of hanging.
USER_LINES = f'# {"Team policy. " * 20}\necho user >> "$LOG"\n[ "$(wc -l < "$LOG")" -lt 9 ] || exit 1\n'
SHELL_HOOK = '#!/bin/sh\necho original >> "$LOG"\n'
PYTHON_HOOK = "#!/usr/bin/env python3\nimport os\nopen(os.environ['LOG'], 'a').write('original\\n')\n"


@pytest.fixture
def hook(project):
    (path := project.root / ".git/hooks/pre-commit").parent.mkdir(exist_ok=True)
    return path


@pytest.fixture
def commit_and_read_log(project, tmp_path, monkeypatch):
    monkeypatch.setenv("LOG", str(log := tmp_path / "log"))

    def create_commit():
        log.write_text("")
        project.run_git("commit", "--allow-empty", "--message", "Run the hook")
        return log.read_text().split()

    return create_commit


def write_executable(path, content):
    path.write_text(content)
    path.chmod(0o755)


def insert_lines(path, index, text):
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([*lines[:index], text, *lines[index:]]))


@pytest.mark.parametrize(("index", "original"), [(0, SHELL_HOOK), (1, SHELL_HOOK), (1, PYTHON_HOOK), (3, None)])
def test_reinstall_and_uninstall_keep_added_lines(project, hook, commit_and_read_log, index, original):
    if original:
        write_executable(hook, original)
    expected = ["user", "original"] if original else ["user"]
    project.run_cli("hooks", "install")
    insert_lines(hook, index, USER_LINES)
    project.run_cli("hooks", "install")
    assert commit_and_read_log() == expected
    project.run_cli("hooks", "uninstall")
    assert commit_and_read_log() == expected
    assert "cleveragents" not in hook.read_text()
    project.run_cli("hooks", "install")
    assert commit_and_read_log() == expected


def test_reinstall_keeps_appended_lines_that_run_only_on_success(project, hook, commit_and_read_log):
    write_executable(hook, SHELL_HOOK + 'exit "${STATUS:-0}"\n')
    project.run_cli("hooks", "install")
    hook.write_text(hook.read_text() + USER_LINES)
    project.run_cli("hooks", "install")
    assert commit_and_read_log() == ["original", "user"]
    assert subprocess.run(["env", "STATUS=7", hook], cwd=project.root).returncode == 7


@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_replace_modified_managed_section_saves_a_backup(project, hook, command):
    project.run_cli("hooks", "install")
    insert_lines(hook, 10, "echo inside\n")
    edited = hook.read_text()
    assert "pre-commit.backup.1" in project.run_cli("hooks", command).stderr
    assert hook.with_name("pre-commit.backup.1").read_text() == edited


def test_install_repairs_hook_that_chains_itself(project, hook, commit_and_read_log):
    project.run_cli("hooks", "install")
    write_executable(hook.with_name("pre-commit.chained.1"), SHELL_HOOK)
    write_executable(chained := hook.with_name("pre-commit.chained"), hook.read_text())
    insert_lines(chained, 1, USER_LINES)
    project.run_cli("hooks", "install")
    assert commit_and_read_log() == ["user", "original"]


def test_reinstall_keeps_mode_and_symlink(project, hook, tmp_path):
    project.run_cli("hooks", "install")
    target = hook.rename(tmp_path / "shared-hook")
    target.chmod(0o700)
    hook.symlink_to(target)
    project.run_cli("hooks", "install")
    assert hook.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o700
