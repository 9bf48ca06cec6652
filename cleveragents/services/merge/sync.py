"""Merging the target into a plan. All conflicts are resolved here, on the plan's branch."""

from pathlib import Path
from typing import Literal

from cleveragents.core import signals
from cleveragents.core.errors import ConflictError, Error
from cleveragents.core.stored_values import CONFLICT_AMENDMENT_PREFIX, SYNC_SUBJECT_TEMPLATE
from cleveragents.git.checkouts import get_git_dir
from cleveragents.git.fast_forward import require_safe_checkout
from cleveragents.git.merge import TreeMerge, has_new_markers, resolve_conflicts
from cleveragents.git.objects import NULL_OBJECT_ID
from cleveragents.git.process import Git, join_with_nul
from cleveragents.git.repo import format_commit_message
from cleveragents.git.snapshot import get_file_entry
from cleveragents.plans import changeset, user_worktree
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import PlanConflict
from cleveragents.plans.user_worktree import UPDATE_MARKER_NAME
from cleveragents.services.merge.candidate import MergeCandidate
from cleveragents.services.merge.conflict_resolver import resolve_with_agent
from cleveragents.services.plan_context import PlanContext

ConflictStrategy = Literal["ours", "theirs", "agent"] | None


def sync_plan(context: PlanContext, resolve: ConflictStrategy) -> None:
    context.plan.require_open()
    conclude_conflict(context, resolve)
    candidate = MergeCandidate.from_plan(context.plan)
    if candidate.has_target_moved or not context.plan.repo.is_ancestor(candidate.tip, context.plan.head):
        merge_target(context, candidate, resolve)
    else:
        context.events.emit_note(f"The plan has everything that is on {candidate.target}.")


def merge_target(context: PlanContext, candidate: MergeCandidate, resolve: ConflictStrategy = None) -> None:
    plan, merge = context.plan, candidate.working_merge
    tree, note = merge.tree, ""
    if merge.conflicts:
        if not resolve:
            raise _start_manual_resolution(context, candidate)
        if resolve == "agent":
            tree, method = resolve_with_agent(context, candidate), "by the agent"
        else:
            side = f"the target's side ({candidate.target})" if resolve == "ours" else "the plan's side"
            tree, method = resolve_conflicts(plan.repo, merge, resolve), f"for {resolve}, which is {side}"
        paths = ", ".join(merge.conflict_kinds)
        note = f"{CONFLICT_AMENDMENT_PREFIX} with {candidate.target} resolved {method}: {paths}"
    amendments = [*plan.record.amendments, *filter(None, [note])]
    record = plan.record.copy_with_changes(synced=candidate.incoming_commit, amendments=amendments)
    message = format_commit_message(SYNC_SUBJECT_TEMPLATE.format(target=candidate.target), {"Plan": record.id}, note)
    parents = [plan.head, candidate.incoming_commit]
    plan.append_commit(plan.head, plan.repo.create_commit(plan.write_record_tree(tree, record), parents, message))
    plan.record = record
    context.events.emit_note(note or f"Merged {candidate.target} into the plan.")


def conclude_conflict(context: PlanContext, resolve: ConflictStrategy = None) -> None:
    """End the conflicted state by committing the user's resolution, or with `resolve`, by aborting their merge."""
    plan = context.plan
    if not (conflict := plan.record.conflict):
        return
    worktree = user_worktree.find_user_worktree(plan)
    if worktree and ((git_dir := get_git_dir(worktree)) / "MERGE_HEAD").exists():
        if plan.repo.is_ancestor(conflict.merging, plan.head):
            if (git_dir / "MERGE_HEAD").read_text().strip() == conflict.merging:
                Git(worktree)("reset", "--quiet")  # the process was killed right after the commit
        elif resolve or (git_dir / UPDATE_MARKER_NAME).exists():
            abort_merge(context, worktree)
        else:
            _commit_resolution(plan, worktree, conflict)
    changes: dict[str, object] = {}
    if plan.repo.is_ancestor(conflict.merging, plan.head):
        note = f"{CONFLICT_AMENDMENT_PREFIX} resolved by hand: {', '.join(conflict.paths)}"
        changes = {"synced": conflict.merging, "amendments": [*plan.record.amendments, note]}
    context.save_record("End the conflict", processing_state=conflict.state_before, conflict=None, reason="", **changes)


def abort_pending_merge(context: PlanContext) -> None:
    if (worktree := user_worktree.find_user_worktree(context.plan)) and user_worktree.is_merging(worktree):
        abort_merge(context, worktree)


