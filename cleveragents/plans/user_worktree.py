"""The user worktree of a plan: an ordinary git worktree that is named after the plan and never reused."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from cleveragents.core import files, signals
from cleveragents.core.errors import Error
from cleveragents.git.checkouts import OPERATION_MARKERS, find_checkout, get_git_dir, list_worktrees, lock_checkouts
from cleveragents.git.process import Git
from cleveragents.git.repo import RefMovedError, Repo, format_commit_message
from cleveragents.git.snapshot import Snapshot
from cleveragents.git.uncommitted import snapshot_manual_edits
from cleveragents.sandbox import pool
lazy from cleveragents.core.constants import BRANCH_PREFIX
lazy from cleveragents.plans.plan import Plan

# Relative paths would add an extension to the user's git config, and break when the repo is moved.
WORKTREE_GIT_SETTINGS = ("core.sparseCheckout=false", "worktree.useRelativePaths=false")
# Exists in the git directory while a conflict is being written or removed: the files are not a resolution then.
UPDATE_MARKER_NAME = "cleveragents-in-flux"


def is_user_worktree(checkout: Path) -> bool:
    return checkout.parent.name == "worktrees" and checkout.is_relative_to(files.get_state_dir())


def find_user_worktree(plan: Plan) -> Path | None:
    checkout = find_checkout(plan.repo, plan.branch)
    return checkout if checkout and is_user_worktree(checkout) else None


def list_switched_worktrees(repo: Repo) -> list[Path]:
    """Return the user worktrees that are no longer on their plan's branch. Their content belongs to the user."""
    switched = (path for path, branch in list_worktrees(repo).items() if branch != BRANCH_PREFIX + path.name)
    return [path for path in switched if is_user_worktree(path) and path.exists()]


def ensure_user_worktree(plan: Plan) -> Path:
    """Return the checkout of the plan's branch, creating a user worktree if there is none."""
    repo = plan.repo
    with lock_checkouts(repo) as git:
        if plan.head and (checkout := find_checkout(repo, plan.branch)):
            return checkout
        path = repo.claim_state_dir() / "worktrees" / plan.name
        for registered in list_worktrees(repo):
            if is_user_worktree(registered) and registered.name == plan.name and not registered.exists():
                git("worktree", "remove", "--force", "--force", str(registered))  # its directory was deleted manually
        if path.exists() and any(path.iterdir()):
            hint = f"Move the directory away, or if it is still a worktree, run `git switch {plan.branch}` there."
            raise Error("worktree_moved", f"{path} is no longer on the plan's branch.", hint)
        git = replace(git, settings=git.settings + WORKTREE_GIT_SETTINGS)
        git("worktree", "add", "--quiet", str(path), plan.branch)
    return path


def is_merging(worktree_path: Path) -> bool:
    git_dir = get_git_dir(worktree_path)
    return any((git_dir / marker).exists() for marker in OPERATION_MARKERS)


def snapshot_worktree(plan: Plan, worktree_path: Path) -> Snapshot:
    return snapshot_manual_edits(Git(worktree_path), plan.repo.objects, plan.repo.objects.get_tree_id(plan.head))


def is_resolving_conflict(plan: Plan, worktree_path: Path) -> bool:
    """Return whether the worktree contains the plan's conflicted merge, which the next apply commits."""
    git_dir = get_git_dir(worktree_path)
    has_merge = (git_dir / "MERGE_HEAD").exists() and not (git_dir / UPDATE_MARKER_NAME).exists()
    return bool(plan.record.conflict) and has_merge


def commit_edits(plan: Plan) -> Snapshot | None:
    """Commit the edits in the user worktree to the plan. Return their snapshot, or None if there are none."""
    if not plan.tip or not (worktree_path := find_user_worktree(plan)) or is_merging(worktree_path):
        return None
    with lock_checkouts(plan.repo):  # in a worktree that is still being created, all files appear deleted
        snapshot = snapshot_worktree(plan, worktree_path)
    if snapshot.tree == plan.repo.objects.get_tree_id(plan.head):
        return None
    message = format_commit_message("Keep the edits made by hand", {"Plan": plan.record.id, "Actor": "person"})
    advance_to_commit(plan, worktree_path, plan.repo.create_commit(snapshot.tree, [plan.head], message))
    return snapshot


def advance_to_commit(plan: Plan, worktree_path: Path, commit: str) -> None:
    """Move the branch to `commit`, whose tree must match the files in `worktree_path`."""
    with signals.defer_signals():
        # Update the index first: after a crash, a stale index would undo the commit.
        Git(worktree_path)("read-tree", "--reset", commit)
        try:
            plan.repo.update_ref(f"refs/heads/{plan.branch}", commit, plan.head)
        except RefMovedError:
            raise Error("branch_moved", f"{plan.branch} has just been changed.", "Run the command again.") from None
        plan.tip = commit
        Git(worktree_path)("reset", "--quiet")


def repair_worktree_links(repo: Repo) -> None:
    """Repair the user worktrees' links after the repo was moved or copied, or `git worktree add` was killed."""
    for registration in (path.parent for path in (repo.common_dir / "worktrees").glob("*/gitdir")):
        link = Path(_read_line(registration / "gitdir"))
        if not is_user_worktree(link.parent):
            continue
        link_target = link.parent / _read_line(link).removeprefix("gitdir: ")
        if not link_target.exists() and link.is_file():
            files.write_atomically(link, b"gitdir: " + bytes(registration) + b"\n")
        elif link.is_file() and link_target.resolve() != registration.resolve():
            shutil.rmtree(registration, ignore_errors=True)  # this repo is a copy, and the worktree is the original's
            continue
        if _read_line(registration / "locked") == "initializing":
            with lock_checkouts(repo):
                if _read_line(registration / "locked") == "initializing":
                    pool.delete_directory(link.parent)
                    shutil.rmtree(registration)


def _read_line(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).removesuffix("\n")
    except OSError:
        return ""
