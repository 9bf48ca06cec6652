"""Tools with which an agent reports its strategy, decisions and status. The harness acts on their result data."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.tool import FunctionTool
from cleveragents.tools.workspace import Workspace

Confidence = Annotated[float, Field(ge=0, le=1)] | None
VerdictReason = Annotated[str, Field(description="If it fails: where, and what to change")]


class DecisionInput(BaseModel, defer_build=True):
    question: str
    chosen: str
    alternatives: list[str] = []
    rationale: str = ""
    confidence: Confidence = None


class TodoItem(BaseModel, defer_build=True):
    content: str
    status: str = Field(description="pending, in_progress or completed")


def submit_strategy(
    workspace: Workspace, summary: str, steps: list[str], decisions: list[DecisionInput] = []
) -> ToolResult:
    """End Strategize: say how you will reach the goal, in a few concrete steps. This unlocks editing."""
    if not workspace.is_strategizing:
        raise ToolCallError("Strategize is over. Track changes of course with write_todos and record_decision.")
    if not summary.strip():
        raise ToolCallError("The summary is empty.")
    data = {"strategy": {"summary": summary, "steps": steps}, "decisions": [item.model_dump() for item in decisions]}
    return ToolResult("Strategy recorded. Execute has begun: implement it with tools, then call report.", data=data)


def record_decision(
    workspace: Workspace,
    question: str,
    chosen: str,
    alternatives: list[str] = [],
    rationale: str = "",
    confidence: Confidence = None,
) -> ToolResult:
    """Record a choice that a reviewer might ask about, and why you made it."""
    decision = {"question": question, "chosen": chosen, "alternatives": alternatives, "rationale": rationale}
    return ToolResult("Recorded.", data={"decisions": [{**decision, "confidence": confidence}]})


def write_todos(workspace: Workspace, todos: list[TodoItem]) -> ToolResult:
    """Replace your todo list. Use it for work of several steps, and keep it current."""
    return ToolResult("Todos updated.", data={"todos": [todo.model_dump() for todo in todos]})


def report_status(
    workspace: Workspace,
    status: Literal["working", "blocked", "done"],
    summary: Annotated[str, Field(description="For done: what changed and why. For blocked: your question")],
    evidence: Annotated[list[str], Field(description="What you ran or read, and what it showed")] = [],
    output: Annotated[dict[str, Any], Field(description="Only if you were asked for typed output")] = {},
) -> ToolResult:
    """Report your status. `done` needs evidence, and is then verified. `blocked` stops to ask the user."""
    evidence = [item for item in evidence if item.strip()]
    if status == "done" and workspace.is_strategizing:
        raise ToolCallError("You are still in Strategize. Call submit_strategy first, even if nothing needs to change.")
    if status == "done" and not evidence:
        raise ToolCallError("`done` needs evidence: list what you ran or read, and what it showed.")
    report = {"status": status, "summary": summary, "evidence": evidence}
    return ToolResult("Noted.", data={"report": report | ({"output": output} if output else {})})


def submit_verdict(workspace: Workspace, passed: bool, reason: VerdictReason) -> ToolResult:
    """Give your verdict. This ends your work."""
    report = {"status": "done", "summary": reason, "evidence": [], "output": {"passed": passed}}
    return ToolResult("Noted.", data={"report": report})


def _authorize_decisions(workspace: Workspace, request_id: str, arguments: dict[str, Any]) -> None:
    decisions = [item.model_dump() for item in arguments["decisions"]] if "decisions" in arguments else [arguments]
    for index, decision in enumerate(decisions):
        question = "Accept this decision?\n{question}\nChosen: {chosen}\n{rationale}".format_map(decision).strip()
        gate, confidence = workspace.decision_gate, 1 if decision["confidence"] is None else decision["confidence"]
        workspace.approvals.enforce_gate(gate, confidence, "decisions", f"{request_id} {index}", question)


TOOLS = [
    FunctionTool("submit_strategy", submit_strategy, authorize=_authorize_decisions),
    FunctionTool("record_decision", record_decision, authorize=_authorize_decisions),
    FunctionTool("write_todos", write_todos),
    FunctionTool("report", report_status),
]
VERDICT_TOOL = FunctionTool("verdict", submit_verdict)
