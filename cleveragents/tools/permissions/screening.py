"""Screening of changed files before they are committed, regardless of what changed them."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from cleveragents.git.credentials import find_file_labels, find_new_secrets
from cleveragents.git.moves import pair_moves
from cleveragents.git.objects import SUBMODULE_MODE, get_code_tree
from cleveragents.git.process import join_with_nul
from cleveragents.git.repo import Repo
from cleveragents.git.snapshot import find_deleted_files, get_file_entry, is_file
from cleveragents.sandbox.worktree import Worktree

ALLOW_SECRET_COMMAND = "cleveragents config set core.allowed_secrets LABEL"


def find_forbidden_changes(
    worktree: Worktree, paths: list[str], get_denial_reason: Callable[[str], str | None]
) -> dict[str, str]:
    """Return, by path, the reason for each change in `paths` that must be reverted."""
    objects, tree, root = worktree.repo.objects, worktree.tree, worktree.root
    reasons = {path: reason for path in paths if (reason := get_denial_reason(path))}
    reasons |= find_new_secrets(objects, tree, root, [path for path in paths if path not in reasons], paths)
    if reasons:
        for source, destination in pair_moves(objects, tree, root, paths, paths):
            if (source in reasons) != (destination in reasons):
                rejected, counterpart = (source, destination) if source in reasons else (destination, source)
                reasons[counterpart] = f"it is half of a move: {reasons[rejected]}"
    rejected_additions = [path for path in reasons if is_file(root, path) and not get_file_entry(objects, tree, path)]
    if rejected_additions:
        # Its name and content may both have changed, so any deletion that is not another move may be its source.
        moved_paths = {source for source, _ in pair_moves(objects, tree, root, paths, set(paths) - reasons.keys())}
        for path in find_deleted_files(objects, tree, root, paths).keys() - moved_paths - reasons.keys():
            reasons[path] = f"it may be half of a move to {rejected_additions[0]}. Delete it in a call of its own"
    return reasons


def revert_paths(worktree: Worktree, paths: Collection[str]) -> None:
    root = worktree.root
    tree = get_code_tree(worktree.repo.objects, worktree.tree)
    tracked = [path for path in paths if get_file_entry(worktree.repo.objects, tree, path)]
    for path in set(paths) - set(tracked):
        if is_file(root, path):
            (root / path).unlink()
            remove_empty_parents(root, path)
    if tracked:
        worktree.get_git()("checkout-index", "--force", "-z", "--stdin", input=join_with_nul(tracked))


def remove_empty_parents(root: Path, removed_path: str) -> None:
    """Remove the empty parents of `removed_path`. git does not track them, so a later checkout would lack them."""
    with suppress(OSError):
        for directory in Path(removed_path).parents[:-1]:
            (root / directory).rmdir()


def find_committed_secrets(repo: Repo, tree_pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Return the credentials that are added between each pair of trees, as the path of the first file by label."""
    paths_by_label: dict[str, str] = {}
    for old_tree, new_tree in tree_pairs:
        changes = repo.objects.diff_trees(old_tree, new_tree)
        file_changes = [item for item in changes if SUBMODULE_MODE not in (side.mode for side in item[1:] if side)]
        added: dict[str, str] = {}
        for path, _, new in file_changes:
            if new:
                added |= dict.fromkeys(find_file_labels(path, repo.objects.read_object(new.id)), path)
        old_labels: set[str] = set()
        for path, old, _ in file_changes:
            if old and added:
                old_labels.update(find_file_labels(path, repo.objects.read_object(old.id)))
        paths_by_label = {label: path for label, path in added.items() if label not in old_labels} | paths_by_label
    return paths_by_label
