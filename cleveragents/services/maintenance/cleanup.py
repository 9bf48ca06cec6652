"""`gc` and `uninstall`. Data is deleted only if it can be recreated or is reachable from another ref."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from cleveragents.core import files
from cleveragents.core.constants import SHORT_ID_LENGTH
from cleveragents.core.errors import Error, PlanCommand, PlanRunningError
from cleveragents.git.checkouts import find_checkout, get_git_dir, list_worktrees, lock_checkouts
from cleveragents.git.process import Git
from cleveragents.git.repo import RESCUE_REF_PREFIX, RefMovedError, Repo, format_commit_message
from cleveragents.git.snapshot import capture_snapshot
from cleveragents.plans import user_worktree
from cleveragents.plans.plan import Plan, is_plan_locked
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.sandbox import pool
from cleveragents.sandbox.recovery import recover_idle_slots, try_recover_slot
from cleveragents.services.pull_requests.withdrawal import find_remote_copies
from cleveragents.services.triggers import install

MAX_FOREGROUND_DELETE_BYTES = 2**24
BUILD_ARTIFACT_PATTERN = re.compile(
    r"(^|/)(node_modules|\.?venv|__pycache__|\.\w+_cache|target|build|dist|[^/]*\.egg-info)/|\.pyc$"
)


@dataclass
class GarbageCollector:
    repo: Repo
    dry_run: bool
    removed: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    rescue_refs: list[str] = field(default_factory=list)

    def build_report(self) -> dict[str, Any]:
        items = {"removed": self.removed, "kept": self.skipped, "rescued": self.rescue_refs}
        return {"dry_run": self.dry_run, "freed_bytes": sum(item["bytes"] for item in self.removed), **items}

    def remove_item(self, kind: str, name: object, action: Callable[[], object], size_bytes: int = 0) -> None:
        if not self.dry_run:
            action()
        self.removed.append({"kind": kind, "name": str(name), "bytes": size_bytes})

    def remove_directory(self, kind: str, directory: Path) -> None:
        if directory.exists():
            self.remove_item(kind, directory, lambda: pool.delete_directory(directory), _measure_disk_usage(directory))

    def remove_slot(self, slot: pool.PoolSlot) -> None:
        """Delete `slot`, in the background if it is large, because that can take minutes."""
        if slot.path.exists():
            size_bytes = _measure_disk_usage(slot.path)
            delete = pool.discard_directory if size_bytes > MAX_FOREGROUND_DELETE_BYTES else pool.delete_directory
            self.remove_item("pool slot", slot.path, partial(delete, slot.path), size_bytes)

    def record_skipped(self, name: str, reason: str) -> None:
        self.skipped.append({"name": name, "why": reason})

    def create_rescue_ref(self, plan: Plan, commit: str, label: str) -> None:
        if not self.dry_run:
            self.rescue_refs.append(plan.create_rescue_ref(commit, label))

    def remove_worktree(self, plan: Plan, force: bool) -> bool:
        """Remove the user worktree of `plan` if that is safe. Return whether the plan now has none."""
        for switched_path in user_worktree.list_switched_worktrees(self.repo):
            if switched_path.name == plan.name:
                self.record_skipped(plan.name, f"{switched_path} is being rebased, or was switched to something else")
                return False
        if not (path := user_worktree.find_user_worktree(plan)):
            return True
        tree, omitted_paths = _snapshot_worktree(plan, path)
        is_changed = tree != self.repo.objects.get_tree_id(plan.head) or user_worktree.is_merging(path)
        if omitted_paths:
            reason = f"{path} has files that cannot be saved in git: {', '.join(omitted_paths)}"
        elif (get_git_dir(path) / "modules").exists():
            reason = f"{path} has its own clones of submodules; remove it with `git worktree remove --force`"
        elif is_changed and not force:
            reason = f"{path} has edits made by hand"
        elif self.repo.root == path:
            reason = "you are in its worktree"
        else:
            if is_changed:
                message = format_commit_message("The plan's worktree, as it was left", {"Plan": plan.record.id})
                self.create_rescue_ref(plan, self.repo.create_commit(tree, [plan.head], message), "worktree")
            self.remove_item("worktree", path, partial(self._unregister_worktree, path), _measure_disk_usage(path))
            return True
        self.record_skipped(plan.name, reason)
        return False

    def prune_missing_worktrees(self) -> None:
        for path in list_worktrees(self.repo):
            if user_worktree.is_user_worktree(path) and not path.exists():
                self.remove_item("worktree", path, partial(self._unregister_worktree, path))

    def remove_idle_slots(self) -> bool:
        """Remove the idle pool slots. Return whether no slot remains."""
        slot_count = len(list((self.repo.state_dir / "pool").glob("*/")))
        for slot in pool.iter_idle_slots(self.repo.state_dir):
            if self.dry_run or try_recover_slot(self.repo, slot):
                self.remove_slot(slot)
                slot_count -= 1
            else:
                reason = "its uncommitted changes cannot be recovered; see `cleveragents doctor`"
                self.record_skipped(str(slot.path), reason)
        return slot_count <= 0

    def empty_trash(self) -> None:
        for directory in (files.get_state_dir() / "trash").glob("*"):
            self.remove_directory("trash", directory)

    def _unregister_worktree(self, path: Path) -> None:
        with lock_checkouts(self.repo) as git:
            git("worktree", "remove", "--force", "--force", str(path))


def collect_garbage(
    repo: Repo, names: list[str], dry_run: bool, force: bool, max_journal_age_seconds: float
) -> dict[str, Any]:
    collector, store = GarbageCollector(repo, dry_run), PlanStore(repo)
    collector.prune_missing_worktrees()
    for plan in [store.find_plan(name) for name in names] or store.list_plans(include_merged=False):
        if lock := files.acquire_lock(plan.local_dir / "lock", timeout=0.1):
            try:
                with lock:
                    _collect_plan(collector, PlanStore(repo), plan.name, force)
            except Error as error:  # one damaged plan does not stop the others
                if names:
                    raise
                collector.record_skipped(plan.name, error.message)
        else:
            collector.record_skipped(plan.name, "it is running")
    for name, load_error in store.load_errors.items():
        collector.record_skipped(name, load_error.message)
    if names:
        return collector.build_report()
    collector.empty_trash()
    store = PlanStore(repo)
    open_names = [*(plan.name for plan in store.list_open_plans()), *store.load_errors]
    open_ids = {name[-SHORT_ID_LENGTH:].upper() for name in open_names}
    for directory in sorted((repo.local_dir / "plans").glob("*/")):
        last_used = max(path.stat().st_mtime for path in (directory, *directory.glob("journal.jsonl")))
        is_expired = time.time() - last_used >= max_journal_age_seconds
        if directory.name[-SHORT_ID_LENGTH:] not in open_ids and is_expired and not is_plan_locked(directory):
            collector.remove_directory("journal", directory)
    # An open plan may need the packages that its agent installed.
    if collector.remove_idle_slots() and not open_ids:
        collector.remove_directory("cache", repo.state_dir / "cache")
        collector.remove_directory("cache", repo.local_dir / "cache")
    if not dry_run:
        recover_idle_slots(repo)
    for state_dir in pool.list_orphaned_state_dirs():
        # The repo may only have moved, so keep the changes that the user or a killed command left.
        for slot in pool.iter_idle_slots(state_dir):
            if not slot.unsaved_marker.exists():
                collector.remove_slot(slot)
        collector.remove_directory("cache", state_dir / "cache")
    return collector.build_report()


def _collect_plan(collector: GarbageCollector, store: PlanStore, name: str, force: bool) -> None:
    repo = collector.repo
    if name not in store.local_names:
        return
    plan = store.load_plan(name)
    plan.tip = repo.get_branch_tip(plan.branch)  # clean up the local branch, even if a remote's is ahead
    is_merged = plan.state == "applied" or plan.record.reverted
    target_plan = None if plan.record.parent else store.find_target_plan(plan.record.target)
    if plan.is_open and not force:
        collector.record_skipped(name, "it is not merged")
    elif is_merged and target_plan and target_plan.is_open and not force:
        collector.record_skipped(name, f"it is merged only into plan {target_plan.name}, which is open")
    elif not collector.remove_worktree(plan, force):
        return
    elif not is_merged and not force:
        collector.record_skipped(name, "it was cancelled, and is not merged")
    elif (checkout := find_checkout(repo, plan.branch)) and not user_worktree.is_user_worktree(checkout):
        collector.record_skipped(name, f"its branch is checked out in {checkout}")
    elif not is_merged and not collector.dry_run and (problem := _withdraw_plan(plan)):
        collector.record_skipped(name, problem)
    else:
        containing_commit = store.find_containing_commit(plan)
        if not containing_commit or not repo.is_ancestor(plan.head, containing_commit):
            collector.create_rescue_ref(plan, plan.head, "branch")
        delete_branch = partial(repo.update_ref, f"refs/heads/{plan.branch}", None, plan.tip)
        try:
            collector.remove_item("branch", plan.branch, delete_branch)
        except RefMovedError:
            collector.record_skipped(name, "its branch has just got a new commit")


def _withdraw_plan(plan: Plan) -> str | None:
    """Remove the plan from each remote's queue. Return the error message if that fails."""
    try:
        for copy in find_remote_copies(plan):
            if copy.was_queued:
                copy.withdraw_plan("cancelled", "Removed with `gc --force`.")
    except Error as error:
        return error.message
    return None


