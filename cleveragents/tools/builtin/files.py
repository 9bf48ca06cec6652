"""Tools that read and change files."""

import os
import shutil
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from cleveragents.core.constants import PLANS_DIR
from cleveragents.core.redaction import redact_text
from cleveragents.git.snapshot import MAX_BLOB_BYTES, get_file_entry
from cleveragents.tools import images
from cleveragents.tools.permissions.paths import ToolCallError, resolve_path, resolve_write_path
from cleveragents.tools.permissions.screening import remove_empty_parents
from cleveragents.tools.result import ToolResult
from cleveragents.tools.text import DecodedText, get_line_number, replace_text
from cleveragents.tools.tool import FunctionTool
from cleveragents.tools.workspace import Workspace

MAX_LINE_COUNT = 2000
MAX_LINE_CHARS = 2000
MAX_SECRET_CHARS = 2**17
LineOffset = Annotated[int, Field(description="First line, counted from 1")]
LineLimit = Annotated[int, Field(description="How many lines")]


def read_file(workspace: Workspace, path: str, offset: LineOffset = 0, limit: LineLimit = 0) -> ToolResult:
    """Read a text file or view an image. A long file is truncated, with the next offset."""
    path = resolve_path(workspace.worktree, path)
    data = _read_bytes(workspace, path)
    if media_type := images.detect_media_type(data):
        if problem := images.get_rejection_reason(data):
            raise ToolCallError(f"{path} {problem}.")
        return ToolResult(f"{path} is this image.", image=(media_type, data))
    content = _decode_text(path, data).content.replace("\r\n", "\n").removesuffix("\n")
    if not data:
        return ToolResult(f"{path} is empty.")
    first_line, line_count = max(offset, 1), content.count("\n") + 1
    if first_line > line_count:
        raise ToolCallError(f"{path} has only {line_count} lines.")
    # Redact from the start to well past the range, since the middle of a private key is not recognized by itself.
    *lines, rest = content.split("\n", first_line + MAX_LINE_COUNT)
    if len(lines) == first_line + MAX_LINE_COUNT:
        rest = rest[:MAX_SECRET_CHARS]
    lines = redact_text("\n".join([*lines, rest])).split("\n")
    output_lines: list[str] = []
    remaining_chars = workspace.max_output_chars - 200
    for line in lines[first_line - 1 : first_line - 1 + min(limit if limit > 0 else MAX_LINE_COUNT, MAX_LINE_COUNT)]:
        if len(line) > MAX_LINE_CHARS:
            line = f"{line[:MAX_LINE_CHARS]}[... a line of {len(line):,} characters]"
        remaining_chars -= len(line) + 1
        if remaining_chars < 0 and output_lines:
            break
        output_lines.append(line)
    last_line = first_line + len(output_lines) - 1
    if last_line < line_count:
        output_lines.append(f"[Lines {first_line}-{last_line} of {line_count}. Next: offset={last_line + 1}.]")
    return ToolResult("\n".join(output_lines))


def write_file(workspace: Workspace, path: str, content: str) -> ToolResult:
    """Create or overwrite a file, creating parent directories. To change part of one, use edit_file."""
    path = resolve_write_path(workspace.worktree, path)
    exists = (workspace.worktree.root / path).exists()
    old_text = DecodedText.from_bytes(_read_bytes(workspace, path)) if exists else None
    _write_bytes(workspace, path, (old_text or DecodedText("")).encode_rewrite(content))
    return ToolResult(f"{'Replaced' if exists else 'Created'} {path}.", f"{'Rewrite' if exists else 'Add'} {path}")


def edit_file(workspace: Workspace, path: str, old_text: str, new_text: str, replace_all: bool = False) -> ToolResult:
    """Replace old_text with new_text. old_text must match exactly, indentation included, and only once unless
    replace_all is set. Line endings and encoding are preserved."""
    path = resolve_write_path(workspace.worktree, path)
    text = _decode_text(path, _read_bytes(workspace, path))
    content, starts = replace_text(text.content, old_text, new_text, replace_all)
    _write_bytes(workspace, path, text.encode_edit(content))
    location = f"at line {get_line_number(text.content, starts[0])}" if len(starts) == 1 else f"in {len(starts)} places"
    return ToolResult(f"Edited {path} {location}.", f"Edit {path}")


def delete_file(workspace: Workspace, path: str) -> ToolResult:
    """Delete a file or directory"""
    path = resolve_write_path(workspace.worktree, path, follow_symlinks=False)
    full_path = _require_existing_path(workspace, path)
    workspace.changes.modified_paths.update(_list_files_at(workspace, path))
    if full_path.is_dir() and not full_path.is_symlink():
        shutil.rmtree(full_path)
    else:
        full_path.unlink()
    remove_empty_parents(workspace.worktree.root, path)
    return ToolResult(f"Deleted {path}.", f"Delete {path}")


def move_file(workspace: Workspace, source: str, destination: str) -> ToolResult:
    """Move or rename a file or directory. destination is the full new path, and must not exist."""
    new_name = os.path.basename(destination.rstrip("/"))
    source = resolve_write_path(workspace.worktree, source, follow_symlinks=False)
    destination = resolve_write_path(workspace.worktree, destination, follow_symlinks=False)
    old_path, new_path = _require_existing_path(workspace, source), workspace.worktree.root / destination
    if destination == source and new_name != old_path.name and new_name.casefold() == old_path.name.casefold():
        # The file system ignores letter case, and only the case is to change.
        new_path = old_path.with_name(new_name)
        destination = str(new_path.relative_to(workspace.worktree.root))
    elif os.path.lexists(new_path):
        raise ToolCallError(f"{destination} exists. Give the whole new path, or delete what is there first.")
    if new_path.is_relative_to(old_path):
        raise ToolCallError(f"{source} cannot move into itself.")
    moved_paths = _list_files_at(workspace, source)
    new_path.parent.mkdir(parents=True, exist_ok=True)
    old_path.rename(new_path)
    workspace.changes.modified_paths.update(moved_paths, (destination + path[len(source) :] for path in moved_paths))
    remove_empty_parents(workspace.worktree.root, source)
    return ToolResult(f"Moved {source} to {destination}.", f"Move {source} to {destination}")