def abort_merge(context: PlanContext, worktree_path: Path) -> None:
    """Abort the merge in `worktree_path`, saving any changes that the user made under a rescue ref."""
    plan, git = context.plan, Git(worktree_path)
    tree = user_worktree.snapshot_worktree(plan, worktree_path).tree
    conflict, target = plan.record.conflict, plan.record.target or ""
    if not conflict or tree != _build_conflict_tree(plan, changeset.merge_plan_into(plan, conflict.merging, target)):
        message = format_commit_message("Unfinished merge, as it was left", {})
        attempt = plan.repo.create_commit(tree, [plan.head], message)
        context.events.emit_note(f"The unfinished merge is kept at {plan.create_rescue_ref(attempt, 'merge')}.")
    with signals.defer_signals():
        (marker_path := get_git_dir(worktree_path) / UPDATE_MARKER_NAME).touch()
        git("read-tree", "--reset", tree)
        git("read-tree", "--reset", "-u", plan.head)
        git("reset", "--quiet")
        marker_path.unlink()


def create_conflict_error(plan: Plan, worktree_path: Path, kinds: dict[str, str]) -> Error:
    listing = "".join(f"\n  {path} ({kind})" for path, kind in kinds.items())
    hint = (
        f"Your checkout is untouched. Resolve the conflicts in {worktree_path} (`git add` or `git rm` each file), then "
        "run the command again. Or apply or sync with --resolve ours (the target's side), theirs (the plan's) or agent."
    )
    return ConflictError(f"The plan conflicts with {plan.record.target or 'its target'} in:{listing}", hint)


def _build_conflict_tree(plan: Plan, merge: TreeMerge) -> str:
    objects = plan.repo.objects
    record_entry = objects.get_entry(objects.get_tree_id(plan.head), plan.record_path)
    return objects.edit_tree(merge.tree, {plan.record_path: record_entry})


def _start_manual_resolution(context: PlanContext, candidate: MergeCandidate) -> Error:
    plan, merge, target = context.plan, candidate.working_merge, candidate.target
    worktree = user_worktree.ensure_user_worktree(plan)
    if not user_worktree.is_user_worktree(worktree):
        message = f"The plan conflicts with {target}, and its branch is checked out in {worktree}."
        hint = f"Run `git merge {target}` there, or switch that checkout to another branch, or use --resolve."
        return ConflictError(message, hint)
    head_tree = plan.repo.objects.get_tree_id(plan.head)
    require_safe_checkout(plan.repo, worktree, head_tree, _build_conflict_tree(plan, merge), None)
    conflict = PlanConflict.model_construct(
        merging=candidate.incoming_commit, paths=merge.conflict_kinds, state_before=plan.state
    )
    reason = f"Conflicts with {target}."
    if candidate.incoming_commit != candidate.tip:  # `git gc` does not keep a snapshot that only MERGE_HEAD names
        plan.create_rescue_ref(candidate.incoming_commit, "uncommitted")
    with signals.defer_signals():
        context.save_record(reason, processing_state="conflicted", conflict=conflict, reason=reason, target=target)
        # Create the state that `git merge` leaves, except that "ours" is the target's side, as it is for --resolve.
        git, git_dir = Git(worktree), get_git_dir(worktree)
        rows = [f"0 {NULL_OBJECT_ID}\t{path}" for path in merge.stages]
        for path, stages in merge.stages.items():
            rows += [f"{entry.mode} {entry.id} {stage}\t{path}" for stage, entry in stages.items()]
        message = f"{SYNC_SUBJECT_TEMPLATE.format(target=target)}\n\nPlan: {plan.record.id}\n"
        (git_dir / "MERGE_MSG").write_text(message, errors="replace")
        (git_dir / UPDATE_MARKER_NAME).touch()
        (git_dir / "MERGE_HEAD").write_text(f"{candidate.incoming_commit}\n")
        git("read-tree", "--reset", "-u", _build_conflict_tree(plan, merge))
        git("update-index", "-z", "--index-info", input=join_with_nul(rows))
        (git_dir / UPDATE_MARKER_NAME).unlink()
    return create_conflict_error(plan, worktree, merge.conflict_kinds)


def _commit_resolution(plan: Plan, worktree_path: Path, conflict: PlanConflict) -> None:
    repo, objects = plan.repo, plan.repo.objects
    merge = changeset.merge_plan_into(plan, conflict.merging, plan.record.target or "")
    tree = user_worktree.snapshot_worktree(plan, worktree_path).tree
    unmerged = {row.partition("\t")[2] for row in Git(worktree_path).read_fields("ls-files", "--unmerged", "-z")}
    # A conflict that has no markers counts as resolved once the user has changed or staged the file.
    unresolved = {
        path: kind
        for path, kind in merge.conflict_kinds.items()
        if has_new_markers(repo, path, tree, *merge.side_trees.values())
        or (path in unmerged and get_file_entry(objects, tree, path) == get_file_entry(objects, merge.tree, path))
    }
    if unresolved:
        raise create_conflict_error(plan, worktree_path, unresolved)
    subject = SYNC_SUBJECT_TEMPLATE.format(target=plan.record.target)
    message = format_commit_message(subject, {"Plan": plan.record.id, "Actor": "person"})
    commit = repo.create_commit(tree, [plan.head, conflict.merging], message)
    user_worktree.advance_to_commit(plan, worktree_path, commit)
