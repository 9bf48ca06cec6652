"""Temporary refs that protect objects from `git gc` while they are in use and on no branch."""

import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from cleveragents.core import files, signals
from cleveragents.core.errors import Error
from cleveragents.git.repo import Repo

PIN_REF_PREFIX = "refs/cleveragents/pins/"


class ObjectPins:
    """The pins of one owner. The owner holds a lock file, so `remove_stale_pins` can detect that it was killed."""

    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self._owner_id = os.urandom(8).hex()
        self._object_ids: set[str] = set()
        self._lock_file: BinaryIO | None = None
        self._mutex = threading.Lock()

    def pin_objects(self, *object_ids: str) -> None:
        """Keep the commits or trees `object_ids`, and all objects reachable from them, until `close`."""
        with signals.defer_signals(), self._mutex:
            for object_id in set(object_ids) - self._object_ids:
                while not self._lock_file or not os.fstat(self._lock_file.fileno()).st_nlink:
                    # Another process can remove a new lock file as stale before it is locked here.
                    self._lock_file = files.wait_for_lock(_get_lock_directory(self._repo) / self._owner_id)
                self._repo.update_ref(f"{PIN_REF_PREFIX}{self._owner_id}/{object_id}", object_id, None)
                self._object_ids.add(object_id)

    def close(self) -> None:
        if self._lock_file:
            with signals.defer_signals(), self._lock_file, suppress(Error, OSError):  # a later command retries
                _delete_pins(self._repo, self._owner_id)
            self._lock_file, self._object_ids = None, set()


def remove_stale_pins(repo: Repo) -> None:
    for path in _get_lock_directory(repo).glob("*"):
        with suppress(Error, OSError):  # a read-only repo can still be read
            if lock_file := files.acquire_lock(path):
                with lock_file:
                    _delete_pins(repo, path.name)


def _delete_pins(repo: Repo, owner_id: str) -> None:
    commands = "".join(f"delete {ref}\n" for ref in repo.list_refs(f"{PIN_REF_PREFIX}{owner_id}/"))
    repo.git("update-ref", "--stdin", input=commands.encode())
    # git does not list or delete a damaged ref.
    shutil.rmtree(repo.common_dir / PIN_REF_PREFIX / owner_id, ignore_errors=True)
    (_get_lock_directory(repo) / owner_id).unlink(missing_ok=True)


def _get_lock_directory(repo: Repo) -> Path:
    return repo.local_dir / "pins"
