"""A scenario's repo, created in a temporary directory."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cleveragents.git.objects import EXECUTABLE_MODE, FILE_MODE, TreeEntry
from cleveragents.git.process import Git
from cleveragents.git.repo import Repo
from cleveragents.sandbox import pool
from cleveragents.services.evals.scenario import FileContents, RepoFixture

GIT_CONFIG = {
    "user.name": "Eval",
    "user.email": "eval@example.invalid",
    "commit.gpgSign": "false",
    "core.hooksPath": os.devnull,
    "core.autocrlf": "false",
}


@contextmanager
def create_fixture_repo(fixture: RepoFixture, scenario_directory: Path) -> Iterator[Repo]:
    directory = Path(tempfile.mkdtemp(prefix="cleveragents-eval-")).resolve()
    original_state_home = os.environ.get("XDG_STATE_HOME", "")
    os.environ["XDG_STATE_HOME"] = str(directory / "state")
    try:
        root = directory / "repo"
        if fixture.folder:
            ignore = shutil.ignore_patterns(".git", "__pycache__")
            shutil.copytree(scenario_directory / fixture.folder, root, symlinks=True, ignore=ignore)
        root.mkdir(exist_ok=True)
        git = Git(root)
        git("init", "--quiet", "--initial-branch=main", "--object-format=sha1", "--template=")
        for key, value in GIT_CONFIG.items():
            git("config", key, value)
        git("add", "--all")
        repo = Repo(root)
        commit = repo.create_commit(overlay_files(repo, git("write-tree"), fixture.files), [], "First commit\n")
        git("update-ref", "HEAD", commit)
        git("read-tree", "--reset", "-u", commit)
        for name, changes in fixture.branches.items():
            tree = overlay_files(repo, repo.objects.get_tree_id(commit), changes)
            git("branch", "--", name, repo.create_commit(tree, [commit], f"Work on {name}\n"))
        yield repo
    finally:
        os.environ["XDG_STATE_HOME"] = original_state_home  # empty is equivalent to unset
        pool.delete_directory(directory)


def overlay_files(repo: Repo, tree: str, files: FileContents) -> str:
    """Return `tree` with `files` applied. This writes only git objects, so a symlink cannot redirect a write."""
    entries: dict[str, TreeEntry | None] = dict.fromkeys(files)
    for path, text in files.items():
        if text is not None:
            mode = EXECUTABLE_MODE if text.startswith("#!") else FILE_MODE
            entries[path] = TreeEntry(mode, repo.objects.write_object(text.encode(errors="replace")))
    return repo.objects.edit_tree(tree, entries)
