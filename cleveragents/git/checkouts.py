"""Find the checkout of a branch, and the files or git operations in it that block an update."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from cleveragents.core import files
from cleveragents.core.errors import EXIT_WAITING, Error
from cleveragents.git.objects import SUBMODULE_MODE, TreeChange
from cleveragents.git.process import Git
from cleveragents.git.repo import Repo
from cleveragents.git.snapshot import get_git_status

OPERATION_MARKERS = {
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "rebase-apply": "am",
}


@contextmanager
def lock_checkouts(repo: Repo) -> Iterator[Git]:
    """Prevent other CleverAgents processes from updating a branch, or adding or removing a worktree."""
    with files.wait_for_lock(repo.local_dir / "checkouts.lock") as lock:
        yield replace(repo.git, lock_fds=(lock.fileno(),))


def list_worktrees(repo: Repo) -> dict[Path, str | None]:
    """Return the branch of each registered worktree, by path, even if its directory is missing."""
    branches: dict[Path, str | None] = {}
    for row in repo.git.read_fields("worktree", "list", "--porcelain", "-z"):
        key, _, value = row.partition(" ")
        if key == "worktree":
            branches[path := Path(value)] = None
        elif key == "branch":
            branches[path] = value.removeprefix("refs/heads/")
    return branches


def find_checkout(repo: Repo, branch: str) -> Path | None:
    """Return the checkout of `branch`, or None. This runs on each edit, so it starts git only if a HEAD may match."""
    head_contents = (os.fsencode(f"ref: refs/heads/{branch}\n"), b"ref: refs/heads/.invalid\n")  # reftable's stub
    if not any(_read_file(f"{git_dir}/HEAD") in head_contents for git_dir in _list_git_dirs(repo)):
        return None
    if repo.get_current_branch() == branch:
        return repo.root
    for path, worktree_branch in list_worktrees(repo).items():
        if worktree_branch == branch and (path == repo.common_dir or (path / ".git").exists()):
            # For a submodule, git lists the git directory instead of the checkout.
            output = Git(path)("rev-parse", "--path-format=absolute", "--git-common-dir", "--show-toplevel")
            common_dir, root = (Path(line).resolve() for line in output.split("\n"))
            if common_dir == repo.common_dir:  # a copy of a repo lists the original's worktrees
                return root
    return None


def get_git_dir(checkout: Path) -> Path:
    return Path(Git(checkout)("rev-parse", "--absolute-git-dir"))


def require_no_rebase(repo: Repo, branch: str) -> None:
    """Raise if `branch` is being rebased. A rebase detaches HEAD, and overwrites the branch when it ends."""
    paths = (f"{git_dir}/rebase-{kind}/head-name" for git_dir in _list_git_dirs(repo) for kind in ("merge", "apply"))
    if os.fsencode(f"refs/heads/{branch}\n") in map(_read_file, paths):
        hint = "Finish or abort the rebase, then run the command again."
        raise Error("checkout_in_the_way", f"{branch} is being rebased.", hint, EXIT_WAITING)


def require_no_git_operation(checkout: Path) -> None:
    git_dir = get_git_dir(checkout)
    for marker, command in OPERATION_MARKERS.items():
        if (git_dir / marker).exists():
            hint = f"Finish it, or run `git {command} --abort` there. Then run this command again."
            raise Error("checkout_in_the_way", f"A `git {command}` is in progress in {checkout}.", hint, EXIT_WAITING)


def find_blocking_paths(checkout: Path, changes: Sequence[TreeChange]) -> list[str]:
    """Return the modified, untracked and ignored paths in `checkout` that `changes` would overwrite."""
    removed = {change.path for change in changes if not change.new}
    # On a case-insensitive file system, the new path of a file that is renamed only in case already exists.
    removed_by_case = {path.casefold(): checkout / path for path in removed}
    blocking_paths = get_git_status(Git(checkout), include_untracked=False).keys() & {change.path for change in changes}
    added = {path: new for path, old, new in changes if new and not old}
    for path, new in added.items():
        if not os.path.lexists(f"{checkout}/{path}"):
            continue
        file = checkout / path
        if file.is_dir() and not file.is_symlink():
            contents = (str(item.relative_to(checkout)) for item in file.rglob("*") if not item.is_dir())
            if new.mode != SUBMODULE_MODE and any(item not in removed for item in contents):
                blocking_paths.add(path)
        else:
            old_file = removed_by_case.get(path.casefold())
            if not (old_file and os.path.lexists(old_file) and os.path.samestat(old_file.lstat(), file.lstat())):
                blocking_paths.add(path)
    directories = map(PurePosixPath, {path.rpartition("/")[0] for path in added} - {""})
    for parent in {str(item) for directory in directories for item in (directory, *directory.parents[:-1])}:
        if parent not in removed and ((checkout / parent).is_symlink() or (checkout / parent).is_file()):
            blocking_paths.add(parent)
    return sorted(blocking_paths)


def _list_git_dirs(repo: Repo) -> list[str]:
    linked = f"{repo.common_dir}/worktrees"
    names = os.listdir(linked) if os.path.isdir(linked) else []
    return [str(repo.common_dir), *(f"{linked}/{name}" for name in names)]


def _read_file(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read()
    return b""
