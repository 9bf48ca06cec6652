"""Creating a plan from a conversation, which is the only way in which a chat changes files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from cleveragents.agent import prompts
from cleveragents.core.errors import Error
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.plan import Plan
from cleveragents.plans.review import PlanReview
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.chat.store import ChatSession
from cleveragents.services.creation import action_resolver
from cleveragents.services.creation.goal import sanitize_text
from cleveragents.services.plan_context import PlanContext, UserInterface
from cleveragents.services.plan_service import PlanService
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.text import truncate_middle
from cleveragents.tools.tool import FunctionTool
from cleveragents.tools.workspace import Workspace

MAX_CONTEXT_CHARS = 12_000  # of the conversation that is attached to a new plan


@dataclass(frozen=True)
class ChangeRequest:
    goal: str
    separate: bool


def request_change(
    workspace: Workspace,
    goal: Annotated[str, Field(description="A short title, then on further lines all that the agent needs to know")],
    separate: Annotated[bool, Field(description="Start a new plan although one is open")] = False,
) -> ToolResult:
    """Have files changed. This starts a plan with the goal, or, if this conversation's plan is still open, gives it
    the goal as guidance: a correction, more work, or the answer to its question. It ends your turn."""
    if not sanitize_text(goal):
        raise ToolCallError("The goal is empty.")
    data = {"change": {"goal": goal, "separate": separate}, "report": {"status": "done", "summary": "", "evidence": []}}
    return ToolResult("Handed over. If a plan comes of it, the user's next message says where it stands.", data=data)


REQUEST_CHANGE = FunctionTool("request_change", request_change)


def list_session_plans(chat: ChatSession) -> list[Plan]:
    """Return the session's plans that still exist, oldest first."""
    plans, store = [], PlanStore(chat.repo)
    for name in chat.transcript.plan_names:
        with suppress(Error):
            plans.append(store.load_plan(name))
    return plans


def find_current_plan(chat: ChatSession) -> Plan | None:
    """Return the session's newest open plan, or else its newest plan."""
    plans = list_session_plans(chat)
    return next(reversed([plan for plan in plans if plan.is_open] or plans), None)


def describe_current_plan(chat: ChatSession) -> str:
    """Return the status of the current plan as text for the model, or an empty string."""
    if not (plan := find_current_plan(chat)):
        return ""
    details, verdicts = PlanReview(plan).build_details(), {True: "passed", False: "failed", None: "not run"}
    text = prompts.render_prompt(
        "chat_plan",
        title=details["title"],
        state="reverted" if details["reverted"] else details["processing_state"],
        branch=details["branch"],
        reason=details["reason"],
        summary=truncate_middle(details["summary"], 2000),
        checks="; ".join(f"{check['name']} ({verdicts[check['passed']]})" for check in details["checks"]),
        files=truncate_middle(", ".join(change["path"] for change in details["changes"]), 2000),
    )
    return text.replace("\n\n", "\n")


def send_to_open_plan(chat: ChatSession, change: ChangeRequest) -> Plan | None:
    """Send `change` as guidance to the open plan, unless it is `separate`. Return that plan without running it."""
    if change.separate or not (plan := find_current_plan(chat.read_journal())) or not plan.is_open:
        return None
    PlanService.send_guidance(plan, change.goal)
    return plan


@contextmanager
def start_plan(chat: ChatSession, change: ChangeRequest, ui: UserInterface) -> Iterator[PlanContext]:
    """Create a plan for `change` from the checkout, including uncommitted files, and yield its locked context."""
    transcript = chat.transcript
    history = "\n\n".join(f"[{item['role']}] {item['text']}" for item in transcript.messages if item["text"])
    options = PlanOptions(
        directory=chat.repo.relative_cwd,
        actors={"execution_actor": transcript.actor} if transcript.actor else {},
        checks=transcript.checks,
        attachments={"the conversation that led to this goal": truncate_middle(history, MAX_CONTEXT_CHARS)},
        include_uncommitted=True,
    )
    arguments = {"goal": change.goal}
    [resolved] = action_resolver.resolve_action(chat.repo, action_resolver.DEFAULT_ACTION, [], arguments, options)
    with ExitStack() as stack:
        with chat.lock_journal(ui.on_event) as events:  # released before the plan runs, so that the chat can continue
            context = stack.enter_context(PlanService.create_plan(resolved, options, ui))
            events.emit_event("plan", name=context.plan.name)
        yield context
