"""The tool that runs commands."""

import re
from typing import Annotated, Any

from pydantic import Field

from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.tool import FunctionTool
from cleveragents.tools.workspace import Workspace

MAX_COMMAND_BYTES = 100_000  # Linux limits one argument to 128 KiB
GIT_WRITE_PATTERN = re.compile(
    r"\bgit\b[^;&|\n]*?\s(add|am|branch|checkout|cherry-pick|commit|config|merge|mv|pull|push|rebase|reset|restore"
    r"|revert|rm|stash|switch|tag|worktree)\b"
)
GIT_READ_ONLY_NOTICE = (
    "[git is read-only here: the user's refs, stash and config cannot change, and your edits are committed for you. "
    "To undo one, edit the file, or use `git show COMMIT:PATH > PATH`.]"
)
Timeout = Annotated[float, Field(gt=0, description="Seconds")]
NetworkFlag = Annotated[bool, Field(description="Ask the user for the network, to add a package")]


def run_command(workspace: Workspace, command: str, timeout: Timeout = 120, network: NetworkFlag = False) -> ToolResult:
    """Run a shell command from the repository's root, with no input and no terminal. Returns its output and exit
    code. Only files persist to the next command, and background processes are killed."""
    result = workspace.run_command(command, min(timeout, 86400), network=network)
    timeout_notice = f"Stopped after {timeout:g} s. Set a longer timeout if it needs one." if result.timed_out else ""
    notes = [f"[{timeout_notice or f'Exit code {result.exit_code}'}]"]
    if result.denial:
        notes.append(f"[Caused by the sandbox, not by the code: {result.denial}]")
    if GIT_WRITE_PATTERN.search(command):
        notes.append(GIT_READ_ONLY_NOTICE)
    text = "\n".join([result.output.rstrip(), *notes]).lstrip("\n")
    return ToolResult(text, f"Run {command}", is_error=result.timed_out or result.exit_code != 0)


def _authorize_command(workspace: Workspace, request_id: str, arguments: dict[str, Any]) -> None:
    if "\0" in arguments["command"] or len(arguments["command"].encode()) > MAX_COMMAND_BYTES:
        raise ToolCallError("That command is too long, or has a NUL character. Write it to a file and run that.")
    workspace.authorize_command(request_id, arguments["command"], arguments["network"])


RUN_COMMAND = FunctionTool("run_command", run_command, is_interruptible=True, authorize=_authorize_command)