def list_unmerged_work(repo: Repo) -> list[dict[str, Any]]:
    """Return each item of unmerged work, and whether `uninstall` would lose it."""
    store, preserved, lost = PlanStore(repo), [], []
    for plan in store.list_plans(include_merged=False):
        if plan.state != "applied" and not plan.record.reverted:
            preserved.append((plan.branch, f"a plan that is {plan.state}; its branch stays"))
        path = user_worktree.find_user_worktree(plan)
        if path and _snapshot_worktree(plan, path)[0] != repo.objects.get_tree_id(plan.head):
            preserved.append((str(path), "edits made by hand; this worktree stays"))
    for path in user_worktree.list_switched_worktrees(repo):
        preserved.append((str(path), "not on its plan's branch; this worktree stays"))
    preserved += [(name, "a plan that cannot be read; its branch stays") for name in store.load_errors]
    for ref, commit in repo.list_refs(RESCUE_REF_PREFIX).items():
        if repo.git("rev-list", "-1", commit, "--not", "--branches", "--tags", "--remotes"):
            lost.append((ref, f"commit {commit[:12]}, which is on no branch"))
    for marker_path in (repo.state_dir / "pool").glob("*/unsaved.json"):
        lost.append((str(marker_path.parent / "tree"), "what an interrupted command left"))
    for journal_path in (repo.local_dir / "sessions").glob("*/journal.jsonl"):
        lost.append((journal_path.parent.name, "a chat session; `session export` saves it"))
    items = [{"name": name, "what": description, "lost": False} for name, description in preserved]
    return items + [{"name": name, "what": description, "lost": True} for name, description in lost]


