"""The MCP server. The caller is a model, so results are short, and tools that need user consent are off by default."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations
from pydantic import BaseModel, ConfigDict, Field

from cleveragents import __version__
from cleveragents.agent import prompts
from cleveragents.api import Client, Comment, Decision, Error, Event, Options, Status
from cleveragents.api.client import POLL_SECONDS
from cleveragents.api.models import ApprovalQuestion, ChangeStats, CheckVerdict, ModelUsage, RequiredAction
from cleveragents.core.constants import ProcessingState
from cleveragents.git.repo import format_single_line
from cleveragents.plans.local.options import MAX_TEXT_BYTES
from cleveragents.services.execution.correction import CorrectionMode
from cleveragents.tools.text import truncate_middle

MAX_DIFF_CHARS = 40_000
MAX_FILES = 100
READ_ONLY = ToolAnnotations(read_only_hint=True, open_world_hint=False)
ADDITIVE = ToolAnnotations(read_only_hint=False, destructive_hint=False)
DESTRUCTIVE = ToolAnnotations(read_only_hint=False, destructive_hint=True)

PlanName = Annotated[str, Field(description="The plan's id or name")]
RequestId = Annotated[str, Field(description="From its question")]
Revision = Annotated[str, Field(description="From the status you read")]
AfterSeq = Annotated[int, Field(ge=0, description="The last seq seen")]
PlanCount = Annotated[int, Field(ge=1, le=1000)]
LimitedText = Annotated[str, Field(max_length=MAX_TEXT_BYTES)]  # the same limit as in `Options`


class PlanRow(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    title: str
    processing_state: ProcessingState
    needs: RequiredAction | None


class CompactStatus(PlanRow):
    reason: str
    summary: str
    output: Any
    branch: str
    checks: list[CheckVerdict]
    flags: list[str]
    question: ApprovalQuestion | None
    changes: list[ChangeStats] = Field(description=f"The first {MAX_FILES}")
    files_changed: int = 0
    usage: ModelUsage
    revision: str


class TraceStep(BaseModel):
    seq: int
    type: str
    text: str


def serve_mcp(client: Client) -> None:
    """Serve `client` on standard input and output until the peer closes them."""
    instructions = prompts.render_prompt("mcp")
    server = MCPServer("cleveragents", version=__version__, instructions=instructions, log_level="WARNING")
    _register_read_tools(server, client)
    _register_write_tools(server, client)
    if client.may_apply:

        @server.tool(name="apply_plan", annotations=DESTRUCTIVE)
        def apply_plan(plan: PlanName, revision: Revision) -> CompactStatus:
            """Merge a plan into the user's branch. A flagged plan is refused: the user must apply it."""
            return _call_for_status(client.apply, plan, revision)

    if client.may_approve:

        @server.tool(name="approve", annotations=DESTRUCTIVE)
        def approve(plan: PlanName, request: RequestId) -> CompactStatus:
            """Approve a plan's pending request, once."""
            return _call_for_status(client.approve, plan, request)

        @server.tool(name="deny", annotations=ADDITIVE)
        def deny(plan: PlanName, request: RequestId, reason: str = "") -> CompactStatus:
            """Deny a plan's pending request. The plan resumes and receives the reason."""
            return _call_for_status(client.deny, plan, request, reason)

    # On the main thread, a signal would stop the event loop, which would then block forever on reading standard input.
    ThreadPoolExecutor(1).submit(server.run).result()


