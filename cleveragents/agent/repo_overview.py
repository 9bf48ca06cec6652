"""The repo overview in a conversation's first message, which saves the model its initial tool calls."""

from collections import deque

from cleveragents.agent import prompts
from cleveragents.definitions.schemas import ContextConfig
from cleveragents.git.objects import EXECUTABLE_MODE, FILE_MODE, TREE_MODE, ObjectStore
from cleveragents.tools.permissions.allowances import is_glob_match
from cleveragents.tools.text import DecodedText, truncate_middle
from cleveragents.tools.workspace import Workspace

CHARS_PER_TOKEN = 3
MAX_DIRECTORY_ENTRIES = 30


def render_outline(objects: ObjectStore, tree: str, max_tokens: int, exclude_patterns: list[str]) -> str:
    """Return one line per directory of `tree`, in breadth-first order, up to `max_tokens`."""
    lines: list[str] = []
    remaining_chars, directories = max_tokens * CHARS_PER_TOKEN, deque([("", tree)])
    while directories:
        prefix, tree_id = directories.popleft()
        children = objects.iter_entries(tree_id)
        entries = [(name, entry) for name, entry in children if not is_glob_match(prefix + name, exclude_patterns)]
        entries.sort(key=lambda item: (item[0].startswith("."), item[1].mode != TREE_MODE))
        names = [f"{name}/" if entry.mode == TREE_MODE else name for name, entry in entries[:MAX_DIRECTORY_ENTRIES]]
        line = f"{prefix or './'}: {' '.join(names)}"
        if len(entries) > len(names):
            line += f" (+{len(entries) - len(names)})"
        if len(line) > remaining_chars:
            return "\n".join(lines or [line[:remaining_chars].rpartition(" ")[0]])
        lines.append(line)
        remaining_chars -= len(line) + 1
        for name, entry in entries:
            if entry.mode == TREE_MODE and not name.startswith("."):
                directories.append((f"{prefix}{name}/", entry.id))
    return "\n".join(lines)


def render_included_files(workspace: Workspace, context_config: ContextConfig) -> str:
    """Render the files that `context_config` includes. They come from the commit, so none is ignored or external."""
    repo, remaining_chars = workspace.worktree.repo, context_config.max_context_tokens * CHARS_PER_TOKEN
    paths = repo.git.read_fields("ls-tree", "-r", "-z", "--name-only", workspace.code_tree)
    globs = (*context_config.include_files, *context_config.include_dirs)
    attachments = []
    for path in dict.fromkeys(path for glob in globs for path in paths if glob == "." or is_glob_match(path, [glob])):
        entry = repo.objects.get_entry(workspace.code_tree, path)
        if remaining_chars <= 0 or not entry or entry.mode not in (FILE_MODE, EXECUTABLE_MODE):
            continue
        if decoded := DecodedText.from_bytes(repo.objects.read_object(entry.id)):
            text = truncate_middle(decoded.content.replace("\r\n", "\n").strip(), max(remaining_chars, 2))
            attachments.append(prompts.render_prompt("attachment", name=path, text=text))
            remaining_chars -= len(decoded.content)
    return "\n\n".join(attachments)


def render_diff(workspace: Workspace, start_tree: str) -> str:
    git, max_chars = workspace.worktree.repo.git, workspace.max_output_chars
    patch = git("diff-tree", "-r", "-p", "-M", start_tree, workspace.code_tree)
    if len(patch) <= max_chars:
        return patch or "(nothing has changed)"
    # A truncated diff must still list every changed file.
    names = git("diff-tree", "-r", "-M", "--name-status", start_tree, workspace.code_tree)
    return f"{truncate_middle(names, max_chars // 4)}\n\n{truncate_middle(patch, max_chars * 3 // 4)}"
