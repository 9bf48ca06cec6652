"""File operations for directories that commands have written to, in which any path may be a symlink."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE

from cleveragents.core.errors import Error

# Both commands clone files if the filesystem supports it.
COPY_COMMAND = ["cp", "-RPpc"] if sys.platform == "darwin" else ["cp", "-RPp", "--reflink=auto"]
# The pipe closes when this process is interrupted or killed, so the command cannot write to a released slot.
RUN_UNTIL_STDIN_CLOSES = """\
exec 3<&0
"$@" & command=$!
{ read -r line <&3; kill $command; } 2>/dev/null & watcher=$!
wait $command; status=$?
kill $watcher 2>/dev/null
exit $status
"""
# Tools leave read-only directories, which rm cannot empty.
REMOVE_TREE = 'rm -rf "$1" || { chmod -R u+rwX "$1"; rm -rf "$1"; }'
EMPTY_TRASH = '{ rm -rf "$1"/* || { chmod -R u+rwx "$1"; rm -rf "$1"/*; }; } >/dev/null 2>&1 &'


def is_real_path(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


def read_regular_file(path: Path) -> bytes:
    """Return the content of `path`, or b"" if it is missing, unreadable or not a regular file."""
    try:
        return path.read_bytes() if path.is_file() and not path.is_symlink() else b""
    except PermissionError:
        return b""


def discard_paths(paths: Iterable[Path], trash: Path) -> None:
    """Move `paths` to `trash` immediately, and delete their content in the background."""
    has_trash = False
    for path in paths:
        if not (os.path.lexists(path) and is_real_path(path.parent)):
            continue
        with contextlib.suppress(FileNotFoundError):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
                continue
            trash.mkdir(parents=True, exist_ok=True)
            path.chmod(0o700)  # Moving a directory requires write permission on it.
            path.rename(trash / os.urandom(8).hex())
            has_trash = True
    if has_trash:
        _run_detached_script(EMPTY_TRASH, str(trash))


def remove_tree(path: Path, *, background: bool = False) -> None:
    """Delete `path` recursively. An interrupt ends the wait, and the deletion continues."""
    with contextlib.suppress(OSError):
        path.rmdir()
        return
    _run_detached_script(f"({REMOVE_TREE}) &" if background else f"({REMOVE_TREE}) & wait", os.path.abspath(path))


def _run_detached_script(script: str, path: str) -> None:
    argv = ["/bin/sh", "-c", script, "sh", path]
    subprocess.run(argv, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, cwd="/", start_new_session=True, check=False)


def copy_paths(sources: Sequence[Path], destination: Path) -> None:
    """Copy `sources` into `destination`, without hard links, through which a write would modify the original."""
    destination.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(sources), 500):
        paths = map(str, [*sources[start : start + 500], destination])
        argv = ["/bin/sh", "-c", RUN_UNTIL_STDIN_CLOSES, "sh", *COPY_COMMAND, *paths]
        with subprocess.Popen(argv, stdin=PIPE, stdout=DEVNULL, stderr=PIPE) as process:
            assert process.stderr
            stderr = process.stderr.read().decode(errors="replace")
            exit_code = process.wait()
        if exit_code:
            message = f"Dependencies could not be copied to {destination}: {stderr[:500].strip()}"
            raise Error("copy_failed", message, "Check the free disk space and those files' permissions.")


def replace_file(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Write `content` to a new file at `path`. An existing symlink is replaced, not followed."""
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)
