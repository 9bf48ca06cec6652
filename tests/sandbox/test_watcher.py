"""A scan of only the paths that the watcher reports must match a scan of the whole worktree."""

import subprocess
import sys

import pytest
from support.cli_driver import run_command
from support.fixtures import subprocess_project  # noqa: F401

from cleveragents.git.repo import Repo
from cleveragents.git.snapshot import get_git_status
from cleveragents.sandbox import watcher
from cleveragents.sandbox.worktree import Worktree

MMAP_WRITE_SCRIPT = "import mmap, os; mmap.mmap(os.open('src/a.py', os.O_RDWR), 0)[:1] = b'x'"
COMMANDS = [
    ["echo x >> src/a.py", "true", "touch app.py", "chmod +x src/deep/b.py", "rm app.py"],
    ["sed -i s/a/b/ src/a.py", f'{sys.executable} -c "{MMAP_WRITE_SCRIPT}"'],
    ["mkdir -p new/er", "echo x > new/er/file", "mv new old", "echo y >> old/er/file", "rm -r old"],
    ["mv src lib; ln -s lib src", "echo x >> src/deep/b.py", "rm src; echo x > src", "rm src; mv lib src"],
    ["mkdir -p out/in; touch out/in/file", "mv out/in shown", "touch shown/more", ": > .gitignore", "touch out/late"],
    ["echo x >> build/kept.txt", "touch build/ignored", "git init -q src/inner", "touch src/inner/file"],
    ["ln src/a.py twin", "echo x >> twin", "touch ':(glob)*' -- -x \"$(printf 'a\\n\\377')\""],
    ["seq 20000 | xargs touch; echo x >> src/a.py", "rm [0-9]*"],
    ["cp -r . ../copy; cd ..; mv tree was; mv copy tree", "echo x >> src/a.py"],
]


@pytest.fixture
def worktree(project):
    project.commit_files({"src/a.py": "a\n", "src/deep/b.py": "b\n", "build/kept.txt": "kept\n"})
    project.commit_files({".gitignore": "out/\nbuild/\n"})
    worktree = Worktree(Repo(project.root), project.run_git("rev-parse", "HEAD"))
    worktree.list_changed_paths(use_watcher=True)
    yield worktree
    worktree.close()


def assert_watcher_matches_status(worktree, commands, should_commit):
    for command in commands:
        subprocess.run(command, shell=True, cwd=worktree.root, check=True)
        changed_paths = worktree.list_changed_paths(use_watcher=True)
        expected = [path for path, codes in get_git_status(worktree.get_git()).items() if codes[1] != " "]
        assert changed_paths == expected, command
        if should_commit:
            tree = worktree.capture_changed_paths(changed_paths).tree
            worktree.commit = worktree.repo.create_commit(tree, [worktree.commit], "Step")
            assert worktree.get_git()("write-tree") == worktree.tree


@pytest.mark.parametrize("should_commit", [True, False])
@pytest.mark.parametrize("commands", COMMANDS)
def test_list_changed_paths_with_watcher_matches_full_scan(worktree, commands, should_commit):
    assert_watcher_matches_status(worktree, commands, should_commit)


def test_list_changed_paths_over_directory_limit_scans_all_files(worktree, monkeypatch):
    monkeypatch.setattr(watcher, "MAX_WATCHED_DIRECTORIES", 4)
    assert_watcher_matches_status(
        worktree, ["mkdir -p a/b/c", "touch a/b/c/file", "echo x >> app.py"], should_commit=True
    )


@pytest.mark.skipif(sys.platform != "linux", reason="inotify requires Linux")
def test_poll_changed_paths_returns_only_watched_changes(tmp_path):
    for name in ("seen", "unseen"):
        (tmp_path / name).mkdir()
    inotify_watcher = watcher.InotifyWatcher(tmp_path, lambda directory: directory == "seen")
    assert (inotify_watcher.poll_changed_paths(), inotify_watcher.poll_changed_paths()) == (None, set())
    for name in ("seen", "unseen"):
        (tmp_path / name / "file").touch()
    assert (inotify_watcher.poll_changed_paths(), inotify_watcher.poll_changed_paths()) == ({"seen/file"}, set())
    inotify_watcher.close()


def test_report_after_write_missed_by_watcher_commits_it(project):
    plan = project.run_plan(
        run_command("true"), run_command("ln app.py twin; echo hidden >> twin; rm twin"), run_command("touch other")
    )
    assert project.read_blob(plan, "app.py").endswith(b"hidden\n")
