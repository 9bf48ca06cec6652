"""Results of `setup` and of installs, stored for later worktrees. A published entry is immutable."""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cleveragents.core import files
from cleveragents.sandbox.dependencies import directories
from cleveragents.sandbox.layout import SandboxLayout

MAX_UNUSED_SECONDS = 14 * 24 * 3600


@dataclass(frozen=True)
class DependencySource:
    path: Path  # A file or directory to provision in a worktree.
    origin: Path  # The root of the tree in which it was created. Absolute paths in its files refer to that root.


@dataclass(frozen=True)
class StoreEntry:
    directory: Path
    sources: dict[str, DependencySource]  # By repo-relative path.
    downloads: Path | None = None  # The cache directory that `setup` ran with.


class DependencyStore:
    def __init__(self, layout: SandboxLayout) -> None:
        self._layout = layout
        self._root = layout.cache / "dependencies"

    def get_lock_path(self, key: str) -> Path:
        return self._root / f"{key}.lock"

    def get_plan_downloads(self, plan_id: str) -> Path:
        return self._root / f"downloads-{plan_id}"

    def find_entry(self, key: str) -> StoreEntry | None:
        """Return None if the entry is missing, corrupt or incomplete."""
        try:
            record = json.loads((self._root / key).read_bytes())
            directory = self._resolve_directory(record["folder"])
            downloads = self._resolve_directory(record["downloads"]) if record.get("downloads") else None
            origins = record["origins"]
            sources = {path: DependencySource(directory / path, Path(origin)) for path, origin in origins.items()}
            for path in filter(None, (self._root / key, directory, downloads)):
                os.utime(path)
        except OSError, ValueError, KeyError, TypeError, AttributeError:
            return None
        is_complete = all(os.path.lexists(source.path) for source in sources.values())
        return StoreEntry(directory, sources, downloads) if is_complete else None

    def _resolve_directory(self, name: str) -> Path:
        if not name.isalnum():
            raise ValueError(f"invalid directory name: {name!r}")
        return self._root / name

    def create_directory(self) -> Path:
        self.prune_entries()
        (directory := self._root / os.urandom(8).hex()).mkdir(parents=True)
        return directory

    def save_entry(self, paths: Iterable[str], downloads: Path | None = None) -> StoreEntry:
        """Copy the worktree's `paths`. The entry is invisible until `publish_entry`, so a kill cannot corrupt it."""
        directory = self.create_directory()
        sources = {path: DependencySource(directory / path, self._layout.worktree) for path in paths}
        for path, source in sources.items():
            directories.copy_paths([self._layout.worktree / path], source.path.parent)
        return StoreEntry(directory, sources, downloads)

    def publish_entry(self, key: str, entry: StoreEntry) -> None:
        origins = {path: str(source.origin) for path, source in entry.sources.items()}
        downloads = entry.downloads.name if entry.downloads else None
        record = {"folder": entry.directory.name, "origins": origins, "downloads": downloads}
        files.write_atomically(self._root / key, json.dumps(record).encode())

    def prune_entries(self) -> None:
        expired_paths = []
        for path in self._root.glob("*"):
            with contextlib.suppress(FileNotFoundError):  # Another plan may be pruning too.
                if path.suffix != ".lock" and path.stat().st_mtime < time.time() - MAX_UNUSED_SECONDS:
                    expired_paths.append(path)
        directories.discard_paths(expired_paths, self._layout.trash)