def _register_read_tools(server: MCPServer, client: Client) -> None:
    @server.tool(name="list_plans", annotations=READ_ONLY)
    def list_plans(state: ProcessingState | None = None, limit: PlanCount = 50) -> list[PlanRow]:
        """The repo's plans, newest first."""
        with _convert_errors():
            return [PlanRow.model_validate(plan) for plan in client.plans(state)[::-1][:limit]]

    @server.tool(name="plan_status", annotations=READ_ONLY)
    def plan_status(plan: PlanName) -> CompactStatus:
        """Get a plan's state, checks, changed files and required action."""
        return _call_for_status(client.status, plan)

    @server.tool(name="wait_for_plan", annotations=READ_ONLY)
    async def wait_for_plan(
        plan: PlanName, context: Context, seconds: Annotated[float, Field(ge=0, le=3600)] = 50
    ) -> CompactStatus:
        """Wait until a plan stops. If it is still `processing` after that many seconds, call this again."""
        deadline = time.monotonic() + seconds
        with _convert_errors():
            poller = await asyncio.to_thread(client.watch, plan)
            while poller.is_running and time.monotonic() < deadline:
                if steps := await asyncio.to_thread(lambda: list(_convert_to_steps(poller.read_new_events()))):
                    await context.report_progress(steps[-1].seq, message=format_single_line(steps[-1].text, 200))
                await asyncio.sleep(POLL_SECONDS)
        return await asyncio.to_thread(_call_for_status, client.status, plan)

    @server.tool(name="plan_diff", annotations=READ_ONLY, structured_output=False)
    def plan_diff(plan: PlanName, paths: list[str] = [], offset: Annotated[int, Field(ge=0)] = 0) -> str:
        """A plan's changes as a patch, or only those to some paths. A long one ends with the offset of the rest."""
        with _convert_errors():
            patch = client.diff(plan, paths=paths)
        end = offset + MAX_DIFF_CHARS
        if len(patch) <= end:
            return patch[offset:] or (f"The patch ends at offset {len(patch)}." if patch else "No changes.")
        end = patch.rfind("\n", offset, end) + 1 or end
        return f"{patch[offset:end]}[{len(patch) - end:,} more characters: call again with offset={end}]"

    @server.tool(name="plan_trace", annotations=READ_ONLY)
    def plan_trace(plan: PlanName, after: AfterSeq = 0) -> list[TraceStep]:
        """A plan's messages and actions, 100 steps per call."""
        with _convert_errors():
            return list(_convert_to_steps(client.trace(plan, after)))[:100]

    @server.tool(name="plan_decisions", annotations=READ_ONLY)
    def plan_decisions(plan: PlanName) -> list[Decision]:
        """A plan's decisions and their rationales."""
        with _convert_errors():
            return client.decisions(plan)


def _register_write_tools(server: MCPServer, client: Client) -> None:
    @server.tool(name="start_plan", annotations=ADDITIVE)
    def start_plan(
        goal: Annotated[str, Field(description="The whole task. The agent sees nothing of your conversation")],
        checks: Annotated[list[LimitedText], Field(description="Commands that must pass, such as `pytest -q`")] = [],
        invariants: Annotated[list[LimitedText], Field(description="Rules that must hold")] = [],
        base: Annotated[LimitedText | None, Field(description="A branch or commit to start from, not HEAD")] = None,
        dirty: Annotated[bool, Field(description="Include the checkout's uncommitted changes")] = False,
        max_cost: Annotated[float | None, Field(description="US dollars, up to the configured limit")] = None,
    ) -> CompactStatus:
        """Start an agent on a coding task, on its own branch, in the background."""
        options = Options(checks=checks, invariants=invariants, base=base, dirty=dirty, max_cost=max_cost)
        return _call_for_status(client.start, goal, options)

    @server.tool(name="prompt_plan", annotations=ADDITIVE)
    def prompt_plan(plan: PlanName, text: str = "", comments: list[Comment] = []) -> CompactStatus:
        """Answer a plan's question, steer it while it runs, or ask a finished one for more."""
        return _call_for_status(client.prompt, plan, text, comments)

    @server.tool(name="correct_decision", annotations=DESTRUCTIVE)
    def correct_decision(decision: str, guidance: str, mode: CorrectionMode = "revert") -> CompactStatus:
        """Correct a plan's decision. `revert` redoes the work from that decision on; `append` adds a fix."""
        return _call_for_status(client.correct, decision, guidance, mode)

    @server.tool(name="cancel_plan", annotations=DESTRUCTIVE)
    def cancel_plan(plan: PlanName, reason: str = "") -> CompactStatus:
        """Close a plan permanently, stopping it if running. Its branch stays."""
        return _call_for_status(client.cancel, plan, reason)


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise ToolError(f"{truncate_middle(error.message, 4000)} {error.hint} ({error.code})") from None


def _call_for_status(method: Callable[..., Status], *arguments: Any) -> CompactStatus:
    with _convert_errors():
        status = method(*arguments)
    update = {"changes": status.changes[:MAX_FILES], "flags": status.flags[:MAX_FILES]}
    return CompactStatus.model_validate(status).model_copy(update=update | {"files_changed": len(status.changes)})


def _convert_to_steps(events: Iterable[Event]) -> Iterator[TraceStep]:
    for event in events:
        match event.model_dump():
            case {"type": "reply" | "tool_result", "message": {"text": text}}:
                pass
            case {"type": "tool_call", "tool": tool, "arguments": arguments}:
                text = f"{tool} {arguments}"
            case {"type": "check", "name": name, "passed": passed, "output": output}:
                text = f"{name}: passed" if passed else f"{name}: failed\n{output}"
            case {"type": "state", "phase": phase, "state": state}:
                text = f"{phase}: {state}"
            case {"subject": text} | {"text": text} | {"reason": text}:
                pass
            case _:
                continue
        if text:
            yield TraceStep(seq=event.seq, type=event.type, text=truncate_middle(text, 400))
