"""Recovery of the uncommitted changes that a killed plan left in a pool slot."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from cleveragents.core import files
from cleveragents.core.constants import PLANS_DIR
from cleveragents.core.errors import Error
from cleveragents.git.credentials import find_new_secrets
from cleveragents.git.moves import find_incomplete_moves, list_ignored_since
from cleveragents.git.objects import get_code_tree
from cleveragents.git.repo import Repo
from cleveragents.git.snapshot import capture_snapshot, select_paths
from cleveragents.git.uncommitted import register_included_secrets
from cleveragents.sandbox import pool
from cleveragents.sandbox.slot_git import create_slot_git, list_changed_paths, restore_owner_access


def acquire_clean_slot(repo: Repo) -> pool.PoolSlot:
    """Lock and return a slot with no unsaved changes. Skip unrecoverable slots, which the user must resolve."""
    with ExitStack() as skipped_slots:
        while not try_recover_slot(repo, slot := pool.acquire_slot(repo)):
            skipped_slots.enter_context(slot.lock)
    return slot


def recover_idle_slots(repo: Repo) -> None:
    for slot in pool.iter_idle_slots(repo.state_dir):
        try_recover_slot(repo, slot)
    # If this repo was moved, one of these is its former pool.
    for slot in (slot for state_dir in pool.list_orphaned_state_dirs() for slot in pool.iter_idle_slots(state_dir)):
        with suppress(Error):
            if (marker := _read_marker(slot)) and repo.resolve_commit(marker["commit"]):
                try_recover_slot(repo, slot)


def try_recover_slot(repo: Repo, slot: pool.PoolSlot) -> bool:
    """Return whether `slot` can be reused after a recovery attempt. `doctor` reports the cause of a failure."""
    with suppress(Error, OSError):
        recover_slot(repo, slot)
    return not slot.unsaved_marker.exists()


def recover_slot(repo: Repo, slot: pool.PoolSlot) -> None:
    """Commit the slot's unsaved changes to the ref that `Worktree.mark_unsaved` named."""
    if not (marker := _read_marker(slot)):
        return
    if (slot.path / "tree").is_dir() and repo.resolve_commit(marker["commit"]):
        tree = _capture_changes(repo, slot, marker)
        if tree != repo.objects.get_tree_id(marker["commit"]):
            repo.git("update-ref", marker["ref"], repo.create_commit(tree, [marker["commit"]], marker["message"]))
    slot.unsaved_marker.unlink(missing_ok=True)


def _capture_changes(repo: Repo, slot: pool.PoolSlot, marker: dict[str, Any]) -> str:
    git, objects, tree = create_slot_git(repo, slot), repo.objects, repo.objects.get_tree_id(marker["commit"])
    register_included_secrets(repo.root)
    restore_owner_access(git.cwd)
    for name in ("index.lock", "index"):
        (slot.path / name).unlink(missing_ok=True)
    git("read-tree", get_code_tree(objects, tree))
    changed_paths = {path for path in list_changed_paths(git) if not path.startswith(f"{PLANS_DIR}/")}
    selection = select_paths(git, objects, tree, changed_paths - set(marker["included"]))
    secret_paths = find_new_secrets(objects, tree, git.cwd, selection.included, selection.included)
    ignored_paths = list_ignored_since(git, objects, tree, slot.unsaved_marker.stat().st_mtime)
    paths = [path for path in selection.included if path not in secret_paths]
    selection = replace(selection, included=paths, omitted=selection.omitted | secret_paths | ignored_paths)
    incomplete_moves = find_incomplete_moves(objects, tree, git.cwd, selection)
    for path in secret_paths:
        (git.cwd / path).unlink()
    return capture_snapshot(git, objects, tree, (path for path in paths if path not in incomplete_moves)).tree


def _read_marker(slot: pool.PoolSlot) -> dict[str, Any]:
    return files.read_json(slot.unsaved_marker, {}, "`cleveragents doctor` gives the repair.")
