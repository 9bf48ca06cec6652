"""Change detection with Linux's inotify, so that git need not scan every file."""

import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cleveragents.sandbox.backends.seccomp import check_result, libc

# A write through a memory map is reported only as CLOSE_WRITE.
MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x100, 0x200
OVERFLOW, ONLY_DIR, NO_FOLLOW, IS_DIR = 0x4000, 0x1000000, 0x2000000, 0x40000000
WATCH_MASK = MODIFY | ATTRIB | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE | ONLY_DIR | NO_FOLLOW
EVENT_HEADER = struct.Struct("iIII")  # The watch descriptor, the mask, a cookie and the length of the name.
MAX_WATCHED_DIRECTORIES = 20_000  # The user's other programs share the same quota.
GIT_CONTROL_FILES = {".gitignore", ".gitattributes", ".git"}  # These affect the git status of other files.


class InotifyWatcher:
    """Detects all changes but a write through a hard link that is in an unwatched directory or was since removed."""

    def __init__(self, root: Path, should_watch: Callable[[str], bool]) -> None:
        self._root, self._should_watch = root, should_watch
        self._is_available = sys.platform == "linux"
        self._inotify_fd: int | None = None
        self._watched_directories: dict[int, str] = {}

    def poll_changed_paths(self) -> set[str] | None:
        """Return the paths that may have changed since the last call, or None if any path may have."""
        if not self._is_available:
            return None
        try:
            if self._inotify_fd is None:
                self._inotify_fd = check_result(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
            elif (paths := self._process_events(self._inotify_fd)) is not None:
                return paths
            self._add_watches([""])
        except OSError:  # inotify is unavailable, the quota is exhausted, or a directory is unreadable.
            self.close()
        return None

    def close(self) -> None:
        if self._inotify_fd is not None:
            os.close(self._inotify_fd)
        self._inotify_fd, self._is_available = None, False

    def _process_events(self, inotify_fd: int) -> set[str] | None:
        os.utime(self._root)  # A sentinel event: if it is not reported, the watch is broken.
        prefixes = self._watched_directories
        events = [(prefixes.get(watch_id, ""), mask, name) for watch_id, mask, name in _read_events(inotify_fd)]
        if ("", ATTRIB | IS_DIR, "") not in events or any(mask & OVERFLOW for _, mask, _ in events):
            return None
        paths = {directory + name for directory, _, name in events if name}
        if any(name in GIT_CONTROL_FILES for _, _, name in events) or any(map(self._has_hard_links, paths)):
            return None
        directories = {directory + name for directory, mask, name in events if name and mask & IS_DIR}
        self._add_watches(f"{path}/" for path in directories if self._is_directory(path) and self._should_watch(path))
        return paths

    def _add_watches(self, directories: Iterable[str]) -> None:
        pending = list(directories)
        while pending:
            directory = pending.pop()
            path = f"{self._root}/{directory}"
            watch_id = check_result(libc.inotify_add_watch(self._inotify_fd, os.fsencode(path), WATCH_MASK))
            self._watched_directories[watch_id] = directory
            if len(self._watched_directories) > MAX_WATCHED_DIRECTORIES:
                raise OSError(f"more than {MAX_WATCHED_DIRECTORIES} directories to watch")
            children = [directory + entry.name for entry in os.scandir(path) if entry.is_dir(follow_symlinks=False)]
            pending += [f"{child}/" for child in children if self._should_watch(child)]

    def _is_directory(self, path: str) -> bool:
        absolute_path = f"{self._root}/{path}"
        return os.path.isdir(absolute_path) and os.path.realpath(absolute_path) == absolute_path

    def _has_hard_links(self, path: str) -> bool:
        absolute_path = f"{self._root}/{path}"
        return os.path.isfile(absolute_path) and os.lstat(absolute_path).st_nlink > 1


def _read_events(inotify_fd: int) -> Iterator[tuple[int, int, str]]:
    with suppress(BlockingIOError):
        while data := os.read(inotify_fd, 2**16):
            end = 0
            while end < len(data):
                watch_id, mask, _, length = EVENT_HEADER.unpack_from(data, end)
                end += EVENT_HEADER.size + length
                yield watch_id, mask, os.fsdecode(data[end - length : end].rstrip(b"\0"))
