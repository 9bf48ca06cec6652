"""Tracking which files of a worktree may have changed, and capturing the permitted changes as a tree."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cleveragents.git.moves import find_incomplete_moves, list_ignored_since
from cleveragents.git.snapshot import find_deleted_files, select_paths
from cleveragents.sandbox.worktree import Worktree
from cleveragents.tools.permissions import screening


class CapturedTree(NamedTuple):
    tree: str
    omitted: dict[str, str]  # reasons by path, for files that stay in the worktree but are not in `tree`
    reverted: dict[str, str]  # reasons by path, for changes that were not permitted


@dataclass
class ChangeTracker:
    """File tools name the paths that they modify. After a command, the worktree must be scanned."""

    worktree: Worktree
    is_provisioned_path: Callable[[str], bool]
    get_denial_reason: Callable[[str, bool], str | None]  # takes a path, and whether a command changed it
    modified_paths: set[str] = field(default_factory=set)  # by file tools, since the last capture
    is_dirty: bool = False  # the worktree may have files that its commit lacks
    _needs_scan: bool = False
    _is_scan_partial: bool = False
    _should_commit: bool = True
    _command_start_time: float = 0
    _reported_paths: set[str] = field(default_factory=set)

    def expect_command(self, should_commit: bool) -> None:
        if not self._needs_scan:
            self._command_start_time = time.time()
        self._needs_scan = self.is_dirty = True
        self._should_commit = should_commit

    def mark_clean(self) -> None:
        self.is_dirty = self._needs_scan = self._is_scan_partial = False

    def has_pending_changes(self, quick_scan: bool) -> bool:
        """A quick scan can miss a change, so a full scan is pending after one."""
        return self._needs_scan or bool(self.modified_paths) or (self._is_scan_partial and not quick_scan)

    def capture_tree(self, allow_new_files: bool, quick_scan: bool) -> CapturedTree:
        """Revert the pending changes that are not permitted, and write the others as a tree."""
        worktree, objects = self.worktree, self.worktree.repo.objects
        paths, by_command = sorted(self.modified_paths), self._needs_scan or not self.modified_paths
        self._needs_scan, self.modified_paths = False, set()
        omitted: dict[str, str] = {}
        if by_command:
            self._is_scan_partial = quick_scan
            changed_paths = worktree.list_changed_paths(quick_scan)
            paths = [path for path in changed_paths if not self.is_provisioned_path(path.rstrip("/"))]
            new_paths = [path for path in paths if not allow_new_files and not objects.get_entry(worktree.tree, path)]
            selection = select_paths(worktree.get_git(), objects, worktree.tree, set(paths).difference(new_paths))
            paths, omitted = sorted(selection.included), selection.omitted
        reverted: dict[str, str] = {}
        if find_deleted_files(objects, worktree.tree, worktree.root, paths):
            if by_command:
                ignored = list_ignored_since(worktree.get_git(), objects, worktree.tree, self._command_start_time)
                ignored |= dict.fromkeys(new_paths, "a check may not add files")
                selection = replace(selection, omitted=ignored | omitted)
            else:
                selection = worktree.screen_paths(paths)
            reverted = find_incomplete_moves(objects, worktree.tree, worktree.root, selection, self._reported_paths)

        def get_denial_reason(path: str) -> str | None:
            if by_command and not self._should_commit:
                return "this step is read-only"
            return self.get_denial_reason(path, by_command)

        if reverted := reverted | screening.find_forbidden_changes(worktree, paths, get_denial_reason):
            screening.revert_paths(worktree, reverted)
        permitted = [path for path in paths if path not in reverted]
        snapshot = worktree.capture_changed_paths(permitted) if by_command else worktree.capture_paths(permitted)
        self.is_dirty |= bool(snapshot.omitted or reverted) or len(paths) > 1
        # An omitted file is reported once. A submodule is restored after each change, so each change is reported.
        self._reported_paths -= {f"{submodule.path}/" for submodule in worktree.submodules}
        excluded = self._reported_paths | reverted.keys()
        omitted = {path: reason for path, reason in (omitted | snapshot.omitted).items() if path not in excluded}
        self._reported_paths |= omitted.keys()
        return CapturedTree(snapshot.tree, omitted, reverted)
