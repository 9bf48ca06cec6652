"""Fast-forward a branch. If it is checked out, the ref, the index and the files are updated atomically."""

import json
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from cleveragents.core import files, signals
from cleveragents.core.constants import BRANCH_PREFIX
from cleveragents.core.errors import EXIT_WAITING, Error
from cleveragents.git import checkouts
from cleveragents.git.objects import SUBMODULE_MODE, TreeEntry
from cleveragents.git.pins import remove_stale_pins
from cleveragents.git.process import Git, create_git_error, get_failure_hint, join_with_nul
from cleveragents.git.repo import RefMovedError, Repo
from cleveragents.git.snapshot import get_file_entry, get_staged_tree, hash_files, open_temporary_index

LOCK_TIMEOUT_SECONDS = 3  # for another git command to release the index lock
BLOCK_BYTES = 512  # a write that is killed, or fills the disk, stops at a multiple of this
# The keys of `carry` in move.json, in the order of the fields of `LocalChanges`.
LOCAL_CHANGES_KEYS = ("paths", "files_before", "files_after", "index_before", "index_after")


@dataclass(frozen=True)
class LocalChanges:
    """Uncommitted changes to preserve in `paths`, which the update also changes, as trees from before and after it."""

    paths: list[str]
    files_before: str
    files_after: str
    index_before: str
    index_after: str


@dataclass(frozen=True)
class BranchUpdate:
    """A fast-forward, saved before the checkout is modified so that the next process can finish or roll it back."""

    branch: str
    old_tip: str
    new_tip: str
    local_changes: LocalChanges | None


def fast_forward_branch(
    repo: Repo, branch: str, old_tip: str, new_tip: str, local_changes: LocalChanges | None = None
) -> None:
    """Update `branch` from `old_tip` to `new_tip`. A failure changes nothing.

    Raise `RefMovedError` if `branch` is no longer at `old_tip`, or `local_changes` is stale.
    """
    objects, is_users_branch = repo.objects, not branch.startswith(BRANCH_PREFIX)
    if is_users_branch:
        # This also fails if an object is missing, so the branch never points at an incomplete commit.
        objects.flush_objects(repo.git("rev-list", "--objects", "--no-object-names", new_tip, f"^{old_tip}").split())
    with checkouts.lock_checkouts(repo) as git:
        checkouts.require_no_rebase(repo, branch)
        if is_users_branch:
            git = git.with_settings("core.fsync=all")
        if not (checkout := checkouts.find_checkout(repo, branch)):
            repo.update_ref(f"refs/heads/{branch}", new_tip, old_tip, is_durable=is_users_branch)
            return
        repo.flush_objects_if_configured()
        git = replace(git, cwd=checkout)
        _reconcile_checkout(repo, git)
        if git("rev-parse", "HEAD", "--symbolic-full-name", "HEAD").split("\n") != [old_tip, f"refs/heads/{branch}"]:
            raise RefMovedError(branch)
        if local_changes and _is_stale(repo, git, local_changes, old_tip):
            raise RefMovedError(branch)
        require_safe_checkout(repo, checkout, objects.get_tree_id(old_tip), objects.get_tree_id(new_tip), local_changes)
        with signals.defer_signals():
            trees = dict(zip(LOCAL_CHANGES_KEYS, astuple(local_changes), strict=True)) if local_changes else None
            fields = {"branch": branch, "old": old_tip, "new": new_tip, "carry": trees}
            files.write_atomically(_get_update_path(repo), json.dumps(fields).encode(), is_durable=True)
            try:
                stderr = _update_checkout(repo, git, BranchUpdate(branch, old_tip, new_tip, local_changes))
            finally:
                _reconcile_checkout(repo, git)
    if not repo.is_ancestor(new_tip, tip := repo.get_branch_tip(branch) or old_tip):
        if tip != old_tip:
            raise RefMovedError(branch)
        message = f"git could not update {checkout}: {stderr}"
        raise Error("checkout_in_the_way", message, f"Nothing was changed. {get_failure_hint(stderr)}", EXIT_WAITING)


def require_safe_checkout(
    repo: Repo, checkout: Path, old_tree: str, new_tree: str, local_changes: LocalChanges | None
) -> None:
    checkouts.require_no_git_operation(checkout)
    local_paths = set(local_changes.paths if local_changes else ())
    changes = [change for change in repo.objects.diff_trees(old_tree, new_tree) if change.path not in local_paths]
    if blocked := checkouts.find_blocking_paths(checkout, changes):
        names = ", ".join(blocked[:20]) + (f" and {len(blocked) - 20} more" if len(blocked) > 20 else "")
        message = f"This would overwrite uncommitted, untracked or ignored files in {checkout}: {names}"
        hint = "Nothing was changed. Commit them or move them away, then run the command again."
        raise Error("checkout_in_the_way", message, hint, EXIT_WAITING)


