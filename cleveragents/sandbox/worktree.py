"""The code tree of a commit, checked out in a pool slot. Plan records are in neither its files nor its index.

A slot is not a git worktree: it is a directory and an index, managed with plumbing commands. It therefore never appears
in `git worktree list`, locks no branch, and cannot leave the user's repo partially modified.
"""

import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cached_property
from pathlib import Path

from cleveragents.core import files
from cleveragents.core.constants import PLANS_DIR
from cleveragents.core.errors import Error
from cleveragents.git import snapshot
from cleveragents.git.objects import EXECUTABLE_MODE, FILE_MODE, TreeEntry, get_code_tree
from cleveragents.git.process import Coprocess, Git, get_failure_hint
from cleveragents.git.repo import Repo
from cleveragents.git.snapshot import PathSelection, Snapshot, get_file_entry, is_file
from cleveragents.git.uncommitted import register_included_secrets
from cleveragents.sandbox import pool, submodules
from cleveragents.sandbox.layout import SandboxLayout
from cleveragents.sandbox.recovery import acquire_clean_slot
from cleveragents.sandbox.slot_git import create_slot_git, list_changed_paths, restore_owner_access
lazy from cleveragents.sandbox.watcher import InotifyWatcher

MAX_IN_PROCESS_CAPTURE_PATHS = 10  # Above this, one git process stores the files faster.
MAX_STATUS_PATHSPECS = 200  # Above this, a full `git status` is as fast.
FILTER_ATTRIBUTES = ("filter", "ident", "working-tree-encoding")


class CheckoutError(Error):
    def __init__(self, stderr: str) -> None:
        message = f"The plan's worktree could not be checked out: {stderr}"
        super().__init__("checkout_failed", message, get_failure_hint(stderr))


