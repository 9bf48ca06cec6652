"""The pool of directories (slots) that plans run in. Reusing a slot is much faster than a new checkout."""

import hashlib
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from cleveragents.core import files
from cleveragents.git.repo import Repo
from cleveragents.sandbox import scratch
from cleveragents.sandbox.dependencies import directories

PERMANENT_SLOT_COUNT = 4
SLOT_IDLE_TIMEOUT_SECONDS = 3600  # Additional slots are kept this long, since concurrent plans start in bursts.


@dataclass(frozen=True)
class PoolSlot:
    path: Path
    lock: BinaryIO

    def release_lock(self) -> None:
        with self.lock, suppress(FileNotFoundError):
            scratch.remove_directories(self.path)
            os.utime(self.path)
        for path in self.path.parent.glob("*/"):
            if _is_expired(path) and (expired_slot := _try_lock_slot(path)):
                with expired_slot.lock:
                    if not expired_slot.unsaved_marker.exists():
                        discard_directory(path)

    @property
    def unsaved_marker(self) -> Path:
        """The file that exists while the slot may contain uncommitted changes."""
        return self.path / "unsaved.json"


def acquire_slot(repo: Repo) -> PoolSlot:
    """Lock the first free slot, and remove the temporary directories that killed plans left in any free slot."""
    state_dir = repo.claim_state_dir()
    if _read_owner(state_dir) != repo.common_dir:
        files.write_atomically(state_dir / "owner", bytes(repo.common_dir))
    pool = state_dir / "pool"
    slot = next(slot for index in itertools.count() if (slot := _try_lock_slot(pool / str(index))))
    scratch.remove_directories(slot.path)
    for path in {temp.parent for temp in pool.glob("*/tmp*")}:
        if idle_slot := _try_lock_slot(path):
            with idle_slot.lock:
                scratch.remove_directories(path)
    return slot


def iter_idle_slots(state_dir: Path) -> Iterator[PoolSlot]:
    """Yield each unused slot, and hold its lock until the iteration advances."""
    for path in sorted((state_dir / "pool").glob("*/")):
        if path.name.isdigit() and (slot := _try_lock_slot(path)):
            with slot.lock:
                yield slot


def list_orphaned_state_dirs() -> list[Path]:
    """Return the state directories of repos that were deleted or moved. A corrupt `owner` file proves neither."""
    state_dirs = sorted((files.get_state_dir() / "repos").glob("*/"))
    return [path for path in state_dirs if (owner := _read_owner(path)) and not os.path.exists(owner)]


def _read_owner(state_dir: Path) -> Path | None:
    """Return the git directory that `state_dir` belongs to, or None if its `owner` file is missing or corrupt."""
    content = directories.read_regular_file(state_dir / "owner")
    # The name ends with a hash of the owner's path; see `Repo.state_dir`.
    is_intact = state_dir.name.endswith(hashlib.sha256(content).hexdigest()[:10])
    return Path(os.fsdecode(content)) if is_intact else None


def discard_directory(directory: Path) -> None:
    """Move `directory` to the trash immediately, and delete it in the background."""
    _remove_scratch_directories(directory)
    trash = files.get_state_dir() / "trash" / os.urandom(8).hex()
    trash.parent.mkdir(parents=True, exist_ok=True)
    try:
        directory.rename(trash)
    except FileNotFoundError:
        return
    directories.remove_tree(trash, background=True)


def delete_directory(directory: Path) -> None:
    _remove_scratch_directories(directory)
    directories.remove_tree(directory)


def _remove_scratch_directories(directory: Path) -> None:
    """Remove the temporary directories, which may be elsewhere, if `directory` is a slot or a pool."""
    if directory.parent.name == "pool":
        scratch.remove_directories(directory.resolve())
    elif directory.name == "pool":
        for slot in list(directory.glob("*/")):
            scratch.remove_directories(slot.resolve())


def _is_expired(path: Path) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return int(path.name) >= PERMANENT_SLOT_COUNT and time.time() - path.stat().st_mtime > SLOT_IDLE_TIMEOUT_SECONDS
    return False


def _try_lock_slot(path: Path) -> PoolSlot | None:
    lock = files.acquire_lock(path.with_suffix(".lock"))
    return PoolSlot(path, lock) if lock else None