def recover_repo(repo: Repo) -> str | None:
    """Clean up after killed processes. Return a message with the outcome of an interrupted update, if there was one."""
    message = _recover_update(repo) if _get_update_path(repo).exists() else None
    if not _get_update_path(repo).exists():  # a pending update needs its pinned trees
        remove_stale_pins(repo)
    return message


def _recover_update(repo: Repo) -> str | None:
    with checkouts.lock_checkouts(repo) as git:
        try:
            update = _load_pending_update(repo)
        except Error as error:
            _get_update_path(repo).unlink()
            return f"{error.message} It was removed. {error.hint}"
        if not update:
            return None
        _remove_update_locks(repo, update)
        try:
            _reconcile_checkout(repo, git)
        except Error as error:  # not fatal, since the command may be the `gc` that frees disk space
            return f"{error.message} {error.hint}"
    outcome = "finished" if repo.is_ancestor(update.new_tip, f"refs/heads/{update.branch}") else "undone"
    return f"An interrupted update of {update.branch} was {outcome}."


def remove_stale_locks(lock_paths: Iterable[Path], min_mtime: float = 0, max_mtime: float = float("inf")) -> None:
    """Remove the locks last modified between `min_mtime` and `max_mtime`, unless a running git soon releases them."""
    for lock in lock_paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            mtime = lock.stat().st_mtime
            if min_mtime <= mtime <= max_mtime:
                time.sleep(min(LOCK_TIMEOUT_SECONDS, max(0, mtime + LOCK_TIMEOUT_SECONDS - time.time())))
                if lock.stat().st_mtime == mtime:
                    lock.unlink()


def _remove_update_locks(repo: Repo, update: BranchUpdate) -> None:
    if checkout := checkouts.find_checkout(repo, update.branch):
        git_dir = checkouts.get_git_dir(checkout)
        locked_paths = [git_dir / name for name in ("index", "HEAD", "ORIG_HEAD", "AUTO_MERGE", "reftable/tables.list")]
        shared_names = (f"refs/heads/{update.branch}", "packed-refs", "reftable/tables.list")
        locked_paths += [repo.common_dir / name for name in shared_names]
        start_time = _get_update_path(repo).stat().st_mtime
        remove_stale_locks((Path(f"{path}.lock") for path in locked_paths), start_time, start_time + 60)


def _get_update_path(repo: Repo) -> Path:
    return repo.local_dir / "move.json"


def _load_pending_update(repo: Repo) -> BranchUpdate | None:
    hint = "An apply was interrupted: check `git status` for files that it had already changed."
    if not (fields := files.read_json(_get_update_path(repo), dict[str, Any](), hint)):
        return None
    local_changes = LocalChanges(*(fields["carry"][key] for key in LOCAL_CHANGES_KEYS)) if fields["carry"] else None
    return BranchUpdate(fields["branch"], fields["old"], fields["new"], local_changes)


def _is_stale(repo: Repo, git: Git, local_changes: LocalChanges, head: str) -> bool:
    """Return whether the user has changed the files or the index since `local_changes` was captured."""
    objects, tree = repo.objects, local_changes.files_before
    entries = hash_files(git, objects, tree, local_changes.paths)
    is_edited = any(entry != get_file_entry(objects, tree, path) for path, entry in entries.items())
    return is_edited or get_staged_tree(git, objects, objects.get_tree_id(head)) != local_changes.index_before


def _update_checkout(repo: Repo, git: Git, update: BranchUpdate) -> str:
    if update.local_changes:
        # git does not rewrite a file whose index entry already matches the new commit.
        _stage_paths(git, update.new_tip, update.local_changes.paths)
    # An autostash or the branch's mergeOptions can corrupt a checkout and still exit 0.
    git = git.with_settings(f"branch.{update.branch}.mergeOptions=").with_env(GIT_REFLOG_ACTION="cleveragents")
    options = ("--ff-only", "--no-overwrite-ignore", "--no-autostash", "--no-verify-signatures", "--quiet")
    merged = _run_with_lock_retry(git, "merge", *options, update.new_tip)
    if merged.returncode < 0:
        _remove_update_locks(repo, update)
        return f"it was killed ({signal.strsignal(-merged.returncode)})"
    return merged.stderr.decode(errors="replace").strip()


def _run_with_lock_retry(git: Git, *args: str, input: bytes = b"") -> CompletedProcess[bytes]:
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        result = git.run_command(*args, input=input, ok_codes=None)
        # Some versions of git name the lock file, and others report only the failed write.
        is_locked = b"index.lock" in result.stderr or b"Unable to write index" in result.stderr
        if not result.returncode or not is_locked or time.monotonic() > deadline:
            return result
        time.sleep(0.05)


