"""Persistent notes about the repo. Each is its own file, so it is reviewed in a diff and causes no merge conflict."""

import hashlib
import re
from dataclasses import replace

from cleveragents.core import config
from cleveragents.git.objects import FILE_MODE, TREE_MODE, ObjectStore
from cleveragents.tools.builtin import files
from cleveragents.tools.permissions.paths import NOTES_DIRECTORY, ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.tool import FunctionTool, ToolArguments
from cleveragents.tools.workspace import Workspace

MAX_NOTE_CHARS = 600
PLAN_TRAILER_PATTERN = re.compile(r"\s*^Plan: (\w+)\s*\Z", re.MULTILINE)


def propose_note(workspace: Workspace, text: str = "", retire: str = "") -> ToolResult:
    """Leave later plans a lasting, non-obvious fact about this repo, or retire a wrong note by its name."""
    subjects = []
    if retire:
        files.delete_file(workspace, _resolve_note_path(workspace, retire))
        subjects.append(f"Retire the note {retire}")
    if text := workspace.definitions.mask_variables(text.strip()):
        files.write_file(workspace, _build_note_path(text), f"{text}\n\nPlan: {workspace.plan_id}\n")
        subjects.append(f"Note: {text}")
    return ToolResult("Proposed. It is part of your diff.", "; ".join(subjects))


def read_notes(objects: ObjectStore, tree: str, max_chars: int) -> list[str]:
    """Return the notes that fit in `max_chars`, each prefixed with its name: those by users first, then the newest."""
    directory, notes = objects.get_entry(tree, NOTES_DIRECTORY), []
    for name, entry in objects.iter_entries(directory.id) if directory and directory.mode == TREE_MODE else ():
        if name.lower().endswith(".md") and entry.mode == FILE_MODE:
            path = f"{NOTES_DIRECTORY}/{name}"
            text = config.decode_text(objects.read_object(entry.id), path, config.COMMITTED_ENCODING_HINT)
            trailer = PLAN_TRAILER_PATTERN.search(text[-200:])
            if words := (text.removesuffix(trailer[0]) if trailer else text).split():
                notes.append((trailer[1] if trailer else "~", f"[{name[:-3]}] {' '.join(words)}"))
    selected_notes = []
    for _, note in sorted(notes, reverse=True):
        if len(note) <= max_chars:
            selected_notes.append(note)
            max_chars -= len(note) + 3
    return selected_notes


def _build_note_path(text: str) -> str:
    words = re.findall("[a-z0-9]+", text.lower())[:5]
    return f"{NOTES_DIRECTORY}/{'-'.join([*words, hashlib.sha256(text.strip().encode()).hexdigest()[:4]])[-60:]}.md"


def _resolve_note_path(workspace: Workspace, name: str) -> str:
    path = f"{NOTES_DIRECTORY}/{name.strip('[] ').removesuffix('.md')}.md"
    if "/" in name or not workspace.worktree.repo.objects.get_entry(workspace.worktree.tree, path):
        raise ToolCallError(f"There is no note named {name}.")
    return path


def _authorize_note(workspace: Workspace, request_id: str, arguments: ToolArguments) -> None:
    text, retire = workspace.definitions.mask_variables(arguments["text"].strip()), arguments["retire"]
    if len(text) > MAX_NOTE_CHARS or not (text or retire):
        raise ToolCallError(f"Give a text of up to {MAX_NOTE_CHARS} characters, a note to retire, or both.")
    paths = [_build_note_path(text)] if text else []
    if retire:
        paths.append(_resolve_note_path(workspace, retire))
    workspace.allowances = replace(workspace.allowances, note_paths=[*workspace.allowances.note_paths, *paths])
    for path in paths:
        if reason := workspace.allowances.get_denial_reason(path):
            raise ToolCallError(f"You cannot leave notes: {reason}.")
        if topic := workspace.allowances.get_approval_topic(path):
            question = f"Change the notes?\n+{text}\n-{retire}"
            workspace.approvals.require_approval(f"{request_id} {topic}", question, topic)


PROPOSE_NOTE = FunctionTool("propose_note", propose_note, can_write=True, authorize=_authorize_note)
