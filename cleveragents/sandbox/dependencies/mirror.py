"""Reset a directory that commands write to, so that it contains only exact copies of trusted files.

A manifest records the inode and ctime of each copy. No unprivileged process can set a ctime, so a copy that still has
them is unmodified, and a reset copies only what has changed.
"""

import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cleveragents.core import files
from cleveragents.core.errors import Error
from cleveragents.sandbox.dependencies import directories


class SourceFile(NamedTuple):
    path: str
    status: os.stat_result
    is_linked: bool = False  # The target gets a symlink to `path` instead of a copy.

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


type SourceFiles = dict[str, SourceFile]  # By path relative to the target.


def list_files(root: Path, is_included: Callable[[str], bool] = bool, prefix: str = "") -> SourceFiles:
    """List the directories, regular files and symlinks below `root`, without following symlinks.

    `is_included` gets each relative path, which starts with `prefix` and ends with a slash for a directory.
    """
    sources = {}
    pending = [(str(root), prefix)]
    while pending:
        directory, parent = pending.pop()
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                source, name = SourceFile(entry.path, entry.stat(follow_symlinks=False)), parent + entry.name
                if source.is_directory and is_included(f"{name}/"):
                    sources[name] = source
                    pending.append((entry.path, f"{name}/"))
                elif stat.S_IFMT(source.status.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and is_included(name):
                    sources[name] = source
    return sources


def copy_missing_files(sources: SourceFiles, target: Path) -> dict[str, os.stat_result]:
    """Copy each source that `target` lacks, never through a symlink. Return the status of each new file."""
    real_directories, created = {""}, {}
    for name in sorted(sources):
        source, path = sources[name], f"{target}/{name}"
        if name.rpartition("/")[0] not in real_directories:
            continue
        try:
            if source.is_directory:
                with suppress(FileExistsError):
                    os.mkdir(path)
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    real_directories.add(name)
            elif not os.path.lexists(path):
                _copy_file(source, path)
                created[name] = os.lstat(path)
        except FileNotFoundError, PermissionError:
            continue  # A cache miss.
        except OSError as error:
            message = f"The cache file {source.path} could not be copied to {path}: {error.strerror}."
            raise Error("cache_unusable", message, "Check the free disk space, or run `cleveragents gc`.") from error
    return created


def _copy_file(source: SourceFile, path: str) -> None:
    if source.is_linked or stat.S_ISLNK(source.status.st_mode):
        os.symlink(source.path if source.is_linked else os.readlink(source.path), path)
        return
    try:
        shutil.copyfile(source.path, path)
    except BaseException:
        Path(path).unlink(missing_ok=True)
        raise
    os.chmod(path, source.status.st_mode & 0o777)
    os.utime(path, ns=(source.status.st_atime_ns, source.status.st_mtime_ns))  # Cargo compares mtimes.


class DirectoryMirror:
    def __init__(self, target: Path, manifest_path: Path, trash: Path) -> None:
        self._target = target
        self._manifest_path = manifest_path
        self._trash = trash

    def reset_target(self, sources: SourceFiles) -> None:
        """Make the target contain exactly `sources`. No command may be running."""
        self._target.mkdir(parents=True, exist_ok=True)
        manifest = self._read_manifest()
        unmodified: dict[str, str] = {}
        directories.discard_paths(list(self._find_differences(sources, manifest, unmodified)), self._trash)
        created = copy_missing_files({name: sources[name] for name in sources.keys() - unmodified.keys()}, self._target)
        if not created and len(unmodified) == len(manifest):
            return
        unmodified |= {name: _format_signature(sources[name], status) for name, status in created.items()}
        # Timestamps are coarse. A write in the same clock tick as the last copy would leave its ctime unchanged.
        last_ctime = max((status.st_ctime_ns for status in created.values()), default=0)
        files.write_atomically(self._manifest_path, json.dumps(unmodified).encode())
        while self._manifest_path.stat().st_ctime_ns <= last_ctime:
            time.sleep(0.001)
            self._manifest_path.touch()

    def move_additions(self, sources: SourceFiles, destination: Path) -> None:
        """Move the target's files that are not in `sources` to the same relative paths below `destination`."""
        destination.mkdir(parents=True)
        for path in list(self._find_differences(sources, {}, {})):
            if (name := str(path.relative_to(self._target))) not in sources:
                with suppress(PermissionError):
                    (destination / name).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(destination / name)

    def _find_differences(
        self, sources: SourceFiles, manifest: dict[str, str], unmodified: dict[str, str]
    ) -> Iterator[Path]:
        """Yield the outermost paths that are not copies of `sources`, and add those that are to `unmodified`."""
        pending = [""]
        while pending:
            parent = pending.pop()
            directory = f"{self._target}/{parent}"
            os.chmod(directory, 0o755)
            for entry in list(os.scandir(directory)):
                source = sources.get(name := parent + entry.name)
                if source and source.is_directory and entry.is_dir(follow_symlinks=False):
                    pending.append(f"{name}/")
                elif source and manifest.get(name) == _format_signature(source, entry.stat(follow_symlinks=False)):
                    unmodified[name] = manifest[name]
                else:
                    yield Path(entry)

    def _read_manifest(self) -> dict[str, str]:
        with suppress(ValueError):
            if isinstance(manifest := json.loads(directories.read_regular_file(self._manifest_path)), dict):
                return manifest
        return {}


def _format_signature(source: SourceFile, copy: os.stat_result) -> str:
    original = source.status
    return f"{original.st_dev} {original.st_ino} {original.st_ctime_ns} {copy.st_ino} {copy.st_ctime_ns}"
