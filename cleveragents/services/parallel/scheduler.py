"""Running a batch of subplans and merging each into the parent plan, whose record stores the progress."""

import json
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from cleveragents.agent.limits import SharedBudget
from cleveragents.core.errors import EXIT_WAITING, ChecksFailedError, ConflictError, Error, PlanCommand, format_hint
from cleveragents.core.stored_values import DEFINED_SUBPLANS_QUESTION, SPAWNED_SUBPLANS_QUESTION
from cleveragents.definitions.registry import qualify_name
from cleveragents.definitions.schemas.subplans import SubplanBatch
from cleveragents.git.repo import format_single_line
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import SubplanEntry
from cleveragents.plans.review import PlanReview
from cleveragents.services.creation.branch import generate_plan_id
from cleveragents.services.merge import close
from cleveragents.services.parallel import ordering, subplan_creation
from cleveragents.services.parallel.ordering import SubplanTask
from cleveragents.services.parallel.process_group import POLL_INTERVAL_SECONDS, PlanProcessGroup, get_stop_reason
from cleveragents.services.parallel.subplan_merge import load_subplan, merge_into_parent
from cleveragents.services.plan_context import NON_INTERACTIVE, SHARED_BUDGET_VARIABLE, PlanContext, open_plan_context
from cleveragents.tools.permissions.approvals import ApprovalAnswer, ApprovalDeniedError
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.text import truncate_middle

# Error codes that need a user's action: a retry would fail in the same way, and discard valid work.
USER_ACTION_CODES = (
    "blocked", "bound_reached", "check_cannot_run", "paused", "interrupted", "quota", "bad_key", "provider_unavailable",
)  # fmt: skip


