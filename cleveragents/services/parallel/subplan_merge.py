"""Merging a finished subplan into its parent, in the same way that any plan is applied to its target."""

from cleveragents.core.constants import get_short_id
from cleveragents.core.stored_values import CONFLICT_AMENDMENT_PREFIX
from cleveragents.definitions.schemas.subplans import SubplanMergeStrategy
from cleveragents.git.merge import resolve_conflicts
from cleveragents.plans.plan import Plan, find_plan_name
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.merge.apply import ApplyOptions, apply_plan
from cleveragents.services.merge.candidate import MergeCandidate
from cleveragents.services.merge.sync import ConflictStrategy
from cleveragents.services.plan_context import NON_INTERACTIVE, PlanContext, open_plan_context
from cleveragents.tools.text import truncate_middle

CONFLICT_STRATEGIES: dict[SubplanMergeStrategy, ConflictStrategy] = {
    "git_three_way": "agent",
    "fail_on_conflict": None,
    "last_wins": "theirs",
}


def load_subplan(parent: Plan, subplan_id: str) -> Plan | None:
    """Load a subplan from its own branch, or else from the parent's. Return None if this clone has neither copy."""
    store, suffix = PlanStore(parent.repo), f"-{get_short_id(subplan_id)}"
    if name := next((name for name in store.local_names if name.endswith(suffix)), None):
        return store.load_plan(name)
    name = find_plan_name(parent.repo, parent.head, subplan_id)
    return store.load_plan_at(name, parent.head) if name else None


def merge_into_parent(
    parent_context: PlanContext, subplan: Plan, name: str, strategy: SubplanMergeStrategy
) -> tuple[Plan, str]:
    """Merge `subplan` into its parent. Return the updated subplan and a description of any conflict."""
    if subplan.state == "applied":  # an earlier process was killed just after the merge, or the user applied it
        amendments = subplan.record.amendments
        return subplan, " ".join(text for text in amendments if text.startswith(CONFLICT_AMENDMENT_PREFIX))
    with open_plan_context(subplan, NON_INTERACTIVE, timeout_seconds=5) as context:
        context.limits.shared_budget = parent_context.limits.shared_budget
        amendment_count = len(context.plan.record.amendments)
        note = _describe_dropped_lines(MergeCandidate.from_plan(context.plan)) if strategy == "last_wins" else ""
        trailers = {"Step": parent_context.agent_state.step_count, "Tool": "spawn_subplans"}
        subject = f"Merge subplan {name}: {subplan.record.title}"
        resolve = CONFLICT_STRATEGIES[strategy]
        options = ApplyOptions(resolve=resolve, subject=subject, into_parent=True, trailers=trailers)
        try:
            apply_plan(context, options)
        finally:
            parent_context.plan.tip = parent_context.plan.repo.get_branch_tip(parent_context.plan.branch)
    return context.plan, note or " ".join(context.plan.record.amendments[amendment_count:])


def _describe_dropped_lines(candidate: MergeCandidate) -> str:
    repo, merge = candidate.plan.repo, candidate.working_merge
    if not merge.conflicts:
        return ""
    our_tree, their_tree = resolve_conflicts(repo, merge, "ours"), resolve_conflicts(repo, merge, "theirs")
    patch = repo.git("diff-tree", "-r", "-p", "-U0", our_tree, their_tree)
    lines = truncate_middle("\n".join(line for line in patch.split("\n") if line.startswith("-")), 3000)
    return f"It won a conflict in {', '.join(merge.conflict_kinds)}, and these earlier lines were dropped:\n{lines}"
