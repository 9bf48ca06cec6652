"""The temporary and home directories of commands: creation, replacement during a check, and removal."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cleveragents.core import signals
from cleveragents.sandbox.dependencies import directories
from cleveragents.sandbox.layout import NETWORK_BUILDS, SandboxLayout

# A Unix socket's path is limited to 103 bytes on macOS and 107 on Linux, and programs add their own subdirectories.
MAX_TEMP_PARENT_BYTES = 24
EXTERNAL_TEMP_NAME = re.compile(r"agents-[0-9a-f]{12}")


def create_temp_directory(layout: SandboxLayout, backend: str) -> None:
    """Create `layout.temp`, as a symlink to a private directory with a short path if `backend` needs one.

    bubblewrap needs none, because it mounts the directory at /tmp.
    """
    layout.slot.mkdir(parents=True, exist_ok=True)
    for parent in _find_temp_parents(layout) if backend != "bubblewrap" else ():
        directory = parent / f"agents-{os.urandom(6).hex()}"
        layout.temp.symlink_to(directory)  # First, so that a kill cannot leave a directory that nothing refers to.
        try:
            directory.mkdir(mode=0o700)  # Fails if another user has created the path.
            return
        except OSError:
            layout.temp.unlink()
    layout.temp.mkdir(mode=0o700)


def _find_temp_parents(layout: SandboxLayout) -> Iterator[Path]:
    """Yield short directories that permit execution, and in which no other user can rename our entries."""
    for name in filter(os.path.isabs, (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp")):
        parent = Path(os.path.realpath(name))
        if len(bytes(parent)) > MAX_TEMP_PARENT_BYTES or parent.is_relative_to(layout.checkout):
            continue
        with suppress(OSError):
            is_noexec = os.statvfs(parent).f_flag & getattr(os, "ST_NOEXEC", 0)
            if not is_noexec and all(map(_is_protected, (parent, *parent.parents))):
                yield parent


def _is_protected(directory: Path) -> bool:
    status = directory.stat()
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and not is_shared


@contextmanager
def replace_directories(layout: SandboxLayout, backend: str) -> Iterator[None]:
    """Run the block with an empty `layout.temp` and no `layout.home`, then restore both. Calls may be nested."""
    suffix = f".{os.urandom(4).hex()}"
    paths = (layout.temp, layout.home)
    with signals.defer_signals():
        for path in filter(os.path.lexists, paths):
            path.rename(path.with_suffix(suffix))
    try:
        create_temp_directory(layout, backend)
        yield
    finally:
        with signals.defer_signals():
            for path in paths:
                with suppress(FileNotFoundError):
                    path.rename(path.with_suffix(f"{suffix}-used"))
                with suppress(FileNotFoundError):
                    path.with_suffix(suffix).rename(path)
        for path in paths:
            _remove_directory(path.with_suffix(f"{suffix}-used"))


def remove_directories(slot: Path) -> None:
    """Remove the directories of `slot` that last for one plan, including those that a killed process left."""
    for path in (*slot.glob("tmp*"), *slot.glob("home*"), slot / NETWORK_BUILDS):
        _remove_directory(path)


def _remove_directory(path: Path) -> None:
    if path.is_symlink() and EXTERNAL_TEMP_NAME.fullmatch((target := path.readlink()).name):
        with suppress(FileNotFoundError):
            status = target.lstat()
            # After a reboot, another user may have created the same path.
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                directories.remove_tree(target)
    directories.discard_paths([path], path.parent / "discarded")
