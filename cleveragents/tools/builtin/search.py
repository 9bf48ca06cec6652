"""Tools that find files and text."""

import glob as globbing
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import Field

from cleveragents.core.constants import PLANS_DIR
from cleveragents.core.errors import Error
from cleveragents.core.redaction import redact_text
from cleveragents.tools.permissions.paths import ToolCallError, resolve_path
from cleveragents.tools.result import ToolResult
from cleveragents.tools.tool import FunctionTool
from cleveragents.tools.workspace import Workspace

MAX_PATH_COUNT = 400
MAX_MATCH_COUNT = 200
MAX_MATCH_CHARS = 300
MAX_ROW_BYTES = 2**16
GlobPattern = Annotated[str, Field(description="Such as *.py or src/**/*.{js,ts}")]


def list_files(workspace: Workspace, path: str = "", glob: GlobPattern = "") -> ToolResult:
    """List the files under a directory, recursively, except those that git ignores."""
    directory, pathspecs = _build_pathspecs(workspace, path, glob)
    options = [f"--with-tree={workspace.worktree.commit}"] if _is_in_records(directory) else []
    git = workspace.worktree.get_git().with_env(GIT_LITERAL_PATHSPECS="0")
    paths = git.read_fields("ls-files", "-z", *options, "--", *pathspecs)
    if len(paths) <= MAX_PATH_COUNT:
        return ToolResult("\n".join(paths) or "No files match.")
    listing = summarize_directory(paths, "" if directory == "." else f"{directory}/", MAX_PATH_COUNT)
    return ToolResult(f"{listing}\n[{len(paths):,} files in all. Narrow it with path or glob.]")


def search_files(workspace: Workspace, pattern: str, path: str = "", glob: GlobPattern = "") -> ToolResult:
    """Find the lines that match a Perl-style regular expression, as path:line:text. (?i) ignores case."""
    directory, pathspecs = _build_pathspecs(workspace, path, glob)
    commit = workspace.worktree.commit if _is_in_records(directory) else None
    if "\0" in pattern:
        raise ToolCallError("A pattern cannot contain a NUL character.")
    try:
        try:
            lines = _run_git_grep(workspace, "--perl-regexp", pattern, pathspecs, commit)
        except Error as error:
            if "USE_LIBPCRE" not in error.message:  # reported by a git that was built without Perl syntax
                raise
            lines = _run_git_grep(workspace, "--extended-regexp", pattern, pathspecs, commit)
    except Error as error:
        raise ToolCallError(f"{error.message}\nCorrect or simplify the pattern, or narrow the path.") from None
    if len(lines) > MAX_MATCH_COUNT:
        lines[MAX_MATCH_COUNT:] = [f"[Only the first {MAX_MATCH_COUNT} matches. Narrow the pattern, path or glob.]"]
    return ToolResult("\n".join(lines) or "No matches.")


def summarize_directory(paths: list[str], prefix: str, max_entries: int) -> str:
    """List up to `max_entries` entries of the directory `prefix`, with a file count for each subdirectory."""
    counts = Counter("".join(path.removeprefix(prefix).partition("/")[:2]) for path in paths)
    names = sorted(counts, key=lambda name: (not name.endswith("/"), name))[:max_entries]
    lines = [f"{name} ({counts[name]:,} files)" if name.endswith("/") else name for name in names]
    return "\n".join(prefix + line for line in lines)


def _build_pathspecs(workspace: Workspace, path: str, glob: str) -> tuple[str, list[str]]:
    directory = resolve_path(workspace.worktree, path or ".")
    if not os.path.lexists(workspace.worktree.root / directory) and not _is_in_records(directory):
        raise ToolCallError(f"{directory} does not exist.")
    workspace.accessed_paths.add(f"{directory}/")
    if not glob or (workspace.worktree.root / directory).is_file():
        return directory, [f":(literal){directory}"]
    if "\0" in glob or glob.startswith("/") or ".." in glob.split("/"):
        raise ToolCallError("A glob is relative to `path`, and cannot leave it.")
    prefix = "" if directory == "." else f"{globbing.escape(directory)}/"
    patterns = (pattern.removeprefix(prefix) for pattern in _expand_braces(glob))
    return directory, [f":(glob){prefix}{'' if '/' in pattern else '**/'}{pattern}" for pattern in patterns]


def _is_in_records(path: str) -> bool:
    """Plan records are in the commit and not in the worktree, so they are searched only when `path` asks for them."""
    return f"{path}/".startswith(f"{PLANS_DIR}/")


def _expand_braces(glob: str) -> list[str]:
    patterns = [glob]
    while len(patterns) < 100 and (unexpanded := [pattern for pattern in patterns if re.search("{.*}", pattern)]):
        patterns.remove(unexpanded[0])
        head, _, tail = unexpanded[0].partition("{")
        choices, _, tail = tail.partition("}")
        patterns += [head + choice + tail for choice in choices.split(",")]
    return patterns


def _run_git_grep(workspace: Workspace, syntax: str, regex: str, pathspecs: list[str], commit: str | None) -> list[str]:
    """Search the worktree's files, or those of `commit`."""
    git = workspace.worktree.get_git().with_env(GIT_LITERAL_PATHSPECS="0")
    options = ("-I", "--null", "--line-number", "--no-column", "--no-color", syntax)
    lines: list[str] = []
    read_redacted_lines = lru_cache(1)(_read_redacted_lines)
    revisions = [commit] if commit else []
    with closing(git.stream_output("grep", *options, "-e", regex, *revisions, "--", *pathspecs)) as chunks:
        for row in islice(_split_rows(chunks), MAX_MATCH_COUNT + 1):
            path, number, text = row.decode(errors="replace").removeprefix(f"{commit}:").rstrip("\r").split("\0", 2)
            if redacted := read_redacted_lines(workspace.worktree.root / path)[int(number) - 1 : int(number)]:
                text = redacted[0].rstrip("\r") or (text and "[REDACTED:private-key]")
            lines.append(f"{path}:{number}:{redact_text(text)[:MAX_MATCH_CHARS]}")
    return lines


def _split_rows(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each `path NUL number NUL text` row of `git grep --null`, truncated to `MAX_ROW_BYTES`."""
    partial_row = b""
    for chunk in chunks:
        *rows, partial_row = (partial_row + chunk).split(b"\n")
        partial_row = partial_row[:MAX_ROW_BYTES]
        yield from (row[:MAX_ROW_BYTES] for row in rows if row.count(b"\0") >= 2)


def _read_redacted_lines(file: Path) -> list[str]:
    """Return the redacted lines of `file` if it has a private key, whose inner lines are recognized only in context."""
    if not file.is_file():
        return []
    with file.open(errors="replace", newline="") as stream:
        text = stream.read(2**22)
    return redact_text(text).split("\n") if "PRIVATE KEY" in text else []


TOOLS = [FunctionTool("list_files", list_files), FunctionTool("search_files", search_files)]
