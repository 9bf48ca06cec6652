"""The two ways to end a plan without its changes: cancel it, or revert it once applied."""

from cleveragents.core.constants import get_short_id
from cleveragents.core.errors import EXIT_USAGE, ConflictError, Error, Hint, PlanCommand
from cleveragents.git.fast_forward import fast_forward_branch
from cleveragents.git.merge import merge_trees
from cleveragents.git.repo import RefMovedError, format_commit_message
from cleveragents.plans import changeset
from cleveragents.plans.plan import Plan
from cleveragents.services.execution import control
from cleveragents.services.merge import hooks, sync
from cleveragents.services.merge.apply import MAX_MERGE_ATTEMPTS, acquire_apply_lock
from cleveragents.services.plan_context import NON_INTERACTIVE, PlanContext, open_plan_context


def cancel_plan(context: PlanContext, reason: str) -> None:
    """Cancel the plan and its open subplans. Their branches and commits are kept."""
    plan = context.plan
    if plan.state == "applied":
        raise Error("plan_closed", f"Plan {plan.name} is applied.", t"{PlanCommand('revert')} undoes it.")
    if plan.is_open:
        sync.abort_pending_merge(context)
        for subplan in control.list_open_subplans(plan):
            cancel_subplan(context, subplan, "Its parent was cancelled.")
        subplans = [
            item.model_copy(update={"outcome": "cancelled"}) if item.outcome == "open" else item
            for item in plan.record.subplans
        ]
        context.save_record("Cancel", processing_state="cancelled", reason=reason, conflict=None, subplans=subplans)


def cancel_subplan(parent_context: PlanContext, subplan: Plan, reason: str) -> None:
    with open_plan_context(control.stop_plan(subplan), NON_INTERACTIVE, is_closing=True) as context:
        if context.plan.is_open:
            cancel_plan(context, reason)
    parent_context.record_subplan_usage(context.plan)


def revert_plan(context: PlanContext, no_verify: bool) -> None:
    """Add a commit to the target that removes the plan's changes and keeps its record."""
    plan, repo, objects = context.plan, context.plan.repo, context.plan.repo.objects
    if parent := plan.record.parent:
        parent_id = get_short_id(parent)
        rollback = PlanCommand("rollback", "COMMIT", plan_id=parent_id)
        hint: Hint = t"Revert its parent, {parent_id}. While that is open, {rollback} removes this subplan."
        raise Error(
            "is_subplan", f"Plan {plan.name} is a subplan, and is applied only with its parent.", hint, EXIT_USAGE
        )
    if plan.record.reverted:
        context.events.emit_note(f"Plan {plan.name} is reverted already.")
        return
    if plan.state != "applied":
        hint = t"{PlanCommand('cancel')} closes it."
        raise Error("not_applied", f"Plan {plan.name} is {plan.state}, not applied.", hint)
    record = plan.record.copy_with_changes(processing_state="cancelled", reverted=True, reason="Reverted.")
    with acquire_apply_lock(context):
        for _ in range(MAX_MERGE_ATTEMPTS):
            target, tip = _find_applied_branch(context)
            _require_own_commit(plan, tip)
            old_tree, new_tree = changeset.find_applied_trees(plan, tip)
            merge = merge_trees(repo, new_tree, objects.get_tree_id(tip), old_tree)
            if merge.conflicts:
                message = f"Later commits on {target} changed the same lines, in: {', '.join(merge.conflict_kinds)}"
                command = f'cleveragents run "Undo the plan in {plan.record_path}"'
                raise ConflictError(message, f"Nothing was changed. Revert those first, or run: {command}")
            tree = plan.write_record_tree(merge.tree, record)
            trailers = {"Reverts-Plan": record.id, "Plan-File": plan.record_path}
            message = format_commit_message(f"Revert plan: {record.title}", trailers)
            context.pins.pin_objects(tree)
            if not no_verify:
                tree, message = hooks.run_commit_hooks(context, tree, [tip], message, target)
                context.pins.pin_objects(tree)
            context.pins.pin_objects(commit := repo.create_signed_commit(tree, [tip], message))
            try:
                fast_forward_branch(repo, target, tip, commit)
            except RefMovedError:
                continue
            plan.record = record
            context.events.emit_event("reverted", target=target, commit=commit)
            return
    raise Error("target_busy", "The target keeps changing.", "Nothing was changed. Try again later.")


def _require_own_commit(plan: Plan, tip: str) -> None:
    """Raise if the plan was squashed into another plan's commit, all of which a revert would undo."""
    objects = plan.repo.objects
    for commit in changeset.list_record_commits(plan, tip)[:1]:
        message = objects.get_message(commit)
        if len(objects.get_parents(commit)) == 1 and "\nPlan-File: " in message and plan.record.id not in message:
            hint = f'Revert that plan, or run: cleveragents run "Undo the plan in {plan.record_path}"'
            raise Error("no_history", f"Plan {plan.name} was squashed into another plan's commit {commit[:10]}.", hint)


def _find_applied_branch(context: PlanContext) -> tuple[str, str]:
    plan, repo = context.plan, context.plan.repo
    for branch in (plan.record.target, repo.get_current_branch()):
        tip = repo.get_branch_tip(branch) if branch and branch != plan.branch else None
        if branch and tip and plan.find_record_entry(tip):
            return branch, tip
    raise Error("not_applied", f"No local branch here has plan {plan.name} yet.", "Pull its target first.")
