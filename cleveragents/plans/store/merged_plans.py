"""Index the plans whose branch is deleted and whose record is in HEAD."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from sys import intern
from typing import NamedTuple

from cleveragents.core import cache
from cleveragents.core.constants import PLAN_NAME_PATTERN, PLANS_DIR, SHORT_ID_LENGTH, get_short_id
from cleveragents.core.errors import Error
from cleveragents.git.objects import EMPTY_TREE, EXECUTABLE_MODE, FILE_MODE, TREE_MODE, TREE_ROW, TreeEntry
from cleveragents.git.repo import Repo
from cleveragents.plans.record import get_index_path
from cleveragents.plans.store.reader import RecordReader

PLAN_NAME_REGEX = re.compile(PLAN_NAME_PATTERN)
RECORD_ID_PATTERN = re.compile(rb"^id: ['\"]?([0-9A-Z]{26})\b", re.MULTILINE)
ACTION_PATTERN = re.compile(rb"\naction: ([\w/@.:+-]+)\r?\n")
ACTOR_PATTERN = re.compile(rb"\nexecution_actor: ([\w/@.:+-]+)\r?\n")
PARENT_PATTERN = re.compile(rb"\nparent: ['\"]?[0-9A-Z]{26}")


class RecordHeader(NamedTuple):
    """The fields that can be extracted from a record without parsing its YAML."""

    id: str
    name: str
    path: str
    blob_id: str
    action: str
    actor: str  # the execution actor
    is_subplan: bool


class MergedPlanIndex:
    def __init__(
        self, repo: Repo, reader: RecordReader, get_head: Callable[[], str | None], local_names: Iterable[str]
    ) -> None:
        self.repo, self._reader, self._get_head, self._local_names = repo, reader, get_head, set(local_names)
        self._file_names: dict[str, list[bytes]] = {}

    @cached_property
    def locations(self) -> dict[str, tuple[str, str]]:
        """The path and blob id of each merged plan's record by plan name, oldest first."""
        return {header.name: (header.path, header.blob_id) for header in self.headers}

    @cached_property
    def headers(self) -> list[RecordHeader]:
        """The header of each merged plan, oldest first. Only files that changed since the cached tree are read."""
        if not (head := self._get_head()) or not (plans_tree := self._find_plans_tree(head)):
            return []
        cache_path = get_index_path(self.repo, "headers")
        indexed_tree, rows = cache.load_value(cache_path) or (EMPTY_TREE, [])
        headers = list(map(RecordHeader._make, rows))
        if indexed_tree != plans_tree:
            headers = self._update_headers(indexed_tree, headers, plans_tree)
            cache.save_value(cache_path, (plans_tree, list(map(tuple, headers))))
        return list({header.name: header for header in headers if header.name not in self._local_names}.values())

    def _update_headers(self, indexed_tree: str, headers: list[RecordHeader], plans_tree: str) -> list[RecordHeader]:
        try:
            changes = {change.path: change.new for change in self.repo.objects.diff_trees(indexed_tree, plans_tree)}
        except Error:  # git has garbage-collected `indexed_tree`
            if indexed_tree == EMPTY_TREE:
                raise
            return self._update_headers(EMPTY_TREE, [], plans_tree)
        changed = {f"{PLANS_DIR}/{name}" for name in changes}
        new = filter(None, (self._read_header(*file) for file in _filter_record_files(changes.items())))
        return sorted([*(header for header in headers if header.path not in changed), *new])

    def _read_header(self, stem: str, path: str, blob_id: str) -> RecordHeader | None:
        text = self.repo.objects.read_object(blob_id)
        if not (match := RECORD_ID_PATTERN.search(text)):
            return None  # a draft has no id yet
        plan_id = match[1].decode()
        suffix = f"-{get_short_id(plan_id)}"
        matches = (ACTION_PATTERN.search(text), ACTOR_PATTERN.search(text))
        action, actor = (field_match[1].decode() if field_match else "" for field_match in matches)
        if not action or not actor:  # the value may be quoted
            with suppress(Error):
                record = self._reader.read_record(blob_id, path, is_bulk=True)
                action, actor = record.action, record.execution_actor
        name, is_subplan = stem.removesuffix(suffix) + suffix, bool(PARENT_PATTERN.search(text))
        return RecordHeader(plan_id, name, path, blob_id, intern(action), intern(actor), is_subplan)

    def _find_plans_tree(self, commit: str) -> str | None:
        entry = self.repo.objects.get_entry(self.repo.objects.get_tree_id(commit), PLANS_DIR)
        return entry.id if entry and entry.mode == TREE_MODE else None

    def iter_record_files(self, commit: str | None, substring: str) -> Iterator[tuple[str, str, str]]:
        """Yield the stem, path and blob id of each record in `commit` whose file name contains `substring`."""
        if not commit or not (plans_tree := self._find_plans_tree(commit)):
            return iter(())
        if plans_tree not in self._file_names:
            rows = TREE_ROW.findall(self.repo.objects.read_object(plans_tree))
            self._file_names[plans_tree] = [name for _, name in rows]
        encoded = os.fsencode(substring)
        names = (os.fsdecode(name) for name in self._file_names[plans_tree] if encoded in name.lower())
        return _filter_record_files((name, self.repo.objects.get_entry(plans_tree, name)) for name in names)

    def match_locations(self, query: str) -> dict[str, tuple[str, str]]:
        """Return the `locations` whose file name matches `query` as a name, slug or short id."""
        files = [file for file in self.iter_record_files(self._get_head(), query) if is_name_match(file[0], query)]
        if PLAN_NAME_REGEX.fullmatch(query):  # an adopted file's name is only the slug
            slug = query[: -SHORT_ID_LENGTH - 1]
            files += [file for file in self.iter_record_files(self._get_head(), f"{slug}.") if file[0] == slug]
        headers = filter(None, (self._read_header(*file) for file in files))
        return {item.name: (item.path, item.blob_id) for item in headers if item.name not in self._local_names}

    def find_location(self, name: str) -> tuple[str, str] | None:
        return (self.locations if "headers" in vars(self) else self.match_locations(name)).get(name)


def _filter_record_files(entries: Iterable[tuple[str, TreeEntry | None]]) -> Iterator[tuple[str, str, str]]:
    """Yield the stem, path and blob id of the `entries` of the plans directory that could be records."""
    for name, entry in entries:
        is_top_level_yaml = name.endswith((".yaml", ".yml")) and "/" not in name
        if is_top_level_yaml and entry and entry.mode in (FILE_MODE, EXECUTABLE_MODE):
            yield name.rpartition(".")[0].lower(), f"{PLANS_DIR}/{name}", entry.id


def is_name_match(name: str, query: str) -> bool:
    """Return whether `query` is the plan's name, short id or slug."""
    return query in (name, name[-SHORT_ID_LENGTH:], name[: -SHORT_ID_LENGTH - 1])
