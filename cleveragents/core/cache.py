"""The disk cache: files of computed values, any of which may be deleted at any time.

A file is verified and replaced as a whole, so there is no lock. One that is missing, corrupt or written by other code
is a miss.
"""

import marshal
import os
import sys
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cleveragents import __version__
from cleveragents.core import files

CHECKSUM_BYTES = 4


def load_value(path: Path) -> Any:
    """Return the value that was saved at `path`, or None."""
    with suppress(OSError):
        content = memoryview(path.read_bytes())
        if (body := content[CHECKSUM_BYTES:]) and content[:CHECKSUM_BYTES] == _compute_checksum(body):
            return marshal.loads(body)
    return None


def save_value(path: Path, value: Any) -> None:
    """Save `value`, which consists of built-in types, unless the file system is read-only or full."""
    body = marshal.dumps(value)
    with suppress(OSError):
        files.write_atomically(path, _compute_checksum(body) + body)


def load_or_compute(
    path: Path,
    keys: Collection[str],
    compute: Callable[[list[str]], Iterable[tuple[str, Any]]],
    retained_keys: Collection[str] | None = None,
) -> dict[str, Any]:
    """Return cached values by key, where a key identifies all inputs of its value.

    `compute` yields a key and value for each missing key. With `retained_keys`, an update evicts all other keys.
    """
    values: dict[str, Any] = (load_value(path) if keys else None) or {}
    if missing_keys := [key for key in keys if key not in values]:
        if retained_keys is not None:
            values = {key: values[key] for key in retained_keys if key in values}
        initial_count = len(values)
        try:
            values.update(compute(missing_keys))
        finally:  # keep the progress of an interrupted computation
            if len(values) > initial_count:
                save_value(path, values)
    return values


def _compute_checksum(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body, _compute_source_fingerprint()).to_bytes(CHECKSUM_BYTES)


@cache
def _compute_source_fingerprint() -> int:
    """Identify this package's code, which determines the values and can change while the version does not."""
    tree = os.walk(Path(__file__).parents[1])
    sources = sorted(f"{directory}/{name}" for directory, _, names in tree for name in names if name.endswith(".py"))
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, sources)]
    return zlib.crc32(f"{__version__} {sys.version_info[:2]} {stamps}".encode())