@dataclass
class SubplanScheduler:
    context: PlanContext
    batch: SubplanBatch
    question: str = SPAWNED_SUBPLANS_QUESTION
    decision_number: int = 0
    tasks: dict[str, SubplanTask] = field(default_factory=dict)
    process_group: PlanProcessGroup = field(default_factory=PlanProcessGroup)
    forwarded_guidance: list[str] = field(default_factory=list)  # already sent to the running subplans
    blocking_errors: list[Error] = field(default_factory=list)  # one for each blocked task

    def run_batch(self, decision_fields: dict[str, Any]) -> ToolResult:
        pending_decision_id = self.context.agent_state.spawn_decision_id
        self.decision_number = pending_decision_id or self._record_spawn_decision(decision_fields)
        self.tasks = {definition.name: SubplanTask(definition) for definition in self.batch.plans}
        self.process_group.env = {SHARED_BUDGET_VARIABLE: str(self._ensure_shared_budget().path)}
        with self.process_group:
            for task in self.tasks.values():
                self._restore_task(task, is_resumed=bool(pending_decision_id))
            while (has_changed := self._advance_tasks()) or self.process_group.processes:
                time.sleep(0 if has_changed else POLL_INTERVAL_SECONDS)
        self.context.workspace.reset_worktree(self.context.plan.head)
        if self.blocking_errors:
            raise self.blocking_errors[0]
        return self._build_result()

    def _record_spawn_decision(self, decision_fields: dict[str, Any]) -> int:
        context, record, subplans = self.context, self.context.plan.record, self.batch.plans
        if self.question == DEFINED_SUBPLANS_QUESTION:
            for decision in reversed(context.agent_state.decisions.active):
                if decision.get("question") == self.question:
                    return int(decision["id"])
        if len(record.allow_above) >= (max_depth := context.config["plan.max_depth"]):
            raise ToolCallError(f"Subplan depth limit reached (plan.max_depth = {max_depth}).")
        if self.question == SPAWNED_SUBPLANS_QUESTION:
            allowed_actors = [record.execution_actor, *record.delegates]
            for actor in (subplan.actor for subplan in subplans):
                if actor and not any(name in (actor, qualify_name(actor)) for name in allowed_actors):
                    raise ToolCallError(f"This plan may not delegate to {actor}. Allowed: {', '.join(allowed_actors)}.")
        listing = "\n".join(f"{plan.name}: {format_single_line(plan.action or plan.goal, 200)}" for plan in subplans)
        confidence = 1 if decision_fields.get("confidence") is None else decision_fields["confidence"]
        request_key = f"{len(context.agent_state.decisions.entries)} {listing}"
        question = f"Start these subplans?\n{listing}"
        context.approvals.enforce_gate(context.profile.subplans, confidence, "subplans", request_key, question)
        context.record_decision("subplan_spawn", self.question, listing, **decision_fields)
        return len(context.agent_state.decisions.entries)

    def _ensure_shared_budget(self) -> SharedBudget:
        limits = self.context.limits
        if not limits.shared_budget:
            limits.shared_budget = SharedBudget(self.context.plan.local_dir / "budget")
            cost_usd = self.context.agent_state.priced_cost_usd - limits.initial_cost
            limits.shared_budget.write_limits(limits.max_turns, limits.max_cost, limits.turn_count, cost_usd)
        return limits.shared_budget

    def _create_entry(self, task: SubplanTask, attempt: int = 1) -> SubplanEntry:
        return SubplanEntry(name=task.name, id=generate_plan_id(), decision=self.decision_number, attempt=attempt)

    def _list_entries(self, task: SubplanTask) -> list[SubplanEntry]:
        key = self.decision_number, task.name
        return [entry for entry in self.context.plan.record.subplans if (entry.decision, entry.name) == key]

    def _restore_task(self, task: SubplanTask, is_resumed: bool) -> None:
        """Restore the state of `task` from the entries that an earlier run saved in the parent's record."""
        if not (entries := self._list_entries(task)):
            return
        last_entry = entries[-1]
        task.note = last_entry.note
        task.failure_count = sum(entry.outcome == "failed" for entry in entries) if is_resumed else 0
        if last_entry.outcome in ("open", "merged"):
            task.plan = load_subplan(self.context.plan, last_entry.id)
        if last_entry.outcome == "merged":
            task.status = "merged"
        elif last_entry.outcome == "failed" and task.failure_count > self.batch.retries:
            task.status = "failed"
        elif (plan := task.plan) and not plan.is_running:
            needs_approval = plan.state == "paused" and plan.record.waiting_for == "approval_needed"
            if needs_approval or plan.state in ("complete", "conflicted", "applied", "cancelled"):
                self._handle_exit(task, plan)

    def _advance_tasks(self) -> bool:
        """Reap, start and merge subplans. Return whether the status or plan of any task changed."""
        tasks = list(self.tasks.values())
        previous_states = [(task.status, task.plan) for task in tasks]
        if (guidance := self._collect_guidance()) != self.forwarded_guidance:
            self.forwarded_guidance = guidance
            for plan, _ in self.process_group.processes.values():
                subplan_creation.forward_guidance(guidance, plan)
        for plan in self.process_group.reap_finished():
            self._handle_exit(next(task for task in tasks if task.plan and task.plan.name == plan.name), plan)
        for task in tasks:
            if task.status == "running" and self.batch.timeout and time.monotonic() > task.deadline:
                self._finish_attempt(task, "failed", f"It was not finished after {self.batch.timeout:g} s.")
        if self.batch.fail_fast and (failed_names := [task.name for task in tasks if task.status == "failed"]):
            self.blocking_errors.clear()
            for task in tasks:
                if task.status not in ordering.FINAL_STATUSES:
                    self._finish_attempt(task, "cancelled", f"{failed_names[0]} failed.")
        self._start_tasks(ordering.list_ready_tasks(tasks, self.batch.mode))
        if mergeable_task := ordering.find_mergeable_task(tasks, self.batch.mode):
            self._merge_task(mergeable_task)
        return previous_states != [(task.status, task.plan) for task in tasks]

    def _start_tasks(self, ready_tasks: list[SubplanTask]) -> None:
        for task in ready_tasks:
            if unmerged_names := [name for name in task.definition.depends_on if self.tasks[name].status != "merged"]:
                self._finish_attempt(task, "cancelled", f"It depends on {unmerged_names[0]}, which did not succeed.")
        free_count = self.batch.max_parallel - len(self.process_group.processes)
        ready_tasks = [task for task in ready_tasks if task.status == "waiting"][:free_count]
        # Save the ids before the subplans exist, so that a crash cannot leave one that the parent's record lacks.
        new_entries = []
        for task in ready_tasks:
            entries = self._list_entries(task)
            if not any(entry.outcome == "open" for entry in entries):
                new_entries.append(self._create_entry(task, attempt=len(entries) + 1))
        if new_entries:
            subject = f"Start subplans: {', '.join(entry.name for entry in new_entries)}"
            self.context.save_record(subject, subplans=[*self.context.plan.record.subplans, *new_entries])
        for task in ready_tasks:
            try:
                plan = self._prepare_subplan(task)
            except Error as error:
                if error.code not in ("bad_input", "bad_arguments", "bad_goal"):
                    raise
                task.failure_count = self.batch.retries  # a retry would fail in the same way
                self._finish_attempt(task, "failed", error.message)
                continue
            if guidance := self._collect_guidance():
                subplan_creation.forward_guidance(guidance, plan)
            self.process_group.start_plan(plan)
            task.plan, task.status, task.deadline = plan, "running", time.monotonic() + (self.batch.timeout or 0)
            self.context.record_subplan_usage(plan, f"{task.name} is running")

    def _prepare_subplan(self, task: SubplanTask) -> Plan:
        artifacts = self._collect_artifacts(
            ordering.list_dependencies(task, list(self.tasks.values()), self.batch.mode)
        )
        failure = task.note if task.failure_count else ""
        if not task.plan:
            subplan_id = self._list_entries(task)[-1].id
            return subplan_creation.create_subplan(self.context, task.definition, subplan_id, artifacts, failure)
        if not task.plan.is_running:
            subplan_creation.restore_attachments(self.context.plan, task.definition, task.plan, artifacts, failure)
            subplan_creation.inherit_parent_changes(self.context, task.definition, task.plan)
        return task.plan

    def _collect_guidance(self) -> list[str]:
        """Return the parent's guidance, including what its agent has not read yet."""
        return [*self.context.plan.record.guidance, *(text for text, _ in PlanInbox(self.context.plan).read_guidance())]

    def _handle_exit(self, task: SubplanTask, plan: Plan) -> None:
        task.plan, code = plan, plan.record.waiting_for if plan.state in ("paused", "errored") else ""
        self.context.record_subplan_usage(plan)
        if plan.state in ("complete", "conflicted", "applied"):
            task.status = "finished"
        elif code == "approval_needed":
            self._relay_question(task, plan)
        elif code in USER_ACTION_CODES:
            hint = t"Answer with {PlanCommand('prompt', '"..."')}." if code == "blocked" else ""
            self._block_task(task, Error(code, plan.record.reason, hint, EXIT_WAITING))
        else:
            if code == "denied" or plan.state == "cancelled":  # a retry would override the user's decision
                task.failure_count = self.batch.retries
            self._finish_attempt(task, "failed", get_stop_reason(plan))

    def _relay_question(self, task: SubplanTask, plan: Plan) -> None:
        """Ask the pending question of `plan` through its parent, so that the user answers only at the root plan."""
        with open_plan_context(plan, NON_INTERACTIVE) as subplan_context:
            if pending := subplan_context.approvals.pending_question:
                request_id = f"subplan {plan.name} {pending['request']}"
                question = f"Subplan {task.name}: {pending['text']}"
                try:
                    self.context.approvals.require_approval(request_id, question, pending["topic"])
                    subplan_context.approvals.record_answer(ApprovalAnswer(approved=True))
                except ApprovalDeniedError as denial:
                    subplan_context.approvals.record_answer(ApprovalAnswer(approved=False, reason=denial.reason))
                except Error as error:
                    task.status = "blocked"
                    self.blocking_errors.append(error)
                    return
        task.status = "waiting"

    def _block_task(self, task: SubplanTask, error: Error) -> None:
        assert task.plan
        subplan_hint = format_hint(error.next_action, task.plan.short_id)
        hint = t"{subplan_hint} {'Then run' if subplan_hint else 'Resume with'} {PlanCommand('execute')}."
        code = error.code if error.code == "bound_reached" else "subplan_waiting"
        message = f"Subplan {task.name} ({task.plan.short_id}): {error.message}"
        task.status = "blocked"
        self.blocking_errors.append(Error(code, message, hint, EXIT_WAITING))

    def _merge_task(self, task: SubplanTask) -> None:
        assert task.plan
        try:
            task.plan, note = merge_into_parent(self.context, task.plan, task.name, self.batch.merge)
        except ChecksFailedError as error:
            self._finish_attempt(task, "failed", error.message)
        except Error as error:
            if isinstance(error, ConflictError) and self.batch.merge == "fail_on_conflict":
                error.next_action = t"Resolve it in {PlanCommand('path')}."
            elif isinstance(error, ConflictError):
                error.next_action = t"Resolve it with {PlanCommand('sync')}, or let the agent try again."
            self._block_task(task, error)
        else:
            self._finish_attempt(task, "merged", note)

    def _finish_attempt(self, task: SubplanTask, outcome: Literal["merged", "failed", "cancelled"], note: str) -> None:
        """Record `outcome` for the current attempt of `task`. Requeue a failed task if it has retries left."""
        context, name = self.context, task.name
        if task.plan:
            self.process_group.stop_plans(task.plan.name)
            predicate = "failed" if outcome == "failed" else f"was {outcome}"
            context.record_subplan_usage(task.plan, f"{name} {predicate}. {note}".strip())
            if outcome != "merged":
                close.cancel_subplan(context, task.plan, format_single_line(note, 300))
        open_ids = [entry.id for entry in self._list_entries(task) if entry.outcome == "open"]
        changes = {"outcome": outcome, "note": context.mask_variables(truncate_middle(note, 4000))}
        entries = context.plan.record.subplans
        entries = [entry.model_copy(update=changes) if entry.id in open_ids else entry for entry in entries]
        if not open_ids:  # the task never started
            entries.append(self._create_entry(task).model_copy(update=changes))
        context.save_record(f"Subplan {name}: {outcome}", subplans=entries)
        task.status, task.note = outcome, note
        if outcome == "failed":
            task.failure_count += 1
            if task.failure_count <= self.batch.retries:
                task.status, task.plan = "waiting", None

    def _collect_artifacts(self, tasks: list[SubplanTask]) -> dict[str, Any]:
        merged_plans = {task.name: task.plan for task in tasks if task.plan and task.status == "merged"}
        return {name: PlanReview(plan).build_artifacts() for name, plan in merged_plans.items()}

    def _build_result(self) -> ToolResult:
        artifacts = self._collect_artifacts(list(self.tasks.values()))
        results, lines = dict[str, Any](), []
        if failed := [name for name in self.tasks if name not in artifacts]:
            lines.append(f"These subplans did not succeed, and none of their work is merged: {', '.join(failed)}")
        for name, task in self.tasks.items():
            result = results[name] = {"outcome": task.status, "note": task.note, **artifacts.get(name, {})}
            lines.append(f"{name}: {result['outcome']}. {result['note']}".strip())
            if "result" in result:
                lines.append(json.dumps(result["result"], ensure_ascii=False))
        return ToolResult("\n".join(lines), value=results, is_error=bool(failed))