def uninstall_from_repo(repo: Repo, dry_run: bool) -> dict[str, Any]:
    """Remove the hooks, worktrees, private refs and local state. Keep the branches and the merged plan files."""
    collector = GarbageCollector(repo, dry_run)
    if any(is_plan_locked(directory) for directory in (repo.local_dir / "plans").glob("*/")) and not dry_run:
        hint = t"Stop it with {PlanCommand('pause', plan_id='')}, then uninstall."
        raise PlanRunningError("A plan is running.", hint)
    collector.prune_missing_worktrees()
    for plan in PlanStore(repo).list_plans(include_merged=False):
        collector.remove_worktree(plan, force=False)
    if hooks := install.list_removable_hooks(repo):
        collector.remove_item("hooks", ", ".join(path.name for path in hooks), partial(install.uninstall_hooks, repo))
    for ref, commit in repo.list_refs("refs/cleveragents/").items():
        collector.remove_item("rescue ref", ref, partial(repo.update_ref, ref, None, commit))
    collector.remove_directory("journals", repo.local_dir)
    for name, kind in {"pool": "pool", "cache": "cache", "trusted": "trust record", "owner": "marker"}.items():
        collector.remove_directory(kind, repo.state_dir / name)
    collector.empty_trash()
    if not dry_run:
        for directory in (repo.state_dir / "worktrees", repo.state_dir):
            with suppress(OSError):
                directory.rmdir()
    return collector.build_report()


def _snapshot_worktree(plan: Plan, worktree_path: Path) -> tuple[str, list[str]]:
    """Return a tree of the worktree, with ignored files except build artifacts, and the paths that it had to omit."""
    git, snapshot = Git(worktree_path), user_worktree.snapshot_worktree(plan, worktree_path)
    ignored_paths = git.read_fields("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    extra_paths = (path for path in ignored_paths if not BUILD_ARTIFACT_PATTERN.search(path))
    full_snapshot = capture_snapshot(git, plan.repo.objects, snapshot.tree, extra_paths)
    omitted_paths = snapshot.omitted | full_snapshot.omitted
    return full_snapshot.tree, [path for path in omitted_paths if not BUILD_ARTIFACT_PATTERN.search(path)]


def _measure_disk_usage(directory: Path) -> int:
    size_bytes = 0
    with suppress(OSError):  # another process may be deleting the trash
        size_bytes += directory.lstat().st_blocks * 512
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                size_bytes += os.lstat(f"{parent}/{name}").st_blocks * 512
    return size_bytes
