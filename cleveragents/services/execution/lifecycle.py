"""The state changes around a run, and the context that its actors get."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cleveragents.agent import limits
from cleveragents.agent.context import AgentContext, AgentReport, RepairLimitError
from cleveragents.agent.instructions import InstructionFiles
from cleveragents.agent.prompts import TaskSpec
from cleveragents.core import signals
from cleveragents.core.constants import ProcessingState
from cleveragents.core.errors import (
    EXIT_INTERRUPTED,
    EXIT_WAITING,
    ChecksFailedError,
    Error,
    PlanCommand,
    list_commands,
)
from cleveragents.plans.local import options
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.record import PlanRecord
from cleveragents.sandbox.worktree import CheckoutError
from cleveragents.services.creation import branch
from cleveragents.services.plan_context import PlanContext
from cleveragents.tools.workspace import Workspace

RESUME_HINT = t"{PlanCommand('execute')} resumes the plan."


def complete_plan(context: PlanContext, report: AgentReport) -> None:
    record = context.plan.record
    fields = context.mask_variables({"summary": report["summary"], "evidence": report["evidence"]})
    output = context.mask_variables(report.get("output")) if record.outputs_schema or record.read_only else None
    context.save_record("Complete", processing_state="complete", **fields, output=output)


@contextmanager
def track_run(context: PlanContext) -> Iterator[None]:
    """Mark the plan as processing. If the block raises, record a state from which the plan can resume."""
    plan = context.plan
    plan.require_open()
    is_new, timeout = plan.state in ("queued", "processing"), context.config["plan.max_time"]
    try:
        with PlanInbox(plan).watch_stop_requests(), signals.enforce_timeout(timeout):
            phase = "strategize" if plan.record.phase in ("action", "strategize") else "execute"
            cleared = {"reason": "", "waiting_for": "", "summary": "", "evidence": []}
            context.save_record("Start" if is_new else "Resume", phase=phase, processing_state="processing", **cleared)
            yield
    except CheckoutError as error:
        if is_new and plan.get_code_tree() == plan.get_code_tree(plan.record.base):
            branch.discard_plan(plan)
            raise
        raise _record_stop(context, "errored", error) from None
    except RepairLimitError as error:
        assert error.verification.final_error
        raise _record_stop(context, "constrained", error.verification.final_error) from None
    except Error as error:
        state: ProcessingState = "paused" if error.exit_code == EXIT_WAITING else "errored"
        raise _record_stop(context, "constrained" if isinstance(error, ChecksFailedError) else state, error) from None
    except signals.SignalInterrupt as interrupt:
        if interrupt.signal_number == signals.TIMEOUT_SIGNAL:
            message = f"Time limit reached (`plan.max_time` = {timeout:g} s)."
            stop_error = limits.create_limit_error(message, "--max-time changes the limit")
        elif interrupt.signal_number == signals.PAUSE_SIGNAL:
            stop_error = Error("paused", "Stopped from another terminal.", RESUME_HINT, EXIT_WAITING)
        else:
            stop_error = Error("interrupted", "Interrupted.", RESUME_HINT, EXIT_INTERRUPTED)
        raise _record_stop(context, "paused", stop_error) from None


def create_agent_context(
    context: PlanContext, workspace: Workspace, consume_guidance: Callable[[], list[str]] = list
) -> AgentContext:
    plan = context.plan
    instructions = InstructionFiles(plan.repo.objects, plan.repo.objects.get_tree_id(plan.record.base))
    start_tree = plan.get_code_tree(workspace.base)
    if start_tree != plan.repo.objects.get_tree_id(workspace.base):
        context.pins.pin_objects(start_tree)
    state, task = context.agent_state, _build_task_spec(context)
    return AgentContext(
        workspace, state, context.events, task, context.limits, instructions, start_tree, consume_guidance
    )


def _list_requirements(record: PlanRecord) -> list[str]:
    lines = []
    if record.outputs_schema:
        lines.append(
            f"The `output` of your final report must fit this JSON Schema: {json.dumps(record.outputs_schema)}"
        )
    if tools := list_contract_tools(record):
        lines.append(f"Before you report done, you must have called, with success: {', '.join(tools)}")
    if globs := [glob for item in record.allow or () for glob in item.paths or ()]:
        is_unrestricted = any(item.op == "write_file" and item.paths is None for item in record.allow or ())
        lines.append(f"You may {'also' if is_unrestricted else 'only'} write to: {', '.join(globs)}")
    lines += [f"Write only inside: {', '.join(record.inside)}"] if record.inside and "." not in record.inside else []
    lines += [f"Do not change: {', '.join(record.read_only_paths)}"] if record.read_only_paths else []
    lines += [f"Subplans may go to these actors only: {', '.join(record.delegates)}"] if record.delegates else []
    return lines


def list_contract_tools(record: PlanRecord) -> list[str]:
    """Return the tools that the contract in `record` requires the agent to call."""
    if not (contract := record.contract):
        return []
    return [*(["write_todos"] if contract.requires_plan else []), *contract.required_evidence_tools]


def _build_task_spec(context: PlanContext) -> TaskSpec:
    record, expand = context.plan.record, context.expand_variables
    attachments = options.load_local_state(context.plan, "attachments")
    image_note = "(an image, shown with this message)"
    return TaskSpec(
        goal=expand(record.goal),
        definition_of_done=expand(record.definition_of_done),
        invariants=[
            f"{expand(rule.text)} ({rule.source}{', non-overridable' if rule.non_overridable else ''})"
            for rule in record.invariants
        ],
        checks=[
            f"`{check.name}` in {check.folder}" if check.command and check.folder else f"`{check.name}`"
            for check in record.checks
            if check.is_program and check.mode == "required" and not check.waived
        ],
        requirements=_list_requirements(record),
        guidance=list(record.guidance),
        directory=record.folder,
        arguments=expand(record.arguments),
        attachments={name: item if isinstance(item, str) else image_note for name, item in attachments.items()},
        images=[item for item in attachments.values() if not isinstance(item, str)],
    )


def _record_stop(context: PlanContext, state: ProcessingState, error: Error) -> Error:
    if state == "errored" and all(command.name != "execute" for command in list_commands(error.next_action)):
        error.next_action = t"{error.next_action} {RESUME_HINT}"
    # If this fails too, such as on a full disk, the plan shows as interrupted and `error` is still the one reported.
    with signals.defer_signals(), suppress(Error, OSError):
        context.events.emit_event("stopped", code=error.code, reason=error.message)
        is_multiline = error.code in ("blocked", "approval_needed")
        reason = context.mask_variables(error.message[:2000] if is_multiline else error.message.partition("\n")[0])
        context.save_record(f"Stop: {reason}", processing_state=state, waiting_for=error.code, reason=reason)
    return error
