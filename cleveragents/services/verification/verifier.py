"""Collecting the verdicts on a code tree, and reporting failures to the agent or the user."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from cleveragents.agent import prompts
from cleveragents.agent.context import AgentContext, AgentReport, VerificationResult
from cleveragents.core.concurrency import run_concurrently
from cleveragents.core.errors import EXIT_WAITING, ChecksFailedError, Error, PlanCommand, StepFailedError
from cleveragents.definitions import validators
from cleveragents.git.repo import format_single_line
from cleveragents.plans.check import Check, cache_verdict, compute_confidence, has_passed
from cleveragents.services.execution import actor_factory
from cleveragents.services.execution.lifecycle import list_contract_tools
from cleveragents.services.plan_context import PlanContext
from cleveragents.services.verification import check_runner
from cleveragents.services.verification.check_runner import Verdict
from cleveragents.tools.permissions.allowances import is_within_directory
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.text import truncate_middle
from cleveragents.tools.workspace import AccessMode


def select_applicable_checks(context: PlanContext, old_tree: str, new_tree: str) -> list[Check]:
    """Return the checks that are not waived and whose `when` paths, if any, differ from `old_tree` to `new_tree`."""
    plan = context.plan
    has_conditions = any(check.when for check in plan.record.checks)
    paths = [change.path for change in plan.repo.objects.diff_trees(old_tree, new_tree)] if has_conditions else []
    for check in plan.record.checks:  # recompute `skipped`, because a fetched record is not trusted
        is_affected = any(is_within_directory(path, parent) for path in paths for parent in check.when)
        check.skipped = bool(check.when) and not is_affected
    return [check for check in plan.record.checks if not check.skipped and not check.waived]


def record_verdicts(context: PlanContext, verdicts: list[Verdict], tree: str) -> None:
    """Store the `verdicts` on `tree` in the in-memory record, for its next commit."""
    record, by_name = context.plan.record, {verdict.check.name: verdict for verdict in verdicts}
    for check in record.checks:
        if verdict := by_name.get(check.name):
            check.passed = verdict.passed
            check.message = format_single_line(context.mask_variables(verdict.reason), 300)
        elif record.checked_tree != tree or check.skipped:
            check.passed, check.message = None, ""
    context.plan.record = record.copy_with_changes(checked_tree=tree)


def run_report_check(context: PlanContext, check: Check, report: AgentReport) -> Verdict:
    """Run an output or contract `check` on `report` and the calls made. It never makes a missing call itself."""
    record, used_tools = context.plan.record, context.agent_state.used_tools
    if check.kind == "output":
        schema, problem = record.outputs_schema or {}, "the report has no `output`"
        if "output" in report:
            problem = validators.format_schema_errors(schema, report["output"])
        remedy = f"Call report with an `output` that fits: {json.dumps(schema)}" if problem else ""
        return Verdict(check, not problem, problem, remedy)
    if missing := ", ".join(name for name in list_contract_tools(record) if name.rpartition("/")[2] not in used_tools):
        return Verdict(check, False, f"no successful call of {missing}", f"You must call {missing}.")
    return Verdict(check, True)


def run_reviewer_checks(
    plan_context: PlanContext, checks: list[Check], get_agent_context: Callable[[], AgentContext]
) -> list[Verdict]:
    """Run the review and invariant `checks`, each in a new conversation and a read-only worktree."""
    plan, record, state = plan_context.plan, plan_context.plan.record, plan_context.agent_state
    tree, rules = plan.get_code_tree(), [rule.text for rule in record.invariants]
    inputs = [record.id, record.review_actor, record.invariant_actor, record.guidance, rules]
    basis = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]

    def run_reviewer(check: Check, agent_context: AgentContext) -> Verdict:
        rule = plan_context.expand_variables(check.subject)
        goal = prompts.render_prompt(f"judge_{check.kind}", goal=agent_context.task.goal, rule=rule)
        task = replace(agent_context.task, goal=goal, prompt_name="verdict", checks=[], requirements=[])
        if record.read_only and state.report:
            task.attachments = task.attachments | {"the report to judge": state.report["summary"]}
        name = f"judge {tree[:10]} {basis} {state.report_count if record.read_only else 0} {check.name}"
        with agent_context.workspace.factory.open_workspace(plan.head, AccessMode.READ_ONLY) as workspace:
            subtask, actor = agent_context.create_subtask(name, task, workspace), getattr(record, f"{check.kind}_actor")
            try:
                report = actor_factory.create_actor(plan_context, actor, subtask, "reviewer").run_once()
            except StepFailedError as error:
                report = {"summary": error.message, "output": {"passed": False}}
        output = report.get("output")
        if isinstance(output, dict) and "passed" in output:
            passed = output["passed"] is True
        else:  # a model must report `passed`, whereas fixed steps and commands pass by finishing
            passed = not subtask.state.conversation_event
        text = report["summary"] if isinstance(output, dict) or passed else f"the {check.kind} actor gave no verdict"
        reason = format_single_line(text, 300)
        events = plan_context.events
        events.emit_event("check", name=check.name, on_base=False, passed=passed, how=reason, output=text, data=None)
        cache_verdict(plan.repo, check.model_copy(update={"basis": basis}), tree, passed)
        return Verdict(check, passed, reason, text)

    pending = [check for check in checks if not has_passed(plan.repo, check.model_copy(update={"basis": basis}), tree)]
    verdicts = run_concurrently([partial(run_reviewer, check, get_agent_context()) for check in pending])
    return verdicts + [Verdict(check, True, check.message) for check in checks if check not in pending]


def run_non_program_checks(
    plan_context: PlanContext,
    checks: list[Check],
    report: AgentReport,
    prior_verdicts: list[Verdict],
    get_agent_context: Callable[[], AgentContext],
) -> list[Verdict]:
    """Run the contract and output `checks`. Run the reviewer checks, which cost tokens, if no required one failed."""
    report_checks = [check for check in checks if check.kind in ("contract", "output")]
    verdicts = [run_report_check(plan_context, check, report) for check in report_checks]
    if filter_blocking_failures([*prior_verdicts, *verdicts]):
        return verdicts
    reviewer_checks = [check for check in checks if check.kind in ("invariant", "review")]
    return verdicts + run_reviewer_checks(plan_context, reviewer_checks, get_agent_context)


def filter_blocking_failures(verdicts: list[Verdict]) -> list[Verdict]:
    return [verdict for verdict in verdicts if not verdict.passed and verdict.check.is_blocking]


def format_failures(failed: list[Verdict]) -> str:
    """Format the `failed` verdicts for the user."""
    return "\n".join(
        f"`{item.check.name}` ({item.reason or 'failed'}):\n{truncate_middle(item.output.strip(), 1500)}"
        for item in failed
    )


def build_repair_prompt(failed: list[Verdict], max_chars: int, base_failures: set[str] = set()) -> str:
    """Format the `failed` verdicts for the agent, with at most `max_chars` of check output in total."""
    parts = (
        prompts.render_prompt(
            "check_failed",
            name=item.check.name,
            how=(item.reason or "no reason given") + (f", in {item.check.folder}" if item.check.folder else ""),
            output=truncate_middle(item.output.strip(), max_chars // len(failed)) or "(none)",
            on_base=prompts.render_prompt("fails_on_base") if item.check.name in base_failures else "",
        )
        for item in failed
    )
    return prompts.render_prompt("repair", failures="\n\n".join(parts))


@dataclass
class Verifier:
    """Runs the plan's checks each time that an actor reports that it is done."""

    plan_context: PlanContext
    agent_context: AgentContext
    _base_verdicts: dict[str, Verdict] = field(default_factory=dict)
    _cached_verdicts: tuple[object, list[Verdict]] = (None, [])

    def require_programs(self) -> None:
        """Raise if the program of a required check is missing, so that a typo costs no tokens."""
        workspace = self.agent_context.workspace
        for check in self.plan_context.plan.record.checks:
            if check.is_blocking and (program := check_runner.find_missing_program(workspace, check)):
                self._raise_unrunnable_once(check.name, f"there is no program named {program}.")

    def __call__(self, report: AgentReport) -> VerificationResult:
        context, workspace = self.plan_context, self.agent_context.workspace
        checks = select_applicable_checks(context, self.agent_context.start_tree, workspace.code_tree)
        verdicts = self._run_program_checks([check for check in checks if check.is_program])
        verdicts = [*verdicts, *run_non_program_checks(context, checks, report, verdicts, lambda: self.agent_context)]
        record_verdicts(context, verdicts, workspace.code_tree)
        if not (failed := filter_blocking_failures(verdicts)):
            is_conclusive = any(check.is_blocking and check.kind not in ("contract", "output") for check in checks)
            return VerificationResult(is_conclusive=is_conclusive)
        hint = (
            t"{PlanCommand('execute')} lets the agent try again, and takes --check and --model. "
            t"{PlanCommand('apply', '--waive CHECK')} applies it as it is."
        )
        final_error = ChecksFailedError(f"A required check still fails.\n{format_failures(failed)}", hint)

        def before_repair(remedy: str) -> None:
            state, confidence = context.agent_state, compute_confidence(context.plan.record.checks)
            request_key = f"{workspace.code_tree} {state.report_count} {len(state.attempt_feedback)}"
            question = f"Let the agent repair this?\n{format_failures(failed)}"
            try:
                context.approvals.enforce_gate(context.profile.repairs, confidence, "repairs", request_key, question)
            except ToolCallError:
                raise final_error from None
            names = ", ".join(f"`{item.check.name}`" for item in failed)
            question = f"What is to be done about the failure of {names}?"
            context.record_decision(
                "error_recovery", question, remedy, rationale=format_single_line(failed[0].reason, 300)
            )

        prompt = build_repair_prompt(failed, workspace.max_output_chars // 2, self._find_base_failures(failed))
        return VerificationResult(prompt, final_error, before_repair=before_repair)

    def _run_program_checks(self, checks: list[Check]) -> list[Verdict]:
        """Return the verdicts of `checks`. Even failures are cached until the code or the installed packages change."""
        workspace = self.agent_context.workspace
        if self._cached_verdicts[0] != (workspace.code_tree, workspace.network_run_count):
            # A test suite writes files even in a read-only plan.
            access_mode = AccessMode.DISCARD_CHANGES if workspace.is_read_only else workspace.access_mode
            with workspace.use_access_mode(access_mode):
                verdicts = check_runner.run_checks(workspace, checks, self.plan_context.config["plan.check_timeout"])
            self._cached_verdicts = (workspace.code_tree, workspace.network_run_count), verdicts
        return self._cached_verdicts[1]

    def _find_base_failures(self, failed: list[Verdict]) -> set[str]:
        workspace, timeout = self.agent_context.workspace, self.plan_context.config["plan.check_timeout"]
        checks = [item.check for item in failed if item.check.is_program and item.check.name not in self._base_verdicts]
        if checks:
            verdicts = failed
            if workspace.code_tree != self.agent_context.start_tree or workspace.network_run_count:
                verdicts = check_runner.run_checks_at_commit(workspace, checks, timeout, workspace.base)
            self._base_verdicts |= {item.check.name: item for item in verdicts if item.check.is_program}
        base_failures = {name for name, verdict in self._base_verdicts.items() if not verdict.passed}
        for check in self.plan_context.plan.record.checks:
            check.fails_on_base = check.name in base_failures
        for verdict in failed:
            if verdict.is_unrunnable and self._base_verdicts[verdict.check.name].is_unrunnable:
                self._raise_unrunnable_once(verdict.check.name, truncate_middle(verdict.output.strip(), 600))
        return base_failures

    def _raise_unrunnable_once(self, check_name: str, reason: str) -> None:
        """Raise only the first time that `check_name` cannot run, since making it run may be the plan's goal."""
        if check_name not in self.plan_context.agent_state.unrunnable_checks:
            self.plan_context.events.emit_event("unrunnable", command=check_name)
            hint = (
                t"Correct it with {PlanCommand('execute', '--check CMD')}, or install what it needs. "
                t"If the agent is meant to make it run, resume with {PlanCommand('execute')}."
            )
            raise Error("check_cannot_run", f"The check `{check_name}` cannot run: {reason}", hint, EXIT_WAITING)
