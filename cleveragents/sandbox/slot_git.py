"""Git operations on the files of a pool slot."""

import os
import subprocess
from collections.abc import Collection
from pathlib import Path

from cleveragents.git.process import Git
from cleveragents.git.repo import Repo
from cleveragents.git.snapshot import get_git_status, is_file
from cleveragents.sandbox import pool

SLOT_GIT_SETTINGS = "core.sparseCheckout=false", "core.untrackedCache=true", "core.safecrlf=false", "checkout.workers=0"
# A directory must be repaired before `find` can enter it, so those are not batched.
RESTORE_ACCESS_EXPRESSION = (
    *("-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", ";", "-o"),
    *("-type", "f", "!", "-perm", "-600", "-exec", "chmod", "u+rw", "{}", "+"),
)


def create_slot_git(repo: Repo, slot: pool.PoolSlot) -> Git:
    """Return a `Git` for `slot`. GIT_DIR is pinned, so no file that a command writes can make git run code."""
    root = slot.path / "tree"
    environment = {**repo.git.env, "GIT_DIR": str(repo.git_dir), "GIT_WORK_TREE": str(root)}
    git = Git(root, environment, lock_fds=(slot.lock.fileno(),))
    return git.with_index(slot.path / "index").with_settings(*SLOT_GIT_SETTINGS)


def list_changed_paths(git: Git, pathspecs: Collection[str] = ()) -> list[str]:
    """Return the paths that differ from the slot's index. First restore any permissions that a command removed."""
    try:
        paths = _read_status(git, pathspecs, require_access=True)
        if all(_is_readable(git.cwd, path) for path in paths):
            return paths
    except PermissionError:
        pass
    restore_owner_access(git.cwd)
    return _read_status(git, (), require_access=False)


def restore_owner_access(root: Path) -> None:
    """Make everything in `root` readable and writable by its owner, as in a new checkout."""
    subprocess.run(["find", root, *RESTORE_ACCESS_EXPRESSION], stdin=subprocess.DEVNULL, capture_output=True)


def _read_status(git: Git, pathspecs: Collection[str], require_access: bool) -> list[str]:
    # Preload threads and updates of the slot's private index are worthwhile only in a full scan.
    git = git.with_settings("core.preloadIndex=false") if pathspecs else git.with_env(GIT_OPTIONAL_LOCKS="1")
    status_by_path = get_git_status(git, pathspecs=pathspecs, require_access=require_access)
    # The first status letter compares the index with the user's HEAD, which is irrelevant here.
    return [path for path, status in status_by_path.items() if status[1] != " "]


def _is_readable(root: Path, path: str) -> bool:
    return os.path.islink(root / path) or os.access(root / path, os.R_OK) or not is_file(root, path)
