"""Find credentials in changed files, before their blobs are written."""

import os
from pathlib import Path

from cleveragents.core import redaction
from cleveragents.git.objects import SUBMODULE_MODE, ObjectStore
from cleveragents.git.snapshot import MAX_BLOB_BYTES, get_file_entry, is_file


def find_new_secrets(
    objects: ObjectStore, tree: str, root: Path, paths: list[str], changed_paths: list[str]
) -> dict[str, str]:
    """Return a rejection reason for each of `paths` with a credential that none of `changed_paths` has in `tree`."""
    labels = {path: find_file_labels(path, read_file_content(root, path)) for path in paths if is_file(root, path)}
    if not any(labels.values()):
        return {}
    old_labels: set[str] = set()
    for path in changed_paths:
        if (entry := get_file_entry(objects, tree, path)) and entry.mode != SUBMODULE_MODE:
            old_labels |= find_file_labels(path, objects.read_object(entry.id))
    new_labels = {path: ", ".join(sorted(labels[path] - old_labels)) for path in labels}
    return {path: f"it would hold a credential ({names})" for path, names in new_labels.items() if names}


def find_file_labels(path: str, data: bytes) -> set[str]:
    """Return the labels of the secrets in `data` and in `path`, which a commit also stores."""
    return redaction.find_labels(data) | redaction.find_labels(os.fsencode(path))


def read_file_content(root: Path, path: str) -> bytes:
    if os.path.islink(full_path := f"{root}/{path}"):
        return os.fsencode(os.readlink(full_path))
    with open(full_path, "rb") as file:
        return file.read(min(os.fstat(file.fileno()).st_size, MAX_BLOB_BYTES))
