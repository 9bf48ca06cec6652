"""Goldens: the recorded tool calls of a passing run, which a tool actor replays without a model."""

from collections.abc import Iterator
from dataclasses import dataclass

from cleveragents.agent.actors.scripted import FixedStepsActor
from cleveragents.agent.context import Actor, AgentContext, AgentReport
from cleveragents.agent.tool_executor import ToolExecutor
from cleveragents.core import files
from cleveragents.core.errors import EXIT_WAITING, Error
from cleveragents.core.generated_yaml import dump_yaml
from cleveragents.definitions import schemas
from cleveragents.git.repo import Repo
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.plan import Plan
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.evals.scenario import Golden, GoldenCall
from cleveragents.services.plan_context import PlanContext
from cleveragents.tools.builtin.subplans import SPAWN_SUBPLANS
from cleveragents.tools.tool_registry import get_tool_registry
from cleveragents.tools.workspace import AccessMode

GOLDEN_ACTOR_NAME = "eval/golden"


def install_actor(repo: Repo, golden: Golden) -> dict[str, str]:
    """Write the golden actor, so that the plan pins its tools. Return each role's actor, empty if it needs a model."""
    steps = [{"tool": call.tool} for call in golden.calls]
    definition = {"name": GOLDEN_ACTOR_NAME, "type": "tool", "skills": golden.skills, "steps": steps}
    files.write_atomically(repo.root / ".cleveragents/actors/eval-golden.yaml", dump_yaml(definition).encode())
    actors = {f"{role}_actor": "" for role in schemas.Action.ROLES}
    return actors | dict.fromkeys(("strategy_actor", "execution_actor"), GOLDEN_ACTOR_NAME)


def create_actor(
    golden: Golden, plan_context: PlanContext, name: str | None, agent_context: AgentContext, view: str = ""
) -> Actor:
    if golden.includes_subplans:
        agent_context.state.used_tools.add(SPAWN_SUBPLANS.name)
    definition = plan_context.definitions.get_definition("actor", GOLDEN_ACTOR_NAME)
    return _GoldenActor(ToolExecutor(agent_context, GOLDEN_ACTOR_NAME), definition, golden.calls)


def build_golden(context: PlanContext, model: str) -> Golden:
    """Return the calls of a run that were not refused, including those of its merged subplans."""
    record = context.plan.record
    return Golden(
        source=f"recorded from {model}",
        skills=[key.removeprefix("skill ") for key in record.definitions if key.startswith("skill ")],
        includes_subplans=bool(record.subplans),
        calls=list(_extract_calls(context.plan)) or [GoldenCall(tool="list_files")],
    )


def _extract_calls(plan: Plan) -> Iterator[GoldenCall]:
    """Yield the model's calls in order, and each subplan's calls at the point where it was merged."""
    events = [event for event in Journal(plan.local_dir).read_events() if "aside" not in event]
    replies = (event["message"] for event in events if event["type"] == "reply")
    model_ids = {call["id"] for reply in replies for call in reply.get("calls", ())}
    results = (event["message"] for event in events if event["type"] == "tool_result")
    succeeded_ids = {result["call_id"] for result in results if not result["failed"]}
    merged_ids = {entry.id for entry in plan.record.subplans if entry.outcome == "merged"}
    # The last event about a subplan is that of its merge.
    merge_events = {event["id"]: event for event in events if event["type"] == "subplan" and event["id"] in merged_ids}
    is_subplan = bool(plan.record.parent)
    omitted_tools = ["submit_strategy", SPAWN_SUBPLANS.name, *(["report"] if is_subplan else [])]
    for event in events:
        if event["type"] == "subplan" and merge_events.get(event["id"]) is event:
            yield from _extract_calls(PlanStore(plan.repo).load_plan(event["plan"]))
        elif event["type"] == "tool_call" and event["tool"] not in omitted_tools:
            # A subplan's tool actor makes calls too, which nothing else would replay.
            is_replayed = event["call_id"] in model_ids or (is_subplan and not model_ids)
            if is_replayed and (event["ran"] or event["call_id"] in succeeded_ids):
                is_read_only = not event["writable"] and (is_subplan or not plan.record.read_only)
                yield GoldenCall(tool=event["tool"], args=event["arguments"], read_only=is_read_only)


@dataclass
class _GoldenActor(FixedStepsActor):
    """Replays `calls`. Their arguments are not templates, and a call may fail, as a test does before the fix."""

    calls: list[GoldenCall]

    def run_once(self) -> AgentReport:
        workspace = self.context.workspace
        for number, call in enumerate(self.calls, 1):
            tool = get_tool_registry(workspace).get_tool(call.tool, self.definition.skills)
            with workspace.restrict_access(AccessMode.READ_ONLY if call.read_only else AccessMode.WRITE):
                self.tool_executor.execute_once(f"call {number}", tool, call.args)
        report = self.context.state.report or {"status": "done", "summary": "", "evidence": []}
        if report["status"] == "blocked":
            raise Error("blocked", f"The agent asks: {report['summary']}", "", EXIT_WAITING)
        return report
