"""Rewinding a plan. A rewind adds one commit and one event, so the work that it undoes stays in the history."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from cleveragents.core import signals
from cleveragents.core.errors import EXIT_USAGE, ConflictError, Error, PlanCommand
from cleveragents.core.event_types import Event, EventFields
from cleveragents.core.redaction import redact_data
from cleveragents.git.merge import merge_trees
from cleveragents.git.objects import get_code_tree
from cleveragents.git.repo import format_commit_message
from cleveragents.plans import changeset, decisions
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.plan import Plan, find_plan_name
from cleveragents.plans.record import DecisionRecord, PlanRecord, SubplanEntry
from cleveragents.plans.review import PlanReview
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.execution import control
from cleveragents.services.merge import close, sync
from cleveragents.services.plan_context import PlanContext


@dataclass(frozen=True)
class PlanRewind:
    plan: Plan
    commits: list[dict[str, Any]]  # all of the plan's commits, oldest first
    commit: str  # the commit to restore
    decision_number: int = 0  # the first decision to undo, or 0 for a rollback to a checkpoint

    @staticmethod
    def from_decision(plan: Plan, number: int) -> PlanRewind:
        plan.require_open()
        commits = PlanReview(plan).list_commits()
        commit = plan.record.decisions[number - 1].commit or commits[0]["commit"]
        if commit not in (item["commit"] for item in commits):
            hint = t"Use --mode append, or {PlanCommand('rollback', 'COMMIT')} with a commit from `plan log`."
            raise Error("rebased", f"{plan.branch} has been rewritten since that decision was made.", hint)
        return PlanRewind(plan, commits, commit, number)

    @staticmethod
    def from_checkpoint(plan: Plan, checkpoint: str) -> PlanRewind:
        plan.require_open()
        commits, commit = PlanReview(plan).list_commits(), plan.repo.resolve_commit(checkpoint)
        if commit == plan.record.base:
            commit = commits[0]["commit"]  # it has the same code as the base
        if not commit or commit not in (item["commit"] for item in commits):
            message = f"{checkpoint!r} is not a commit of plan {plan.name}."
            raise Error("bad_checkpoint", message, t"{PlanCommand('log')} lists them.", EXIT_USAGE)
        return PlanRewind(plan, commits, commit)

    @cached_property
    def earlier_plan(self) -> Plan:
        return PlanStore(self.plan.repo).load_plan_at(self.plan.name, self.commit)

    @cached_property
    def commit_indexes(self) -> dict[str | None, int]:
        return {item["commit"]: index for index, item in enumerate(self.commits)}

    @cached_property
    def tree(self) -> str:
        """The tree of `commit`, plus the changes that were merged from the target after it."""
        plan, objects, target = self.plan, self.plan.repo.objects, changeset.get_target_tip(self.plan)
        old_fork, new_fork = (changeset.find_fork_point(side, target).commit for side in (self.earlier_plan, plan))
        trees = map(objects.get_tree_id, (old_fork, new_fork, self.commit))
        base, ours, theirs = (objects.edit_tree(tree, {plan.record_path: None}) for tree in trees)
        merge = merge_trees(plan.repo, base, ours, theirs)
        if merge.conflicts:
            message = f"The earlier plan conflicts with changes that it merged later: {', '.join(merge.conflict_kinds)}"
            hint = "Nothing was changed. Go back to a point after that merge, or correct it with --mode append."
            raise ConflictError(message, hint)
        return merge.tree

    @cached_property
    def live_decisions(self) -> list[int]:
        """The numbers of the decisions that are active after the rewind."""
        earlier_decisions, all_decisions = self.earlier_plan.record.decisions, self.plan.record.decisions

        def is_active(number: int, item: DecisionRecord) -> bool:
            if not item.commit or item.type == "invariant_enforced":
                return not item.superseded
            if number <= len(earlier_decisions):
                return not earlier_decisions[number - 1].superseded
            if not self.decision_number and item.commit not in self.commit_indexes:  # the branch has been rebased
                retained_commits = self.commits[: self.commit_indexes[self.commit] + 1]
                return any((commit["step"] or 0) > item.step for commit in retained_commits)
            if not self.decision_number:
                return self.commit_indexes[item.commit] < self.commit_indexes[self.commit]
            undone = all_decisions[self.decision_number - 1]
            is_same_call = item.type == undone.type == "strategy_choice" and item.step == undone.step
            return number < self.decision_number and not is_same_call

        return [number for number, item in enumerate(all_decisions, 1) if is_active(number, item)]

    @cached_property
    def subplans(self) -> list[SubplanEntry]:
        """The subplan entries after the rewind. One that was open at `commit` restarts, since its branch has moved."""
        closed = {item.id: item for item in self.earlier_plan.record.subplans if item.outcome != "open"}

        def get_outcome(item: SubplanEntry) -> dict[str, str]:
            return {"outcome": "merged" if find_plan_name(self.plan.repo, self.commit, item.id) else "undone"}

        return [closed.get(item.id) or item.model_copy(update=get_outcome(item)) for item in self.plan.record.subplans]

    def build_summary(self) -> dict[str, Any]:
        plan, record, objects = self.plan, self.plan.record, self.plan.repo.objects
        changes = objects.diff_trees(*(get_code_tree(objects, tree) for tree in (PlanReview(plan).tree, self.tree)))
        later_guidance = [text for text in record.guidance if text not in self.earlier_plan.record.guidance]
        later_commits = self.commits[self.commit_indexes[self.commit] + 1 :]
        return {
            "plan": record.id,
            "back_to": self.commit,
            "commits": [item for item in later_commits if self._has_code_changes(item["commit"])],
            "files": [change.path for change in changes],
            "decisions": [
                item
                for item in decisions.list_decisions(plan)
                if decisions.get_decision_number(item) not in self.live_decisions
            ],
            "subplans": [old.name for old, new in zip(record.subplans, self.subplans, strict=True) if old != new],
            "guidance": redact_data([*later_guidance, *(text for text, _ in PlanInbox(plan).read_guidance())]),
        }

    def apply_rewind(self, context: PlanContext, decision_fields: dict[str, Any], guidance: str = "") -> None:
        plan, state = self.plan, context.agent_state
        sync.abort_pending_merge(context)
        for subplan in control.list_open_subplans(plan):
            if any(item.id == subplan.record.id and item.outcome == "undone" for item in self.subplans):
                close.cancel_subplan(context, subplan, "Its parent was rewound to before it.")
        line = self._find_first_undone_line(context)
        decision = {"type": "user_intervention", **decision_fields}
        parent = plan.record.decisions[self.decision_number - 1].parent if self.decision_number else None
        if parent in self.live_decisions:
            decision["parent"] = parent
        event: EventFields = {
            "undoes": [line or 1, state.last_seq],  # the journal expects this key first
            "live": self.live_decisions,
            "made": decision,
            "guidance": [guidance] if guidance else [],
            "old_tip": plan.head,
            # If the journal does not cover `commit`, the state is restored from the record.
            "data": {} if line else self.earlier_plan.record.model_dump(include={"strategy", "todos"}),
        }
        decision_tree = deepcopy(state.decisions)
        decision_tree.apply_event(cast(Event, {"type": "rewound", **event}), state.step_count, state.turn_count)
        record = self._build_record(context.build_decision_records(decision_tree.entries), guidance)
        point = f"before decision {self.decision_number}" if self.decision_number else self.commit[:10]
        trailers = {"Plan": record.id, "Restores": self.commit}
        message = format_commit_message(f"Go back to {point}", trailers, guidance[:2000])
        (inbox := PlanInbox(plan)).read_guidance()  # pending guidance is newer than `commit`, so it is undone too
        with signals.defer_signals():
            commit = plan.repo.create_commit(plan.write_record_tree(self.tree, record), [plan.head], message)
            plan.append_commit(plan.head, commit)
            plan.record = record
            context.events.emit_event("rewound", **event | EventFields(commit=plan.head, to=self.commit))
            inbox.delete_read_guidance()

    def _build_record(self, all_decisions: list[DecisionRecord], guidance: str) -> PlanRecord:
        current, earlier = self.plan.record, self.earlier_plan.record
        is_complete_checkpoint = earlier.processing_state == "complete" and not self.decision_number
        is_complete = is_complete_checkpoint and not self._has_code_changes(self.commit)
        verdicts = {
            check.name: {"passed": check.passed, "message": check.message} for check in earlier.checks if is_complete
        }
        no_verdict = {"passed": None, "message": ""}
        changes: dict[str, Any] = {"summary": "", "evidence": [], "output": None, "checked_tree": None}
        if is_complete:
            changes = {key: getattr(earlier, key) for key in changes}
        changes |= {key: getattr(earlier, key) for key in ("strategy", "todos", "estimate")}
        changes |= {
            "conflict": None,
            "waiting_for": "",
            "phase": "strategize" if earlier.phase == "strategize" else "execute",
            "processing_state": "complete" if is_complete else "paused",
            "reason": "" if is_complete else f"Rewound to {self.commit[:10]}.",
            "guidance": [*earlier.guidance, *filter(None, [guidance])],
            "checks": [check.model_copy(update=verdicts.get(check.name, no_verdict)) for check in current.checks],
            "decisions": all_decisions,
            "subplans": self.subplans,
            "rewinds": current.rewinds + 1,
        }
        is_escalated = any(item.chosen == current.escalation_actor and not item.superseded for item in all_decisions)
        if current.execution_actor == current.escalation_actor and not is_escalated:
            changes["execution_actor"] = earlier.execution_actor
        return current.model_copy(update=changes)

    def _find_first_undone_line(self, context: PlanContext) -> int:
        """Return the number of the first journal line to undo, or 0 if the rewind point is not in the journal."""
        if self.decision_number:
            return context.agent_state.decisions.seq_by_id.get(self.decision_number, 0)
        line_numbers = (
            event["seq"] + 1
            for event in Journal(self.plan.local_dir).read_events()
            if event["type"] in ("tool_result", "state", "saved", "rewound")
            and event.get("commit")
            and self.commit_indexes.get(event["commit"], len(self.commit_indexes)) <= self.commit_indexes[self.commit]
        )
        return max(line_numbers, default=0)

    def _has_code_changes(self, commit: str) -> bool:
        return self.plan.get_code_tree(commit) != self.plan.get_code_tree(self.plan.repo.objects.get_parents(commit)[0])
