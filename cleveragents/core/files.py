"""Locate, write and lock the files of CleverAgents."""

import fcntl
import os
import stat
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO
lazy import hashlib
lazy import json

from cleveragents.core.errors import Error, Hint

TEMPLATES_DIR = Path(__file__).parents[1] / "templates"
HOOKS_DIR = Path(__file__).parents[1] / "hooks"


def get_user_dir() -> Path:
    return _get_cached_user_dir(os.environ.get("HOME"))


@cache
def _get_cached_user_dir(_home: str | None) -> Path:
    return Path.home() / ".cleveragents"  # cached, since every setting lookup needs it


def get_state_dir() -> Path:
    """Return the directory for worktrees, caches and trust records. XDG requires ignoring a relative path."""
    state_home = Path(os.environ.get("XDG_STATE_HOME", ""))
    return ((state_home if state_home.is_absolute() else Path.home() / ".local/state") / "cleveragents").resolve()


def hash_values(*values: object) -> str:
    """Return a digest of `values` for use as a file name."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def write_atomically(path: Path, data: bytes, is_durable: bool = False) -> None:
    """Replace the content of `path` atomically, and keep its mode. With `is_durable`, it survives a power loss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with temporary_path.open("xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.write(data)
        if is_durable:
            flush_to_disk(temporary_path)
        temporary_path.replace(path)
        if is_durable:
            flush_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def flush_to_disk(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_json[T: (dict[str, Any], list[Any])](path: Path, default: T, hint: Hint) -> T:
    """Return the content of a state file, or `default` if there is no file.

    Raise `damaged_state`, with `hint` as the next step, if the content is not JSON of the same type as `default`.
    """
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return default
    except ValueError:
        value = None
    if not isinstance(value, type(default)):
        raise Error("damaged_state", f"The state file {path} is damaged.", hint)
    return value


def acquire_lock(path: Path, timeout: float = 0, is_shared: bool = False) -> BinaryIO | None:
    """Lock `path` until the returned file is closed or the process exits. Return None after `timeout` seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+b", buffering=0)
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                return None
            time.sleep(0.02)


def wait_for_lock(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+b", buffering=0)
    fcntl.flock(file, fcntl.LOCK_EX)
    return file
