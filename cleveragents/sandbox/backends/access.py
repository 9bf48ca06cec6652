"""The backend-independent access policy of a command."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

SYSTEM_PATHS = tuple(
    Path(name)
    for name in (
        *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/sys"),
        "/etc/resolv.conf",  # Often a symlink into /run.
        *("/nix/store", "/gnu/store", "/run/current-system", "/snap", "/var/lib/ca-certificates"),
        *("/var/cache/fontconfig", "/var/db/timezone", "/var/db/dyld", "/var/db/xcode_select_link", "/var/select"),
        *("/System/Library", "/System/Cryptexes", "/System/Volumes/Preboot", "/Applications/Xcode.app"),
        *("/Library/Apple", "/Library/Developer", "/Library/Frameworks", "/Library/Java", "/Library/Preferences"),
    )
)


@dataclass(frozen=True)
class AccessPolicy:
    """Access to any unlisted path is denied. All paths are resolved, except the keys of `symlinks`."""

    readable: list[Path]
    writable: list[Path]
    temp: Path
    allows_network: bool = False
    symlinks: dict[Path, Path] = field(default_factory=dict)  # Aliases of readable paths.
    protected: list[Path] = field(default_factory=list)  # Read-only paths inside a writable directory.
    path_redirect: tuple[Path, Path] | None = None  # A hidden directory, and the directory to expose at its path.


def is_within(path: Path | str, directory: Path | str) -> bool:
    """Like `Path.is_relative_to`, which is too slow to call for every pair of paths on every command."""
    return f"{path}/".startswith(f"{directory}".rstrip("/") + "/")


def is_within_any(path: Path | str, directories: Iterable[Path | str]) -> bool:
    return any(is_within(path, directory) for directory in directories)


def select_outermost_paths(paths: Iterable[Path]) -> list[Path]:
    outermost: list[Path] = []
    for path in sorted(paths, key=lambda path: path.parts):
        if not (outermost and is_within(path, outermost[-1])):
            outermost.append(path)
    return outermost


def resolve_exposed_paths(paths: Iterable[Path], hidden: Collection[Path]) -> dict[Path, Path]:
    """Map each existing path to its real path. An ancestor of a `hidden` path is replaced by its other children."""
    exposed = {}
    for path in dict.fromkeys(paths):
        if not os.path.exists(path) or (real_path := path.resolve()) in hidden:
            continue
        if not any(is_within(directory, real_path) for directory in hidden):
            exposed[path] = real_path
        elif os.access(real_path, os.R_OK):
            exposed |= resolve_exposed_paths((child for child in real_path.iterdir() if not child.is_symlink()), hidden)
    return exposed
