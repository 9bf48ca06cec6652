"""Read and write blobs, trees and commits without an index or a working tree."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

import pygit2
from pygit2.enums import ObjectType

from cleveragents.core import files
from cleveragents.core.constants import PLANS_DIR
from cleveragents.core.errors import Error
from cleveragents.git.process import Git

FILE_MODE, EXECUTABLE_MODE, SYMLINK_MODE, SUBMODULE_MODE, TREE_MODE = "100644", "100755", "120000", "160000", "40000"
EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
NULL_OBJECT_ID = "0" * 40
FLUSH_THREAD_COUNT = 16  # a file system commits concurrent fsync calls together

# pygit2's TreeBuilder rejects non-UTF-8 names and blobs that a partial clone lacks, so trees are edited as bytes.
TREE_ROW = re.compile(rb"(\d+ ([^\0]+)\0.{20})", re.DOTALL)


class TreeEntry(NamedTuple):
    mode: str
    id: str


class TreeChange(NamedTuple):
    path: str
    old: TreeEntry | None
    new: TreeEntry | None


class ObjectStore:
    def __init__(self, directory: Path, git: Git) -> None:
        self._odb = pygit2.Odb(str(directory))
        self._directory = directory
        self._git = git
        self._unflushed_ids: set[str] = set()
        self._get_rows = lru_cache(maxsize=256)(self._read_rows)
        self.get_tree_id = lru_cache(maxsize=256)(lambda commit: self._read_header(commit, b"tree")[0])

    def read_object(self, object_id: str) -> bytes:
        try:
            return self._odb.read(object_id)[1]
        except KeyError, pygit2.GitError:
            # git fetches an object that a partial clone lacks, and reports any other failure.
            return self._git.run_command("cat-file", self._git("cat-file", "-t", object_id), object_id).stdout

    def write_object(self, data: bytes, object_type: ObjectType = ObjectType.BLOB) -> str:
        try:
            object_id = str(self._odb.write(object_type, data))
            # A power loss can leave an empty object file, which libgit2 treats as already written.
            if self.get_loose_size(object_id) == 0:
                self.remove_loose_object(object_id)
                self._odb.write(object_type, data)
            self._unflushed_ids.add(object_id)
            return object_id
        except pygit2.GitError as error:
            hint = "Check that the disk has free space and that .git is writable, then run the command again."
            raise Error("write_failed", f"Could not write to the repository: {error}", hint) from None

    def get_loose_size(self, object_id: str) -> int | None:
        """Return the size of the loose object file, or None if the object is packed or missing."""
        with suppress(FileNotFoundError):
            return os.stat(self._get_loose_path(object_id)).st_size
        return None

    def remove_loose_object(self, object_id: str) -> None:
        Path(self._get_loose_path(object_id)).unlink(missing_ok=True)

    def flush_objects(self, object_ids: Iterable[str]) -> None:
        """Make the loose objects among `object_ids` durable. git has already flushed packed objects."""
        paths = set()
        for object_id in object_ids:
            size, path = self.get_loose_size(object_id), self._get_loose_path(object_id)
            if size == 0:
                hint = "Nothing was changed. `cleveragents doctor` shows how to repair it."
                raise Error("damaged_state", f"The object file {path} is empty.", hint)
            if size:
                paths |= {path, os.path.dirname(path), str(self._directory)}

        def flush_path(path: str) -> None:
            with suppress(FileNotFoundError):  # `git gc` has packed it
                files.flush_to_disk(path)

        with ThreadPoolExecutor(FLUSH_THREAD_COUNT) as pool:
            list(pool.map(flush_path, paths))

    def flush_new_objects(self) -> None:
        """Make the objects that `write_object` has stored since the last call durable."""
        object_ids, self._unflushed_ids = self._unflushed_ids, set()
        self.flush_objects(list(object_ids))

    def _get_loose_path(self, object_id: str) -> str:
        return f"{self._directory}/{object_id[:2]}/{object_id[2:]}"

    def get_parents(self, commit: str) -> list[str]:
        return self._read_header(commit, b"parent")

    def _read_header(self, commit: str, key: bytes) -> list[str]:
        fields = (line.partition(b" ") for line in self.read_object(commit).partition(b"\n\n")[0].split(b"\n"))
        return [value.decode() for name, _, value in fields if name == key]

    def get_message(self, commit: str) -> str:
        return self.read_object(commit).partition(b"\n\n")[2].decode(errors="replace")

    def write_commit(self, tree: str, parents: Sequence[str], message: str, author: str, committer: str) -> str:
        lines = [f"tree {tree}", *(f"parent {parent}" for parent in parents), f"author {author}"]
        text = "\n".join([*lines, f"committer {committer}", "", message.rstrip("\n"), ""])
        return self.write_object(text.encode(errors="replace"), ObjectType.COMMIT)

    def get_entry(self, tree: str, path: str) -> TreeEntry | None:
        entry = TreeEntry(TREE_MODE, tree)
        for name in os.fsencode(path).split(b"/"):
            if entry.mode != TREE_MODE or not (row := self._get_rows(entry.id).get(name)):
                return None
            entry = _parse_entry(row)
        return entry

    def iter_entries(self, tree: str) -> Iterator[tuple[str, TreeEntry]]:
        return ((os.fsdecode(name), _parse_entry(row)) for name, row in self._get_rows(tree).items())

    def edit_tree(self, tree: str, changes: Mapping[str, TreeEntry | None]) -> str:
        """Return `tree` with each path of `changes` set or, for None, removed. Only their parent trees are read."""
        rows = dict(self._get_rows(tree))
        nested_changes: dict[str, dict[str, TreeEntry | None]] = defaultdict(dict)
        for path, entry in changes.items():
            name, _, subpath = path.partition("/")
            if subpath:
                nested_changes[name][subpath] = entry
            else:
                _set_row(rows, name, entry)
        for name, subtree_changes in nested_changes.items():
            row = rows.get(os.fsencode(name))
            is_directory = row is not None and _parse_entry(row).mode == TREE_MODE
            subtree = self.edit_tree(_parse_entry(row).id if row and is_directory else EMPTY_TREE, subtree_changes)
            if subtree != EMPTY_TREE:
                _set_row(rows, name, TreeEntry(TREE_MODE, subtree))
            elif is_directory:
                _set_row(rows, name, None)
        if rows == self._get_rows(tree):
            return tree
        # git sorts a directory as if its name ended in a slash.
        names = sorted(rows, key=lambda name: name + b"/" if rows[name].startswith((b"4", b"04")) else name)
        return self.write_object(b"".join(rows[name] for name in names), ObjectType.TREE) if rows else EMPTY_TREE

    def diff_trees(self, old_tree: str, new_tree: str, prefix: str = "") -> Iterator[TreeChange]:
        """Yield each file that differs between the trees. A rename is a removal and an addition."""
        if old_tree == new_tree:
            return
        before, after = self._get_rows(old_tree), self._get_rows(new_tree)
        for name in sorted({name for name, _ in before.items() ^ after.items()}):
            path = prefix + os.fsdecode(name)
            sides = [_parse_entry(rows[name]) if name in rows else None for rows in (before, after)]
            old_file, new_file = (side if side and side.mode != TREE_MODE else None for side in sides)
            if old_file or new_file:
                yield TreeChange(path, old_file, new_file)
            old_subtree, new_subtree = (side.id if side and side.mode == TREE_MODE else EMPTY_TREE for side in sides)
            yield from self.diff_trees(old_subtree, new_subtree, path + "/")

    def _read_rows(self, tree: str) -> dict[bytes, bytes]:
        return {} if tree == EMPTY_TREE else {name: row for row, name in TREE_ROW.findall(self.read_object(tree))}


def get_code_tree(objects: ObjectStore, tree: str) -> str:
    """Return `tree` without the plan records, so that writing a record invalidates no verdict."""
    return objects.edit_tree(tree, {PLANS_DIR: None})


def parse_stage_row(row: str) -> tuple[str, int, TreeEntry]:
    """Return the path, stage number and entry of a row in the format of `git ls-files --stage`."""
    metadata, _, path = row.partition("\t")
    mode, object_id, stage = metadata.split()
    return path, int(stage), TreeEntry(mode, object_id)


def _parse_entry(row: bytes) -> TreeEntry:
    return TreeEntry(row[: row.index(b" ")].lstrip(b"0").decode(), row[-20:].hex())


def _set_row(rows: dict[bytes, bytes], name: str, entry: TreeEntry | None) -> None:
    encoded_name = os.fsencode(name)
    if entry:
        rows[encoded_name] = b"%s %s\0%s" % (entry.mode.encode(), encoded_name, bytes.fromhex(entry.id))
    else:
        rows.pop(encoded_name, None)
