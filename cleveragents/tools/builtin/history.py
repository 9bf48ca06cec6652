"""The read-only git tools of the builtin/git skill."""

import re
from typing import Annotated

from pydantic import Field

from cleveragents.core.constants import PLANS_DIR
from cleveragents.tools.permissions.paths import ToolCallError, resolve_path
from cleveragents.tools.result import ToolResult
from cleveragents.tools.tool import FunctionTool
from cleveragents.tools.workspace import Workspace

# The stash and rescue refs hold work that the user has not shared. A file system may ignore the case of their names.
PRIVATE_REF_PATTERN = r"(?i)(main-worktree/|worktrees/[^/]+/)?(refs/)?(stash|cleveragents/rescue/.*)"
Revision = Annotated[str, Field(description="A branch, tag or commit. HEAD is this plan's latest commit")]
LogLimit = Annotated[int, Field(ge=1, le=500)]
PositiveInt = Annotated[int, Field(ge=1)]


def show_git_status(workspace: Workspace) -> ToolResult:
    """List the files that this plan has added (A), changed (M), deleted (D) or renamed (R)."""
    changes = _run_git(workspace, "diff-tree", "-r", "-M", "--name-status", workspace.base, workspace.worktree.commit)
    return ToolResult(changes or "This plan has changed nothing yet.")


def show_git_diff(workspace: Workspace, base: Revision = "", head: Revision = "HEAD", path: str = "") -> ToolResult:
    """Show the changes on head since it left base. By default, all that this plan has changed."""
    tip, base_commit = _resolve_commit(workspace, head), _resolve_commit(workspace, base)
    start = workspace.worktree.repo.find_merge_base(base_commit, tip) or base_commit
    return ToolResult(_run_git(workspace, "diff-tree", "-r", "-p", "-M", start, tip, path=path) or "No differences.")


def show_git_log(workspace: Workspace, revision: Revision = "HEAD", path: str = "", limit: LogLimit = 20) -> ToolResult:
    """List commits, newest first."""
    options = (f"-{limit}", "--no-show-signature", "--no-color", "--date=short", "--format=%h %ad %an: %s")
    log = _run_git(workspace, "log", *options, _resolve_commit(workspace, revision), path=path)
    return ToolResult(log or "No commits.")


def show_git_blame(workspace: Workspace, path: str, offset: PositiveInt = 1, limit: PositiveInt = 200) -> ToolResult:
    """Show the commit and author that last changed each line of a file."""
    options = ("--no-textconv", "--date=short", f"-L{offset},+{limit}")
    return ToolResult(_run_git(workspace, "blame", *options, workspace.worktree.commit, path=path))


def _resolve_commit(workspace: Workspace, revision: str) -> str:
    if not revision:
        return workspace.base
    name = re.split(r"[~^:]|@\{", revision, maxsplit=1)[0]
    expression = workspace.worktree.commit + revision.removeprefix("HEAD") if name == "HEAD" else revision
    # `:/TEXT` searches the commit messages of every ref, including the private ones.
    is_forbidden = "\0" in revision or revision.startswith(":") or re.fullmatch(PRIVATE_REF_PATTERN, name)
    if is_forbidden or not (commit := workspace.worktree.repo.resolve_commit(expression)):
        raise ToolCallError(f"{revision} is not a branch, tag or commit.")
    return commit


def _run_git(workspace: Workspace, *args: str, path: str = "") -> str:
    git = workspace.worktree.repo.git
    if not path:
        git = git.with_env(GIT_LITERAL_PATHSPECS="0")
    pathspec = resolve_path(workspace.worktree, path) if path else f":(exclude){PLANS_DIR}"
    process = git.run_command(*args, "--", pathspec, ok_codes=None)
    if process.returncode:
        raise ToolCallError(process.stderr.decode(errors="replace").strip())
    return process.stdout.decode(errors="replace").rstrip("\n")


TOOLS = [
    FunctionTool("git_status", show_git_status),
    FunctionTool("git_diff", show_git_diff),
    FunctionTool("git_log", show_git_log),
    FunctionTool("git_blame", show_git_blame),
]
