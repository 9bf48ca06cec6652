"""The `node_modules` overlay: a private, writable directory whose workspace symlinks point into the worktree."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from cleveragents.sandbox.backends.access import is_within
from cleveragents.sandbox.dependencies import directories
from cleveragents.sandbox.dependencies.store import DependencySource

NODE_MODULES = "node_modules"
# Package managers' install metadata. It refers to the user's store, and each install rewrites it.
INSTALL_RECORDS = (".package-lock.json", ".modules.yaml", ".yarn-integrity", ".yarn-state.yml")
OMITTED_ENTRY = re.compile(r"\.(cache|tmp|vite.*|gitignore|pnpm-workspace-state.*|package-lock\.json|modules\.yaml)")
# The path at which pnpm copies a directory of the repo, for a `file:` or an injected dependency.
COPIED_PACKAGE = re.compile(r"\.pnpm/[^/]*?file\+([^/]+)/node_modules/")


def _scan_entries(directory: Path) -> Iterator[os.DirEntry[str]]:
    """Yield the packages, executables and top-level files in the node_modules `directory`."""
    for entry in os.scandir(directory):
        if (entry.name == ".bin" or entry.name.startswith("@")) and entry.is_dir(follow_symlinks=False):
            yield from os.scandir(entry)
        elif not OMITTED_ENTRY.fullmatch(entry.name):
            yield entry


def create_overlay(source: DependencySource, path: str, worktree: Path, *, copy: bool) -> None:
    """Overlay `source` at `path` with symlinks to its packages, or with copies (for an installer) if `copy` is set."""
    packages_to_copy: dict[Path, list[Path]] = {}
    created_directories = set()
    overlay = worktree / path
    overlay.mkdir()
    for entry in _scan_entries(source.path):
        name = f"{overlay}{entry.path.removeprefix(str(source.path))}"
        if (parent := os.path.dirname(name)) not in created_directories:
            os.makedirs(parent, exist_ok=True)
            created_directories.add(parent)
        if entry.is_symlink():
            os.symlink(_retarget_symlink(entry, parent, source.origin, worktree), name)
        elif entry.is_file():  # pnpm's executables are scripts that contain their own absolute path.
            content = Path(entry).read_bytes().replace(bytes(source.origin) + b"/", bytes(worktree) + b"/")
            directories.replace_file(Path(name), content, entry.stat().st_mode & 0o777)
        elif copy:
            packages_to_copy.setdefault(Path(parent), []).append(Path(entry))
        else:
            os.symlink(entry.path, name)
    for directory, packages in packages_to_copy.items():
        directories.copy_paths(packages, directory)


def _retarget_symlink(link: os.DirEntry[str], parent: str, origin: Path, worktree: Path) -> str:
    target = os.readlink(link)
    if match := COPIED_PACKAGE.search(target):
        # The name is the directory's path with + for /, optionally followed by _ and the peer dependencies.
        name = match[1].replace("+", "/")
        while not os.path.isfile(worktree / name / "package.json") and "_" in name:
            name = name.rpartition("_")[0]
        if os.path.isfile(worktree / name / "package.json"):
            return os.path.relpath(worktree / name, parent)
    if not os.path.isabs(target) and is_within(os.path.normpath(f"{parent}/{target}"), worktree):
        return target
    for path in (target, os.path.realpath(link)):
        if is_within(path, origin):
            return os.path.relpath(worktree / os.path.relpath(path, origin), parent)
    return os.path.realpath(link)


def find_required_paths(source: DependencySource) -> Iterator[Path]:
    """Yield the paths that must be readable: external symlink targets, and `source.path` if it contains packages."""
    has_packages = False
    for entry in _scan_entries(source.path):
        if not entry.is_symlink():
            has_packages = has_packages or entry.is_dir()
        elif not is_within(real_path := os.path.realpath(entry), source.origin):
            yield Path(real_path)
    if has_packages:
        yield source.path


def get_install_fingerprint(directory: Path) -> set[object]:
    """Return a value that changes with an install or an uninstall, but not with a build or a test run."""
    records = filter(os.path.lexists, (directory / name for name in INSTALL_RECORDS))
    package_names = [name for name in os.listdir(directory) if not name.startswith(".")]
    return {*package_names, *(os.lstat(record).st_mtime_ns for record in records)}
