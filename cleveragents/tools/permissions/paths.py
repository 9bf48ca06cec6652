"""Which paths a tool may read and write."""

import os
import re
import unicodedata
from pathlib import PurePosixPath

from cleveragents.core.constants import PLANS_DIR
lazy from cleveragents.sandbox.worktree import Worktree

NOTES_DIRECTORY = ".cleveragents/notes"
# Names that some file system treats as .git: any letter case, trailing dots and spaces, the NTFS short name.
GIT_DIRECTORY_PATTERN = re.compile(r"(\.git|git~1)[. ]*([:\\].*)?", re.IGNORECASE | re.DOTALL)


class ToolCallError(Exception):
    """A tool call that cannot be executed. The message tells the model how to proceed."""


def is_record_path(path: str) -> bool:
    """Return whether `path` is inside the plan records directory or is one of its ancestors."""
    prefix = f"{path.casefold()}/"
    return prefix.startswith(f"{PLANS_DIR}/") or f"{PLANS_DIR}/".startswith(prefix)


def is_note_path(path: str) -> bool:
    return path.rpartition("/")[0] == NOTES_DIRECTORY and path.endswith(".md")


def resolve_path(worktree: Worktree, raw_path: str, follow_symlinks: bool = True) -> str:
    """Return `raw_path` as a canonical repo-relative path. `follow_symlinks` applies to its last component."""
    if "\0" in raw_path:
        raise ToolCallError("A path cannot contain a NUL character.")
    root, path = f"{worktree.root}/", PurePosixPath(raw_path)
    # Commands see the worktree at the checkout's path, and print paths that way.
    if path.is_absolute() and not path.is_relative_to(root) and path.is_relative_to(worktree.repo.root):
        path = path.relative_to(worktree.repo.root)
    full_path = os.path.join(root, path)
    directory, name = os.path.split(full_path)
    if follow_symlinks or name in (".", ".."):
        real_path = os.path.realpath(full_path)
    else:
        real_path = os.path.join(os.path.realpath(directory), name)
    if not f"{real_path}/".startswith(root):
        raise ToolCallError(f"{raw_path} is outside the repository. Use a path relative to its root, with no link out.")
    relative_path = real_path[len(root) :] or "."
    components = {*relative_path.split("/"), *path.parts}
    if any(GIT_DIRECTORY_PATTERN.fullmatch(_strip_format_chars(component)) for component in components):
        raise ToolCallError(f"{raw_path} is inside .git, which tools cannot access. Use `git log` or `git show`.")
    return _resolve_path_case(worktree, relative_path)


def resolve_write_path(worktree: Worktree, raw_path: str, follow_symlinks: bool = True) -> str:
    path = resolve_path(worktree, raw_path, follow_symlinks)
    if path == ".":
        raise ToolCallError("That is the root of the repository. Name a path inside it.")
    if is_record_path(path):
        raise ToolCallError(f"{PLANS_DIR}/ holds the plans' own records, which you cannot change.")
    for submodule in worktree.submodules:
        if PurePosixPath(path).is_relative_to(submodule.path) or submodule.path.startswith(f"{path}/"):
            raise ToolCallError(f"{submodule.path} is a submodule: another repository, which this plan cannot change.")
    return path


def _strip_format_chars(name: str) -> str:
    """Remove the invisible characters that HFS+ ignores in names."""
    return name if name.isascii() else "".join(char for char in name if unicodedata.category(char) != "Cf")


def _resolve_path_case(worktree: Worktree, relative_path: str) -> str:
    """Return `relative_path` in its on-disk case, so that git has one entry per file under `core.ignorecase`."""
    if not worktree.repo.is_config_enabled("core.ignorecase"):
        return relative_path
    resolved = worktree.root
    for part in PurePosixPath(relative_path).parts:
        names = os.listdir(resolved) if os.path.lexists(resolved / part) else [part]
        matches = [name for name in names if name.casefold() == part.casefold()]
        resolved /= matches[0] if matches and part not in names else part
    return str(resolved.relative_to(worktree.root))
