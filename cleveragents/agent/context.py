"""The context and interface that all actor types share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from cleveragents.agent.instructions import InstructionFiles
from cleveragents.agent.limits import RunLimits
from cleveragents.agent.prompts import TaskSpec
from cleveragents.agent.state import AgentState
from cleveragents.core.errors import EXIT_WAITING, Error, PlanCommand
from cleveragents.core.events import EventBus
from cleveragents.tools.workspace import Workspace

AgentReport = dict[str, Any]  # status, summary, evidence and output


@dataclass(frozen=True)
class AgentContext:
    workspace: Workspace
    root_state: AgentState  # the plan's state, which contains those of its subtasks
    events: EventBus
    task: TaskSpec
    limits: RunLimits
    instructions: InstructionFiles
    start_tree: str
    take_guidance: Callable[[], list[str]] = list
    has_guidance: Callable[[], bool] = bool
    subtask_name: str = ""

    @property
    def state(self) -> AgentState:
        return self.root_state.get_subtask_state(self.subtask_name) if self.subtask_name else self.root_state

    def create_subtask(self, name: str, task: TaskSpec, workspace: Workspace | None = None) -> AgentContext:
        """Return a context with its own conversation and no guidance. Reusing `name` resumes that conversation."""
        name = f"{self.subtask_name}/{name}".lstrip("/")
        subtask = replace(self, subtask_name=name, task=task, take_guidance=list, has_guidance=bool)
        return replace(subtask, events=self.events.create_subtask_bus(name), workspace=workspace or self.workspace)


@dataclass(frozen=True)
class VerificationResult:
    problems: str = ""  # feedback for the actor; empty if the work passed
    final_error: Error | None = None  # raised to the user when no recovery remains
    is_conclusive: bool = True  # false if there was no required check to run
    before_repair: Callable[[str], None] = lambda description: None  # may prompt the user


VerifyCallback = Callable[[AgentReport], VerificationResult]


class RepairLimitError(Exception):
    def __init__(self, verification: VerificationResult) -> None:
        self.verification = verification


def create_blocked_error(actor_name: str, report: AgentReport) -> Error:
    hint = t"Answer with {PlanCommand('prompt', '"..."')}."
    return Error("blocked", f"{actor_name} asks: {report['summary']}", hint, EXIT_WAITING)


def begin_repair(limits: RunLimits, verification: VerificationResult) -> None:
    if limits.repair_count >= limits.max_repairs:
        raise RepairLimitError(verification)
    verification.before_repair("Send it back to be repaired")
    limits.repair_count += 1


class Actor(Protocol):
    def create_strategy(self) -> None: ...

    def execute_task(self, verify: VerifyCallback) -> AgentReport:
        """Run until `verify` finds no problems. Raise `RepairLimitError` if no repairs remain."""

    def run_once(self) -> AgentReport:
        """Run the task once, without phases or verification."""
