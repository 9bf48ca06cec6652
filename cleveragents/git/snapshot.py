"""Write the files of a checkout to a tree, without modifying its index."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import pygit2

from cleveragents.git.objects import NULL_OBJECT_ID, TREE_MODE, ObjectStore, TreeEntry, parse_stage_row
from cleveragents.git.process import Git, join_with_nul

MAX_NEW_FILES = 5000
MAX_BLOB_BYTES = 50 * 2**20
DEPENDENCY_DIRECTORIES = {"node_modules", ".venv", "venv"}


@dataclass(frozen=True)
class Snapshot:
    tree: str
    omitted: dict[str, str]  # path: reason
    lost_paths: list[str] = field(default_factory=list)  # the keys of `omitted` that are work, not build artifacts


@dataclass(frozen=True)
class PathSelection:
    included: list[str]  # the changed paths that belong in a commit
    omitted: dict[str, str]  # path: reason
    oversized: list[str]  # the keys of `omitted` that exceed a size or count limit


def format_index_info(entries: Mapping[str, TreeEntry | None]) -> bytes:
    """Return `entries` as input for `git update-index -z --index-info`."""
    rows = ((entry or TreeEntry("0", NULL_OBJECT_ID), path) for path, entry in entries.items())
    return join_with_nul(f"{entry.mode} {entry.id}\t{path}" for entry, path in rows)


@contextmanager
def open_temporary_index(git: Git, entries: Mapping[str, TreeEntry | None]) -> Iterator[Git]:
    """Yield `git` with an index of only `entries`, so that its cost does not depend on the size of the repo."""
    with tempfile.TemporaryDirectory(prefix="cleveragents-") as directory:
        index_git = git.with_index(Path(directory, "index"))
        if present := {path: entry for path, entry in entries.items() if entry}:
            index_git("update-index", "-z", "--index-info", input=format_index_info(present))
        yield index_git


def get_file_entry(objects: ObjectStore, tree: str, path: str) -> TreeEntry | None:
    return entry if (entry := objects.get_entry(tree, path)) and entry.mode != TREE_MODE else None


def is_file(root: Path, path: str) -> bool:
    """Return whether `path` is a file or a symlink. Like git, do not follow a symlinked parent directory."""
    if not (os.path.isfile(f"{root}/{path}") or os.path.islink(f"{root}/{path}")):
        return False
    while path := path.rpartition("/")[0]:
        if os.path.islink(f"{root}/{path}"):
            return False
    return True


def find_deleted_files(objects: ObjectStore, tree: str, root: Path, paths: Iterable[str]) -> dict[str, TreeEntry]:
    """Return the entries of the files among `paths` that `tree` has and the directory `root` lacks."""
    return {path: entry for path in paths if not is_file(root, path) and (entry := get_file_entry(objects, tree, path))}


def hash_content(root: Path, path: str) -> str:
    """Return the blob id of a file's or a link's raw content, without storing it."""
    file = root / path
    return str(pygit2.hash(os.fsencode(os.readlink(file)) if file.is_symlink() else file.read_bytes()))


def hash_files(git: Git, objects: ObjectStore, tree: str, paths: Iterable[str]) -> dict[str, TreeEntry | None]:
    """Store `paths` as `git add` would over `tree`, with filters and EOL conversion. A missing file maps to None."""
    entries: dict[str, TreeEntry | None] = dict.fromkeys(paths)
    if present := [path for path in entries if is_file(git.cwd, path)]:
        with open_temporary_index(git, {path: get_file_entry(objects, tree, path) for path in present}) as index_git:
            index_git("update-index", "--add", "--replace", "-z", "--stdin", input=join_with_nul(present))
            for path, _, entry in map(parse_stage_row, index_git.read_fields("ls-files", "--stage", "-z")):
                entries[path] = entry
    return entries


def get_git_status(
    git: Git, include_untracked: bool = True, pathspecs: Iterable[str] = (), require_access: bool = False
) -> dict[str, str]:
    """Return the two-letter status of each path that differs between HEAD, the index and the working tree.

    git only warns of a path that it cannot read. With `require_access`, that raises PermissionError.
    """
    untracked_option = "--untracked-files=all" if include_untracked else "--untracked-files=no"
    options = ("--porcelain", "-z", "--no-renames", "--ignore-submodules=all", untracked_option)
    result = git.run_command("status", *options, "--", *pathspecs)
    if require_access and b"Permission denied" in result.stderr:
        raise PermissionError(result.stderr.decode(errors="replace").strip())
    return {row[3:]: row[:2] for row in os.fsdecode(result.stdout).split("\0")[:-1]}


def select_paths(git: Git, objects: ObjectStore, tree: str, paths: Iterable[str]) -> PathSelection:
    """Select the changed paths that belong in a commit. A file that was only moved counts toward no limit."""
    candidates: list[str] = []
    omitted: dict[str, str] = {}
    new_paths_by_directory: dict[str, list[str]] = defaultdict(list)
    group_by_parent: dict[str, str] = {}
    for path in paths:
        if path.endswith("/"):
            omitted[path] = "a nested git repository"
        elif objects.get_entry(tree, path):
            candidates.append(path)
        else:
            parent = path.rpartition("/")[0]
            if parent not in group_by_parent:
                group_by_parent[parent] = _find_topmost_new_directory(objects, tree, parent)
            new_paths_by_directory[group_by_parent[parent]].append(path)
    deleted_ids = {entry.id for entry in find_deleted_files(objects, tree, git.cwd, candidates).values()}

    def is_moved(path: str) -> bool:
        return bool(deleted_ids) and is_file(git.cwd, path) and hash_content(git.cwd, path) in deleted_ids

    oversized: dict[str, str] = {}
    remaining_count = MAX_NEW_FILES
    for directory, additions in sorted(new_paths_by_directory.items(), key=lambda item: len(item[1])):
        added_count = len(additions)
        if added_count > remaining_count:
            added_count -= sum(map(is_moved, additions))
        is_virtualenv = (git.cwd / directory / "pyvenv.cfg").exists()
        if (is_virtualenv or os.path.basename(directory) == "node_modules") and not objects.get_entry(tree, directory):
            omitted[f"{directory}/"] = "installed dependencies"
        elif added_count > remaining_count:
            oversized[f"{directory}/"] = f"{added_count:,} new files, where one step may add {MAX_NEW_FILES:,}"
        else:
            remaining_count -= added_count
            candidates += additions
    for path in (path for path in candidates if is_file(git.cwd, path)):
        if _is_escaping_link(git.cwd, path):
            omitted[path] = "a link that leads out of the worktree"
        elif (reason := _explain_excess_size(git, objects, tree, path)) and not is_moved(path):
            oversized[path] = reason
    omitted |= oversized
    return PathSelection([path for path in candidates if path not in omitted], omitted, list(oversized))


def get_staged_tree(git: Git, objects: ObjectStore, head_tree: str) -> str:
    """Return the index as a tree. An unmerged path has its entry from `head_tree`, the tree of HEAD."""
    options = ("--cached", "-z", "--no-renames", "--ita-invisible-in-index", "--ignore-submodules=none")
    rows = git.read_fields("diff-index", *options, head_tree)
    entries: dict[str, TreeEntry | None] = {}
    for row, path in zip(rows[::2], rows[1::2], strict=True):
        _, mode, _, object_id, status = row.split()
        if status != "U":
            entries[path] = None if status == "D" else TreeEntry(mode, object_id)
    return objects.edit_tree(head_tree, entries)


def capture_snapshot(git: Git, objects: ObjectStore, tree: str, paths: Iterable[str]) -> Snapshot:
    """Return `tree` with the current content of `paths`, except those that `select_paths` omits."""
    selection = select_paths(git, objects, tree, paths)
    entries = hash_files(git, objects, tree, selection.included)
    return Snapshot(objects.edit_tree(tree, entries), selection.omitted, selection.oversized)


def _find_topmost_new_directory(objects: ObjectStore, tree: str, directory: str) -> str:
    ancestors = [str(path) for path in reversed(PurePosixPath(directory, "x").parents)][1:]
    return next((path for path in ancestors if not objects.get_entry(tree, path)), directory or ".")


def _is_escaping_link(root: Path, path: str) -> bool:
    if not os.path.islink(link := f"{root}/{path}"):
        return False
    return os.path.isabs(os.readlink(link)) or not Path(os.path.realpath(link)).is_relative_to(root)


def _explain_excess_size(git: Git, objects: ObjectStore, tree: str, path: str) -> str | None:
    size = os.lstat(f"{git.cwd}/{path}").st_size
    if size > MAX_BLOB_BYTES and git.read_fields("check-attr", "-z", "filter", "--", path)[2] != "lfs":
        old = get_file_entry(objects, tree, path)
        if not old or int(git("cat-file", "-s", old.id)) <= MAX_BLOB_BYTES:
            return f"{size / 2**20:,.0f} MiB, where a file outside LFS may have {MAX_BLOB_BYTES // 2**20} MiB"
    return None
