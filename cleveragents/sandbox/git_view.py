"""The git directory that commands see: the repo's history and copies of its refs, without its config."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import pygit2
from pygit2.enums import ObjectType

from cleveragents.core import files
from cleveragents.core.constants import PLANS_DIR
from cleveragents.git.objects import EMPTY_TREE, TREE_MODE, TreeEntry, get_code_tree
from cleveragents.git.repo import Repo

COPIED_CORE_SETTINGS = ("filemode", "ignorecase", "symlinks", "precomposeunicode", "autocrlf", "eol")


def create_view(repo: Repo, view: Path) -> None:
    shutil.rmtree(view, ignore_errors=True)
    for name in ("objects/info", "refs", "info"):
        (view / name).mkdir(parents=True)
    if repo.private_objects:
        shutil.copytree(repo.private_objects, view / "objects", dirs_exist_ok=True)
    config = "[core]\nrepositoryformatversion = 0\n"
    for key in COPIED_CORE_SETTINGS:
        if value := repo.config.get(f"core.{key}"):
            config += f"{key} = {str(value).split()[0]}\n"
    (view / "config").write_text(config)
    namespaces = ("refs/heads", "refs/tags", "refs/remotes")  # Build tools derive versions from tags.
    refs = repo.git.run_command("for-each-ref", "--format=%(objectname) %(refname)", *namespaces)
    (view / "packed-refs").write_bytes(refs.stdout)
    for name in ("shallow", "info/exclude"):
        if (repo.common_dir / name).exists():
            shutil.copyfile(repo.common_dir / name, view / name)


def set_head(repo: Repo, view: Path, commit: str, index_path: Path) -> None:
    """Make `view` show `commit` without its plan records, as a clean checkout with the index at `index_path`."""
    files.write_atomically(view / "HEAD", os.fsencode(f"{_write_code_commit(repo, view, commit)}\n"))
    hide_records(repo, view, repo.objects.get_parents(commit))
    (view / "index").unlink(missing_ok=True)
    # Preserve the mtime: git compares it with each file's to decide which files to read again.
    shutil.copy2(index_path, view / "index")


def hide_records(repo: Repo, view: Path, commits: Iterable[str]) -> None:
    """Make git in `view` read the plans directory of each of `commits` as empty, as it is in a worktree."""
    for commit in commits:
        records = repo.objects.get_entry(repo.objects.get_tree_id(commit), PLANS_DIR)
        if records and records.mode == TREE_MODE and not (ref := view / "refs/replace" / records.id).exists():
            _open_object_database(view).write(ObjectType.TREE, b"")  # recent git requires a stored replacement
            files.write_atomically(ref, f"{EMPTY_TREE}\n".encode())


def _write_code_commit(repo: Repo, view: Path, commit: str) -> str:
    """Return a copy of `commit` that has its code tree. libgit2 and GitPython ignore replacement refs.

    The new objects are stored in `view`, where `git gc` in the repo cannot remove them.
    """
    objects, database = repo.objects, _open_object_database(view)
    original_tree = objects.get_tree_id(commit)
    tree = get_code_tree(objects, original_tree)
    for directory in filter(None, [TreeEntry(TREE_MODE, tree), objects.get_entry(tree, os.path.dirname(PLANS_DIR))]):
        if directory.mode == TREE_MODE and directory.id != EMPTY_TREE:
            database.write(ObjectType.TREE, objects.read_object(directory.id))
    content = objects.read_object(commit).replace(original_tree.encode(), tree.encode(), 1)
    return str(database.write(ObjectType.COMMIT, content))


def _open_object_database(view: Path) -> pygit2.Odb:
    """Return the view's own loose objects, without the alternates that would make a write do nothing."""
    database = pygit2.Odb()
    database.add_backend(pygit2.OdbBackendLoose(str(view / "objects"), 1, False), 1)
    return database