class Worktree:
    def __init__(self, repo: Repo, commit: str) -> None:
        """Start checking out `commit` in the background. Methods that need the files wait for it."""
        self.repo = repo
        self.commit = commit
        self.slot = acquire_clean_slot(repo.shared_repo)
        self.layout = SandboxLayout(repo.root, repo.common_dir, self.slot.path, repo.state_dir / "cache")
        self.index_path = self.slot.path / "index"
        self.included_paths: set[str] = set()  # Copied from the user's checkout, and never committed.
        self.submodules: list[submodules.Submodule] = []
        self._git = create_slot_git(repo, self.slot)
        self._indexed_commit = commit  # Can lag behind `commit`, because file tools commit without the index.
        self._changed_paths: list[str] = []  # The result of the last scan.
        no_index = self._git.with_env(GIT_INDEX_FILE=str(self.slot.path / "no-index"), GIT_LITERAL_PATHSPECS="0")
        self._check_attr = Coprocess(no_index, "check-attr", "--stdin", "-z", *FILTER_ATTRIBUTES)
        self._check_ignore = Coprocess(no_index, "check-ignore", "--stdin", "-z", "--verbose", "--non-matching")
        self._checkout_future = ThreadPoolExecutor(1).submit(copy_context().run, self._run_initial_checkout, commit)

    @property
    def root(self) -> Path:
        self.wait_for_checkout()
        return self.layout.worktree

    @property
    def tree(self) -> str:
        return self.repo.objects.get_tree_id(self.commit)

    def wait_for_checkout(self) -> None:
        """Block until the initial checkout ends. Raise CheckoutError if it failed."""
        self._checkout_future.result()

    def get_git(self) -> Git:
        """Return the `Git` of this worktree, after updating its index to `commit`."""
        self.wait_for_checkout()
        if self._indexed_commit != self.commit:
            changes = self.repo.objects.diff_trees(self.repo.objects.get_tree_id(self._indexed_commit), self.tree)
            entries = {path: entry for path, _, entry in changes if not path.startswith(f"{PLANS_DIR}/")}
            if entries:
                self._git("update-index", "-z", "--index-info", input=snapshot.format_index_info(entries))
            self._indexed_commit = self.commit
        return self._git

    def reset_to_commit(self, commit: str) -> None:
        """Check out `commit` and remove all other files."""
        self.wait_for_checkout()
        self._check_out_commit(commit)
        self.commit = self._indexed_commit = commit

    def screen_paths(self, paths: Iterable[str]) -> PathSelection:
        """Select the `paths` that belong in a commit. Unlike the output of `git status`, they may be ignored files."""
        objects, tree, paths = self.repo.objects, self.tree, list(paths)
        if any(os.path.basename(path) in (".gitattributes", ".gitignore") for path in paths):
            self._close_coprocesses()
        ignored = set()
        for path in [path for path in paths if not get_file_entry(objects, tree, path)]:
            if path in self.included_paths or (is_file(self.root, path) and self._is_ignored(path)):
                ignored.add(path)
        selection = snapshot.select_paths(self._git, objects, tree, (path for path in paths if path not in ignored))
        selection.omitted.update({path: "ignored by git" for path in sorted(ignored) if is_file(self.root, path)})
        return selection

    def capture_paths(self, paths: Iterable[str]) -> Snapshot:
        """Return a snapshot with the changes to `paths` only. The cost is independent of the repo's size."""
        objects, tree, selection = self.repo.objects, self.tree, self.screen_paths(paths)
        entries = {path: self._hash_unfiltered_file(path) for path in selection.included}
        entries |= snapshot.hash_files(self._git, objects, tree, (path for path in entries if not entries[path]))
        return Snapshot(objects.edit_tree(tree, entries), selection.omitted, selection.oversized)

    def list_changed_paths(self, use_watcher: bool = False) -> list[str]:
        """Return the paths that commands changed. With `use_watcher`, scan only where inotify reported events."""
        self._close_coprocesses()
        git, touched = self.get_git(), self._watcher.poll_changed_paths() if use_watcher else None
        has_inner_repo = any(path.endswith("/") for path in self._changed_paths)  # A pathspec cannot match one.
        if touched is None or has_inner_repo or len(touched) + len(self._changed_paths) > MAX_STATUS_PATHSPECS:
            self._changed_paths = list_changed_paths(git)
        elif touched or self._changed_paths:
            self._changed_paths = list_changed_paths(git, touched.union(self._changed_paths))
        return [path for path in self._changed_paths if path not in self.included_paths]

    def capture_changed_paths(self, paths: Iterable[str]) -> Snapshot:
        """Like `capture_paths`, for `paths` from `list_changed_paths`. Also restore modified submodules."""
        paths = list(paths)
        if len(paths) <= MAX_IN_PROCESS_CAPTURE_PATHS:
            result = self.capture_paths(paths)
        else:
            result = snapshot.capture_snapshot(self._git, self.repo.objects, self.tree, paths)
        for submodule in self.submodules:
            if submodule.is_changed():
                for any_submodule in self.submodules:
                    any_submodule.restore_files()
                result.omitted[f"{submodule.path}/"] = "a submodule, which a plan cannot change; it was restored"
        return result

    def mark_unsaved(self, ref: str, message: str) -> None:
        """Make the slot's next user commit its changes to `ref` if this process dies before `mark_saved`."""
        marker = {"commit": self.commit, "ref": ref, "message": message, "included": sorted(self.included_paths)}
        files.write_atomically(self.slot.unsaved_marker, json.dumps(marker).encode())

    def mark_saved(self) -> None:
        self.slot.unsaved_marker.unlink(missing_ok=True)

    def close(self) -> None:
        self._close_coprocesses()
        if "_watcher" in self.__dict__:
            self._watcher.close()
        if self._checkout_future.done():
            self.slot.release_lock()
        else:
            self._checkout_future.add_done_callback(lambda _: self.slot.release_lock())

    @cached_property
    def _watcher(self) -> InotifyWatcher:
        return InotifyWatcher(self.root, self._should_watch)

    def _should_watch(self, path: str) -> bool:
        return bool(self.repo.objects.get_entry(self.tree, path)) or not self._is_ignored(path)

    def _run_initial_checkout(self, commit: str) -> None:
        was_used = self.index_path.exists()
        try:
            self._check_out_commit(commit)
        except Error, OSError:
            pool.discard_directory(self.slot.path)
            if not was_used:
                raise
            self._check_out_commit(commit)  # Retry, since the previous plan may have corrupted the slot.

    def _check_out_commit(self, commit: str) -> None:
        self._close_coprocesses()
        if not (was_used := self.index_path.exists()):
            pool.discard_directory(self.layout.worktree)
        self.layout.worktree.mkdir(parents=True, exist_ok=True)
        self.index_path.with_suffix(".lock").unlink(missing_ok=True)
        if was_used:
            if self.layout.git_view.exists():  # A command has run in this slot.
                restore_owner_access(self.layout.worktree)
            self._remove_nested_repos()
            self._git("clean", "-ffdxq")  # First, because an untracked .gitattributes would affect the checkout.
        tree = get_code_tree(self.repo.objects, self.repo.objects.get_tree_id(commit))
        result = self._git.run_command("read-tree", "--reset", "-u", tree, ok_codes=None)
        # A filter that is not marked as required can fail while git exits 0.
        if result.returncode or b"error: " in result.stderr:
            self.index_path.unlink(missing_ok=True)
            raise CheckoutError(result.stderr.decode(errors="replace").strip())
        if b"unable to rmdir" in result.stderr:  # The directory of a former submodule.
            self._git("clean", "-ffdxq")
        self.submodules = list(submodules.populate_submodules(self._git, self.repo.root, self.slot.path / "submodules"))
        self._copy_included_files()

    def _remove_nested_repos(self) -> None:
        """Remove each `.git` in a directory that has tracked files, since `git clean` skips those."""
        directories = {path.rpartition("/")[0] for path in self._git.read_fields("ls-files", "-z")} - {""}
        while directories:
            for parent in (f"{self.layout.worktree}/{directory}" for directory in directories):
                if os.path.lexists(f"{parent}/.git") and os.path.realpath(parent) == parent:
                    pool.discard_directory(Path(parent, ".git"))
            directories = {directory.rpartition("/")[0] for directory in directories} - {""}

    def _copy_included_files(self) -> None:
        self.included_paths = set()
        for path in register_included_secrets(self.repo.root):
            copy = self.layout.worktree / path
            if not os.path.lexists(copy) and os.path.realpath(copy) == str(copy) and (self.repo.root / path).is_file():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.repo.root / path, copy)
                self.included_paths.add(path)

    def _hash_unfiltered_file(self, path: str) -> TreeEntry | None:
        """Store the file at `path` and return its entry, or None if git must hash it (to apply a filter, say)."""
        file_path = self.root / path
        if file_path.is_symlink() or not is_file(self.root, path):
            return None
        response = self._check_attr.send_request(os.fsencode(f"./{path}\0"), response_count=3 * len(FILTER_ATTRIBUTES))
        attribute_values = set(response[2::3])  # The fields of each attribute are: path, name, value.
        if attribute_values - {"unspecified", "unset"} or b"\r" in (content := file_path.read_bytes()):
            return None
        old_entry = get_file_entry(self.repo.objects, self.tree, path)
        if self.repo.is_config_enabled("core.filemode", default=True):
            mode = EXECUTABLE_MODE if file_path.stat().st_mode & stat.S_IXUSR else FILE_MODE
        else:
            mode = old_entry.mode if old_entry else FILE_MODE
        return TreeEntry(mode, self.repo.objects.write_object(content))

    def _is_ignored(self, path: str) -> bool:
        pattern = self._check_ignore.send_request(os.fsencode(f"./{path}\0"), response_count=4)[2]
        return bool(pattern) and not pattern.startswith("!")

    def _close_coprocesses(self) -> None:
        """Force a restart, because a git process reads attribute and ignore files only once."""
        self._check_attr.close()
        self._check_ignore.close()


_prefetched_worktrees: dict[Repo, Worktree] = {}


@contextmanager
def prefetch_checkout(repo: Repo, commit: str) -> Iterator[None]:
    """Check out `commit` and load git's settings in the background, while the block creates a plan."""
    _prefetched_worktrees[repo] = Worktree(repo, commit)
    ThreadPoolExecutor(1).submit(lambda: (repo.require_recent_git(), repo.identities, repo.config))
    try:
        yield
    finally:
        if unused_worktree := _prefetched_worktrees.pop(repo, None):
            unused_worktree.close()


def open_worktree(repo: Repo, commit: str) -> Worktree:
    """Return the worktree from `prefetch_checkout` if `commit` has the same code tree, or else a new one."""
    if prefetched := _prefetched_worktrees.pop(repo, None):
        objects = repo.objects
        if get_code_tree(objects, prefetched.tree) == get_code_tree(objects, objects.get_tree_id(commit)):
            prefetched.commit = commit
            return prefetched
        prefetched.close()
    return Worktree(repo, commit)
