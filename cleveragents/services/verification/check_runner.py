"""Running the checks that are programs against a commit."""

import json
import re
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cleveragents.core.concurrency import run_concurrently
from cleveragents.core.errors import EXIT_WAITING, Error, PlanCommand
from cleveragents.definitions import validators
from cleveragents.definitions.schemas import Validation
from cleveragents.plans.check import Check, cache_verdict, has_passed
from cleveragents.sandbox.layout import CommandResult
from cleveragents.tools.custom.programs import CustomTool
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.tool import Tool, ToolArguments
from cleveragents.tools.tool_registry import get_tool_registry
from cleveragents.tools.workspace import Workspace

MAX_CHECK_ITERATIONS = 3
EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND = 126, 127
# The errors that launchers print when the module, script or target to run is missing or cannot be parsed.
LAUNCH_FAILURE_PATTERN = re.compile(
    r"^\S*python\S*: (No module named|can't open file)|Missing script|no such command|No rule to make target"
    r"|syntax error near unexpected|unexpected EOF while looking|Syntax error: ",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Verdict:
    check: Check
    passed: bool
    reason: str = ""  # a short summary
    output: str = ""
    is_unrunnable: bool = False
    data: Any = None


def run_checks(workspace: Workspace, checks: Sequence[Check], timeout: float) -> list[Verdict]:
    """Run `checks` on the workspace's commit. If one changes tracked files, commit that and run them all again."""
    repo, tree, commit = workspace.worktree.repo, workspace.code_tree, workspace.worktree.commit
    pending = [check for check in checks if not has_passed(repo, check, tree, workspace.plan_id)]
    verdicts: dict[str, Verdict] = {}

    def run_in_new_workspace(check: Check) -> None:
        with workspace.factory.open_workspace(commit) as scratch:
            verdict = _run_check(scratch, check, timeout)
            if not _has_tracked_changes(scratch):
                _record_verdict(scratch, verdict, tree)
                verdicts[check.name] = verdict

    def run_in_workspace(check: Check) -> Verdict:
        old_tree, verdict = workspace.code_tree, _run_check(workspace, check, timeout)
        if not _commit_check_changes(workspace, check):
            _record_verdict(workspace, verdict, old_tree)
            verdicts[check.name] = verdict
        return verdict

    if len(pending) > 1 and _can_run_concurrently(workspace):
        jobs: list[Callable[[], object]] = [partial(run_in_workspace, pending[0])]
        run_concurrently(jobs + [partial(run_in_new_workspace, check) for check in pending[1:]])
    for _ in range(MAX_CHECK_ITERATIONS):
        if workspace.code_tree != tree:
            tree, verdicts = workspace.code_tree, {}
        for check in checks:
            if check.name not in verdicts and not has_passed(repo, check, tree, workspace.plan_id):
                last_verdict = run_in_workspace(check)
                if workspace.code_tree != tree:
                    break
        else:
            return [verdicts.get(check.name) or Verdict(check, passed=True, reason=check.message) for check in checks]
    return [replace(last_verdict, passed=False, reason="it changes tracked files every time that it runs")]


def run_checks_at_commit(workspace: Workspace, checks: Sequence[Check], timeout: float, commit: str) -> list[Verdict]:
    """Run `checks` on `commit`, such as the base, and then restore the workspace."""
    original_commit, verdicts = workspace.worktree.commit, []
    for check in checks:
        workspace.reset_worktree(commit)
        verdicts.append(_run_check(workspace, check, timeout, on_base=True))
    workspace.reset_worktree(original_commit)
    return verdicts


def _can_run_concurrently(workspace: Workspace) -> bool:
    """Return False if two suites could collide on a port. Only bubblewrap gives each its own network namespace."""
    has_shared_network = workspace.sandbox_settings.network or workspace.backend == "off"
    return workspace.backend == "bubblewrap" or (workspace.backend is not None and not has_shared_network)


def find_missing_program(workspace: Workspace, check: Check) -> str | None:
    """Return the program that `check` starts with, if it is not installed. This runs none of the project's code."""
    match = re.match(r"\s*([\w.+-]+)(\s|$)", check.command)
    if not match or shutil.which(match[1]) or workspace.sandbox_settings.network or not workspace.backend:
        return None
    directory = check.folder if workspace.worktree.repo.objects.get_entry(workspace.worktree.tree, check.folder) else ""
    result = workspace.run_command(f"command -v -- {match[1]}", 60, cwd=directory, read_only=True)
    return match[1] if result.exit_code else None


def _record_verdict(workspace: Workspace, verdict: Verdict, code_tree: str) -> None:
    plan_id = workspace.plan_id if workspace.sandbox.depends_on_plan() else ""
    cache_verdict(workspace.worktree.repo, verdict.check, code_tree, verdict.passed, plan_id)


def _has_tracked_changes(workspace: Workspace) -> bool:
    worktree = workspace.worktree
    return any(worktree.repo.objects.get_entry(worktree.tree, path) for path in worktree.list_changed_paths())


def _commit_check_changes(workspace: Workspace, check: Check) -> bool:
    subject, trailers = f"Keep what the check changed: {check.name}", {"Plan": workspace.plan_id, "Tool": "check"}
    return bool(workspace.commit_changes(subject, trailers, allow_new_files=False).commit)


def _run_check(workspace: Workspace, check: Check, timeout: float, on_base: bool = False) -> Verdict:
    try:
        workspace.authorize_command(f"check {workspace.code_tree} {check.name}", check.name)
    except ToolCallError:
        hint = t"Allow it with {PlanCommand('execute', '--sandbox off')}, or install bubblewrap."
        raise Error("not_allowed", f"The check `{check.name}` was not allowed to run.", hint, EXIT_WAITING) from None
    workspace.reset_worktree()
    workspace.events.emit_event("checking", name=check.name, on_base=on_base)
    start_time = time.monotonic()
    if not (workspace.worktree.root / check.folder).is_dir():
        output = f"{check.folder}, where the check runs, is not in the commit."
        verdict = Verdict(check, False, "no directory", output, is_unrunnable=True)
    else:
        with workspace.sandbox.isolate_check():
            if check.kind == "validation":
                verdict = _run_validation(workspace, check, timeout)
            else:
                result = workspace.run_command(check.command, timeout, cwd=check.folder)
                verdict = _build_exit_code_verdict(check, result)
    workspace.events.emit_event(
        "check",
        name=check.name,
        on_base=on_base,
        seconds=round(time.monotonic() - start_time, 2),
        passed=verdict.passed,
        how=verdict.reason,
        output=verdict.output,
        data=verdict.data,
    )
    return verdict


def _build_exit_code_verdict(check: Check, result: CommandResult) -> Verdict:
    if result.exit_code == 0:
        return Verdict(check, True, "", result.output)
    if result.denial:
        raise Error("sandbox_denied", f"The sandbox stopped the check `{check.name}`.", result.denial, EXIT_WAITING)
    has_launch_error = bool(LAUNCH_FAILURE_PATTERN.search(result.output[:500]))
    is_unrunnable = has_launch_error or result.exit_code in (EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND)
    reason = "it timed out" if result.timed_out else f"exit code {result.exit_code}"
    return Verdict(check, False, reason, result.output, is_unrunnable)


def _run_validation(workspace: Workspace, check: Check, timeout: float) -> Verdict:
    def call_tool(tool: Tool, arguments: ToolArguments) -> ToolResult:
        try:
            return tool.execute_call(workspace, tool.validate_arguments(arguments), call_tool)
        except ToolCallError as error:
            return ToolResult(str(error), is_error=True)

    validation: Validation = workspace.definitions.get_definition("validation", check.subject)
    get_tool = get_tool_registry(workspace).get_tool
    tool = get_tool(validation.wraps) if validation.wraps else CustomTool(validation, get_tool)
    if isinstance(tool, CustomTool):
        tool = CustomTool(tool.definition, get_tool, check.folder, validation.timeout or timeout)
    result = call_tool(tool, validation.args)
    value, process_result = result.value, tool.last_process_result if isinstance(tool, CustomTool) else None
    if validation.transform:
        if value is None:
            exit_code = process_result.exit_code if process_result else int(result.is_error)
            value = {"output": result.text, "exit_code": exit_code}
        try:
            value = validators.evaluate_query(validation.transform, value)
        except (ValueError, TypeError) as error:
            return Verdict(check, False, "its transform failed", f"{error}\n{result.text}")
        value = value if isinstance(value, dict) else {"passed": value}
    elif not (isinstance(value, dict) and "passed" in value):
        if process_result and process_result.exit_code:
            return replace(_build_exit_code_verdict(check, process_result), output=result.text)
        # A validation written in Python can fail by returning False.
        return Verdict(check, not result.is_error and not (validation.code and value is False), "", result.text)
    if not isinstance(value.get("passed"), bool):
        return Verdict(check, False, "`passed` is neither true nor false", result.text)
    message, data = str(value.get("message") or ""), value.get("data")
    # Without a transform, a nonzero exit code overrides `passed: true`.
    passed = value["passed"] and (bool(validation.transform) or not result.is_error)
    return Verdict(check, passed, message, json.dumps(data) if data is not None else result.text, data=data)