def _require_existing_path(workspace: Workspace, path: str) -> Path:
    full_path = workspace.worktree.root / path
    if os.path.lexists(full_path):
        return full_path
    paths_by_name: dict[str, list[str]] = {}
    for tracked_path in workspace.worktree.get_git().read_fields("ls-files", "-z"):
        paths_by_name.setdefault(os.path.basename(tracked_path).casefold(), []).append(tracked_path)
    name = full_path.name.casefold()
    if not (similar := paths_by_name.get(name)):
        close_names = get_close_matches(name, list(paths_by_name)[:5000], cutoff=0.75)
        similar = [paths_by_name[close_name][0] for close_name in close_names]
    raise ToolCallError(f"{path} does not exist." + (f" Did you mean {' or '.join(similar[:3])}?" if similar else ""))


def _read_bytes(workspace: Workspace, path: str) -> bytes:
    objects = workspace.worktree.repo.objects
    if path.startswith(f"{PLANS_DIR}/") and (record := get_file_entry(objects, workspace.worktree.tree, path)):
        return objects.read_object(record.id)  # plan records are not checked out
    full_path = _require_existing_path(workspace, path)
    if not full_path.is_file():
        raise ToolCallError(f"{path} is not a file." + (" Use list_files." if full_path.is_dir() else ""))
    if full_path.stat().st_size > MAX_BLOB_BYTES:
        raise ToolCallError(f"{path} is over {MAX_BLOB_BYTES // 2**20} MiB. Use search_files or a command.")
    workspace.accessed_paths.add(path)
    return full_path.read_bytes()


def _decode_text(path: str, data: bytes) -> DecodedText:
    if not (text := DecodedText.from_bytes(data)):
        raise ToolCallError(f"{path} is a binary file of {len(data):,} bytes.")
    return text


def _write_bytes(workspace: Workspace, path: str, data: bytes) -> None:
    full_path = workspace.worktree.root / path
    full_path.parent.mkdir(parents=True, exist_ok=True)
    if full_path.exists() and full_path.stat().st_nlink > 1:
        # A command may have hard-linked an external file, which an in-place write would also change.
        mode = full_path.stat().st_mode
        full_path.unlink()
        full_path.touch(mode)
    full_path.write_bytes(data)
    workspace.changes.modified_paths.add(path)


def _list_files_at(workspace: Workspace, path: str) -> list[str]:
    root = workspace.worktree.root
    if (root / path).is_symlink() or not (root / path).is_dir():
        return [path]
    return [str(item.relative_to(root)) for item in (root / path).rglob("*") if item.is_symlink() or not item.is_dir()]


def _authorize_write(workspace: Workspace, request_id: str, arguments: dict[str, Any]) -> None:
    """Authorize every affected path: both sides of a move, and each file in a directory."""
    writes_content = "content" in arguments or "new_text" in arguments
    raw_paths = [arguments[key] for key in ("path", "source", "destination") if key in arguments]
    argument_paths = [resolve_write_path(workspace.worktree, path, writes_content) for path in raw_paths]
    source, *destinations = argument_paths
    paths = [source] if writes_content else _list_files_at(workspace, source)
    paths += [destination + path[len(source) :] for destination in destinations for path in paths]
    for path in paths:
        if reason := workspace.allowances.get_denial_reason(path):
            raise ToolCallError(f"You cannot change {path}: {reason}. Find another way, or report you are blocked.")
    for topic in sorted({topic for path in paths if (topic := workspace.allowances.get_approval_topic(path))}):
        question = _format_approval_prompt(argument_paths, paths, arguments)
        workspace.approvals.require_approval(f"{request_id} {topic}", question, topic)


def _format_approval_prompt(argument_paths: list[str], paths: list[str], arguments: dict[str, Any]) -> str:
    def prefix_lines(prefix: str, key: str) -> str:
        return "".join(f"\n{prefix}{line}" for line in arguments[key].splitlines())

    if "content" in arguments:
        return f"Write {argument_paths[0]}?{prefix_lines('+', 'content')}"
    if "new_text" in arguments:
        location = f"{argument_paths[0]}, everywhere" if arguments["replace_all"] else argument_paths[0]
        return f"Edit {location}?{prefix_lines('-', 'old_text')}{prefix_lines('+', 'new_text')}"
    if len(argument_paths) > 1:
        return f"Move {argument_paths[0]} to {argument_paths[1]}?"
    return "Delete this?" + "".join(f"\n{path}" for path in paths)


TOOLS = [
    FunctionTool("read_file", read_file),
    FunctionTool("write_file", write_file, can_write=True, authorize=_authorize_write),
    FunctionTool("edit_file", edit_file, can_write=True, authorize=_authorize_write),
    FunctionTool("delete_file", delete_file, can_write=True, authorize=_authorize_write),
    FunctionTool("move_file", move_file, can_write=True, authorize=_authorize_write),
]
