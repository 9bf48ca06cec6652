"""The operations on a plan. The CLI, the API, chat, triggers, workers and evals all call this class."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from cleveragents.agent.context import AgentContext
from cleveragents.core import signals
from cleveragents.core.constants import get_short_id
from cleveragents.core.errors import EXIT_WAITING, Error, PlanCommand
from cleveragents.core.stored_values import is_gate_request
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.local.options import PlanOptions, load_local_state
from cleveragents.plans.plan import Plan
from cleveragents.services.creation import branch
from cleveragents.services.creation.action_resolver import DEFAULT_ACTION, ResolvedPlan
from cleveragents.services.execution import actor_factory, executor
from cleveragents.services.plan_context import PlanContext, UserInterface, open_plan_context
from cleveragents.tools.permissions.approvals import ApprovalAnswer
from cleveragents.tools.result import ToolResult
lazy from cleveragents.services.execution import control, guidance

# Most runs use none of these.
lazy from cleveragents.services.merge import apply, close, sync
lazy from cleveragents.services.parallel.defined_subplans import run_defined_subplans
lazy from cleveragents.services.parallel.scheduler import SubplanScheduler
lazy from cleveragents.services.parallel.subplan_recovery import finish_orphaned_subplans
lazy from cleveragents.services.pull_requests import subplan_branches
lazy from cleveragents.services.pull_requests.publish import Publisher
lazy from cleveragents.services.pull_requests.withdrawal import find_remote_copies

REMOTE_UNAVAILABLE_CODES = ("no_remote", "remote_failed", "forge_unreachable", "forge_refused", "rate_limited")
MISSING_ATTACHMENT = "(This attachment is not available here. If the goal needs it, report that you are blocked.)"


@dataclass(frozen=True)
class PlanService:
    """A static method takes the plan's lock itself, or needs none. The others act on an open `context`."""

    context: PlanContext

    @staticmethod
    @contextmanager
    def create_plan(
        resolved: ResolvedPlan, options: PlanOptions, ui: UserInterface, plan_id: str = "", **fields: Any
    ) -> Iterator[PlanContext]:
        """Create the plan's branch, and yield its context. `fields` are added to its record."""
        with branch.create_plan(resolved, options, ui, plan_id, **fields) as context:
            config = resolved.config
            for key in config.ignored_keys:
                context.events.emit_note(f"{key} is ignored in {config.repo_file}: only your own config can set it.")
            yield context

    @staticmethod
    def send_guidance(plan: Plan, text: str) -> None:
        """Queue `text` for the agent's next turn, whether or not the plan is running."""
        PlanInbox(plan).post_guidance(guidance.validate_guidance(plan, text))

    @classmethod
    def cancel_plan(cls, plan: Plan, reason: str, ui: UserInterface) -> Plan:
        """Stop the plan, withdraw it from each remote's queue, and close it and its subplans. Their branches stay."""
        guidance.prepare_user_text(plan, reason)
        with open_plan_context(control.stop_plan(plan), ui, is_closing=True) as context:
            if context.plan.state != "applied":
                (service := cls(context))._withdraw_plan("cancelled", reason)
                service._create_subplan_branches()
            close.cancel_plan(context, reason)
        return context.plan

    def run_plan(
        self, create_actor: executor.ActorFactory = actor_factory.create_actor, has_subplans: bool = True
    ) -> None:
        """Run the plan and its subplans to completion, or raise the error that stopped it. Deliver nothing.

        Set `has_subplans` to False for an actor that replays the work of the subplans too.
        """
        self._conclude_conflict()
        self._create_subplan_branches()
        executor.execute_plan(self.context, create_actor, before_actor=partial(self._prepare_execute, has_subplans))

    def resume_plan(self, should_apply: bool = False, should_publish: bool = False) -> None:
        """Import the plan's review if it is published, run the plan, and deliver the result."""
        plan, publisher = self.context.plan, None
        self._conclude_conflict()
        with self._limit_time():
            self._withdraw_for_local_use()
            try:
                if should_publish or (plan.is_open and not plan.record.parent and _is_published(plan)):
                    (publisher := Publisher(self.context)).import_commits()
                    if subplan_branches.get_open_ids(plan):
                        subplan_branches.fetch_branches(plan.repo, publisher.remote.name)
                    publisher.import_review_comments()
            except Error as error:
                if should_publish or error.code not in REMOTE_UNAVAILABLE_CODES:
                    raise
                self.context.events.emit_note(f"Continuing without the review, which is unreadable. {error.message}")
        self.run_plan()
        if publisher:
            with self._limit_time():
                publisher.reply_to_review()
        # A subplan is merged by its parent, and of several attempts only the best is delivered.
        if should_apply or should_publish or not (plan.record.parent or plan.record.rivals):
            self.deliver_plan(should_apply, should_publish, publisher)

    def deliver_plan(self, should_apply: bool, should_publish: bool, publisher: Publisher | None = None) -> None:
        """Publish or apply a complete plan, if the user, its agent or its profile requests that."""
        context, plan = self.context, self.context.plan
        if plan.is_open and (should_publish or (context.agent_state.publish_request and not _is_published(plan))):
            with self._limit_time():
                (publisher or Publisher(context)).publish_as_requested(pull_request=should_publish)
        if should_apply or context.profile.apply != "ask":
            apply.apply_unattended(context, is_requested=should_apply)

    def queue_plan(self, should_publish: bool) -> None:
        """Mark the plan as queued. With `should_publish`, push it for a worker to run."""
        plan, inbox = self.context.plan, PlanInbox(self.context.plan)
        self._conclude_conflict()
        plan.require_open()
        # A worker reads only the record, so pending guidance moves there.
        pending_guidance = [text for text, _ in inbox.read_guidance()] if should_publish else []
        guidance = [*plan.record.guidance, *pending_guidance]
        self.context.save_record("Queue", processing_state="queued", reason="", guidance=guidance)
        if should_publish:
            with self._limit_time():
                Publisher(self.context).publish_plan()
            inbox.delete_read_guidance()

    def apply_plan(self, options: apply.ApplyOptions) -> None:
        """Merge the plan into its target."""
        plan = self.context.plan
        if plan.is_open:
            self._create_subplan_branches()
            self._require_subplan_branches()
            self._withdraw_for_local_use()
        apply.apply_plan(self.context, options)

    def sync_plan(self, strategy: sync.ConflictStrategy | None) -> None:
        """Merge the target into the plan."""
        sync.sync_plan(self.context, strategy)

    def revert_plan(self, no_verify: bool) -> None:
        close.revert_plan(self.context, no_verify)

    def answer_approval(self, answer: ApprovalAnswer, request_id: str | None = None) -> None:
        """Record `answer` for the pending question. With `request_id`, raise if another question is pending."""
        plan, question = self.context.plan, self.context.approvals.pending_question
        guidance.prepare_user_text(plan, answer.reason)
        if not question:
            hint = t"{PlanCommand('status')} shows its state and the next step."
            raise Error("nothing_to_answer", f"Plan {plan.name} is not waiting for an approval.", hint)
        if request_id not in (None, question["request"]):
            message = "The plan has a different question now. Nothing was answered."
            raise Error("plan_changed", message, "Read its current question.", EXIT_WAITING)
        self.context.approvals.record_answer(answer)

    def approve_pending_gate(self) -> None:
        """Approve a profile's question of whether to continue, as `plan execute` does. This approves no tool call."""
        question = self.context.approvals.pending_question
        if question and is_gate_request(question["request"], "strategize", "execute", "repairs"):
            self.answer_approval(ApprovalAnswer(approved=True))

    def _withdraw_for_local_use(self) -> None:
        plan = self.context.plan
        if plan.is_open and not plan.record.parent and (plan.state == "queued" or _is_published(plan)):
            self._withdraw_plan("paused", "Withdrawn from the queue, for use in a clone.")

    def _withdraw_plan(self, state: Literal["cancelled", "paused"], reason: str) -> None:
        """Withdraw the plan from the remotes that had it queued at the last push or fetch, or from all if cancelled."""
        for copy in find_remote_copies(self.context.plan):
            if (copy.was_queued or state == "cancelled") and (message := copy.withdraw_plan(state, reason)):
                self.context.events.emit_note(message)

    @contextmanager
    def _limit_time(self) -> Iterator[None]:
        """Apply `plan.max_time` to the network operations before and after a run."""
        seconds = self.context.config["plan.max_time"]
        try:
            with signals.enforce_timeout(seconds):
                yield
        except signals.SignalInterrupt as interruption:
            if interruption.signal_number != signals.TIMEOUT_SIGNAL:
                raise
            message = f"Time limit reached (`plan.max_time` = {seconds:g} s) while contacting the remote."
            hint = t"Check the connection, then run {PlanCommand('execute')} with the same options."
            raise Error("bound_reached", message, hint, EXIT_WAITING) from None

    def _conclude_conflict(self) -> None:
        if self.context.plan.record.conflict:
            sync.conclude_conflict(self.context)

    def _create_subplan_branches(self) -> None:
        if self.context.plan.record.subplans:
            subplan_branches.create_local_branches(self.context.plan)

    def _require_subplan_branches(self) -> None:
        """Raise if an open subplan has no branch here, since an apply would then omit its work."""
        plan = self.context.plan
        if not plan.record.subplans:
            return
        present_ids = {subplan.record.id for subplan in subplan_branches.find_subplans(plan)}
        if missing_ids := sorted(subplan_branches.get_open_ids(plan) - present_ids):
            short_ids = ", ".join(get_short_id(plan_id) for plan_id in missing_ids)
            hint = t"Run `git fetch`, then {PlanCommand('execute')}."
            raise Error("subplan_waiting", f"These subplans are not merged yet: {short_ids}", hint, EXIT_WAITING)

    def _prepare_execute(self, has_subplans: bool, agent_context: AgentContext) -> None:
        """Report missing attachments, let the actor spawn subplans, and run those that are defined or still open."""
        context, action = self.context, self.context.plan.record.action
        if missing_names := find_missing_attachments(context.plan):
            names = ", ".join(missing_names)
            context.events.emit_note(f"This clone lacks the attachments {names}. --attach adds them.")
            agent_context.task.attachments |= dict.fromkeys(missing_names, MISSING_ATTACHMENT)
        if not has_subplans:
            return

        def run_subplans(batch: Any, reasons: dict[str, Any]) -> ToolResult:
            return SubplanScheduler(context, batch).run_batch(reasons)

        agent_context.workspace.run_subplans = run_subplans
        if action != DEFAULT_ACTION and context.definitions.get_entry("action", action).static_definition.subplans:
            run_defined_subplans(context, agent_context)
        if context.plan.record.subplans:
            finish_orphaned_subplans(context, agent_context)


def find_missing_attachments(plan: Plan) -> list[str]:
    """Return the names of the attachments that only another clone has."""
    attachments = load_local_state(plan, "attachments") if plan.record.attachments else {}
    return [name for name in plan.record.attachments if name not in attachments]


def _is_published(plan: Plan) -> bool:
    return (plan.local_dir / "published.json").exists()