def _reconcile_checkout(repo: Repo, git: Git) -> None:
    """Make the index and the files match the branch ref, by finishing or rolling back the pending update."""
    if not (update := _load_pending_update(repo)):
        return
    if checkout := checkouts.find_checkout(repo, update.branch):
        git, tip = replace(git, cwd=checkout), repo.get_branch_tip(update.branch) or update.old_tip
        try:
            if repo.is_ancestor(update.new_tip, tip):
                _finish_update(repo, git, update, tip)
            else:
                _roll_back_update(repo, git, update, tip)
        except (Error, OSError) as error:
            message = f"An update of {update.branch} was interrupted, and {checkout} may be partly updated: {error}"
            hint = "Fix the cause (for example, free disk space). The next cleveragents command repairs the checkout."
            raise Error("half_updated", message, hint) from None
    _get_update_path(repo).unlink()


def _finish_update(repo: Repo, git: Git, update: BranchUpdate, tip: str) -> None:
    if local_changes := update.local_changes:
        _rewrite_files(repo, git, local_changes.paths, local_changes.files_before, local_changes.files_after)
        paths = _filter_unchanged_paths(repo, update.new_tip, tip, local_changes.paths)
        _restage_paths(repo, git, paths, repo.objects.get_tree_id(update.new_tip), local_changes.index_after)


def _roll_back_update(repo: Repo, git: Git, update: BranchUpdate, tip: str) -> None:
    old, new = repo.objects.get_tree_id(update.old_tip), repo.objects.get_tree_id(update.new_tip)
    local_paths = set(update.local_changes.paths if update.local_changes else ())
    changed_paths = local_paths.union(change.path for change in repo.objects.diff_trees(old, new))
    paths = _filter_unchanged_paths(repo, update.old_tip, tip, changed_paths)
    status_rows = (row.split(" ", 1) for row in git.read_fields("ls-files", "-t", "-z"))
    sparse_paths = {path for tag, path in status_rows if tag == "S"}  # outside the sparse checkout
    _rewrite_files(repo, git, sorted(set(paths) - local_paths - sparse_paths), new, old)
    _restage_paths(repo, git, paths, new, update.local_changes.index_before if update.local_changes else old)


def _filter_unchanged_paths(repo: Repo, commit: str, tip: str, paths: Iterable[str]) -> list[str]:
    committed = repo.objects.diff_trees(repo.objects.get_tree_id(commit), repo.objects.get_tree_id(tip))
    return sorted(set(paths) - {change.path for change in committed})


def _restage_paths(repo: Repo, git: Git, paths: list[str], source_tree: str, target_tree: str) -> None:
    """Stage `target_tree`'s version of `paths`, except where the user has staged a change to `source_tree`'s."""
    staged_tree = get_staged_tree(git, repo.objects, source_tree)
    user_paths = {change.path for change in repo.objects.diff_trees(source_tree, staged_tree)}
    _stage_paths(git, target_tree, [path for path in paths if path not in user_paths])


def _stage_paths(git: Git, tree: str, paths: list[str]) -> None:
    if paths:
        options = ("--quiet", "--pathspec-from-file=-", "--pathspec-file-nul")
        if (result := _run_with_lock_retry(git, "reset", *options, tree, input=join_with_nul(paths))).returncode:
            raise create_git_error("reset", result.stderr)


def _rewrite_files(repo: Repo, git: Git, paths: list[str], source_tree: str, target_tree: str) -> None:
    """Write `target_tree`'s version of `paths`, except where the user has edited `source_tree`'s version."""
    target_entries = {}
    for path, actual in hash_files(git, repo.objects, source_tree, paths).items():
        source, target = (get_file_entry(repo.objects, tree, path) for tree in (source_tree, target_tree))
        versions = [entry for entry in (source, target) if entry]
        if actual == target or any(entry.mode == SUBMODULE_MODE for entry in versions):
            continue
        # git removes a file and then writes the new one, so a kill can leave it missing or truncated.
        if not actual or actual == source or _is_truncated(repo, git.cwd / path, actual, versions):
            target_entries[path] = target
    for deleted_file in (git.cwd / path for path, entry in target_entries.items() if not entry):
        deleted_file.unlink(missing_ok=True)
        with suppress(OSError):
            os.removedirs(deleted_file.parent)
    with open_temporary_index(git, target_entries) as index_git:
        index_git("checkout-index", "--force", "--all")


def _is_truncated(repo: Repo, file: Path, actual_entry: TreeEntry, versions: list[TreeEntry]) -> bool:
    """Return whether `file` is a block-aligned prefix of one of `versions`, which a manual edit rarely produces."""
    prefix = repo.objects.read_object(actual_entry.id)
    is_aligned = file.lstat().st_size % BLOCK_BYTES == 0
    return is_aligned and any(repo.objects.read_object(entry.id).startswith(prefix) for entry in versions)
