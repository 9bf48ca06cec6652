"""Applying a plan: merge outside the checkout, check the merged tree, and only then update the target branch."""

from dataclasses import dataclass, field
from typing import BinaryIO

from cleveragents.core import files, signals
from cleveragents.core.constants import get_short_id
from cleveragents.core.errors import (
    EXIT_FAILED,
    EXIT_USAGE,
    EXIT_WAITING,
    ChecksFailedError,
    ConflictError,
    Error,
    Hint,
    PlanCommand,
)
from cleveragents.core.redaction import find_labels
from cleveragents.core.stored_values import SNAPSHOT_SUBJECT
from cleveragents.git.checkouts import find_checkout, require_no_git_operation, require_no_rebase
from cleveragents.git.fast_forward import fast_forward_branch
from cleveragents.git.forge.sanitize import disable_closing_keywords
from cleveragents.git.merge import has_new_markers, merge_trees
from cleveragents.git.objects import get_code_tree
from cleveragents.git.repo import RefMovedError, format_commit_message
from cleveragents.plans import changeset, review
from cleveragents.plans.check import compute_confidence, has_passed
from cleveragents.plans.local.waivers import save_local_waivers
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import PlanUsage
from cleveragents.services.execution import control
from cleveragents.services.execution.lifecycle import create_agent_context
from cleveragents.services.merge import hooks, sync
from cleveragents.services.merge.candidate import MergeCandidate
from cleveragents.services.merge.consent import Consent
from cleveragents.services.plan_context import PlanContext
from cleveragents.services.verification import verifier
from cleveragents.services.verification.check_runner import Verdict, run_checks
from cleveragents.tools.permissions.approvals import is_auto_approved
from cleveragents.tools.permissions.paths import is_note_path
from cleveragents.tools.permissions.screening import ALLOW_SECRET_COMMAND, find_committed_secrets
from cleveragents.tools.text import truncate_middle

MAX_MERGE_ATTEMPTS = 20


@dataclass(frozen=True)
class ApplyOptions:
    into: str | None = None
    squash: bool = False
    resolve: sync.ConflictStrategy = None
    waive: list[str] = field(default_factory=list)
    no_verify: bool = False
    yes: bool = False
    consent: Consent | None = None  # from a review of one revision; it replaces `yes`
    subject: str | None = None
    is_unattended: bool = False  # the user has not reviewed the plan, so any flag stops the apply
    # Defers the flags, the hooks and the signature to the parent's apply, and allows a plan with no code changes.
    into_parent: bool = False
    trailers: dict[str, object] = field(default_factory=dict)  # additional commit trailers


def apply_plan(context: PlanContext, options: ApplyOptions) -> None:
    plan = context.plan
    if plan.state == "applied":
        context.events.emit_note(f"Plan {plan.name} is applied already.")
        return
    context.plan.require_open()
    _validate_plan_hierarchy(plan, options.into)
    waived = resolve_check_names(plan, options.waive)
    sync.conclude_conflict(context, options.resolve)
    require_no_rebase(plan.repo, plan.branch)
    if checkout := find_checkout(plan.repo, plan.branch):
        require_no_git_operation(checkout)
    if newly_waived := [check for check in plan.record.checks if check.name in waived and not check.waived]:
        checks = [
            check.model_copy(update={"waived": check.waived or check in newly_waived}) for check in plan.record.checks
        ]
        notes = [f"Check `{check.name}` waived by {plan.repo.identities[1]}" for check in newly_waived]
        save_local_waivers(plan, waived)
        context.save_record("Waive a check", checks=checks, amendments=[*plan.record.amendments, *notes])
    # `yes` covers the flags that the plan has now, and none that a resolution, a check or a hook adds.
    accepted_flags = (
        _list_flags(MergeCandidate.from_plan(plan, options.into)) if options.yes and not options.consent else []
    )
    consent = options.consent or Consent(flags=frozenset(accepted_flags))
    messages: dict[str, str] = {}  # the commit message for each code tree that has passed the hooks
    with acquire_apply_lock(context):
        for _ in range(MAX_MERGE_ATTEMPTS):
            consent.require_same_code(context)
            candidate = MergeCandidate.from_plan(plan, options.into).include_remote_commits()
            is_ready = _prepare_merge(context, candidate, options, consent)
            if is_ready and _commit_to_target(context, candidate, options, messages):
                return
    message = f"The target, or the tree that the hooks produce, changed in each of {MAX_MERGE_ATTEMPTS} attempts."
    raise Error("target_busy", message, "Nothing was applied. Apply again later.")


def apply_unattended(context: PlanContext, is_requested: bool) -> None:
    """Apply the plan after a run, if `is_requested` (--apply) or if its automation profile applies automatically."""
    plan, gate = context.plan, context.profile.apply
    is_automatic = gate != "ask" and plan.is_open and plan.get_code_tree() != plan.get_code_tree(plan.record.base)
    if not is_requested and not is_automatic:
        return
    if gate != "ask" and not is_auto_approved(gate, confidence := compute_confidence(plan.record.checks)):
        message = f"Its confidence is {confidence:g}, and the profile applies a plan by itself from {gate}."
        hint = t"Read {PlanCommand('diff')}, then run {PlanCommand('apply')}."
        raise Error("low_confidence", message, hint, EXIT_WAITING)
    apply_plan(context, ApplyOptions(is_unattended=True))


def acquire_apply_lock(context: PlanContext) -> BinaryIO:
    """Acquire the lock that serializes applies, so that each is checked once, against all earlier ones."""
    path = context.plan.repo.local_dir / "apply.lock"
    if not (lock_file := files.acquire_lock(path)):
        context.events.emit_note("Waiting for another apply to finish.")
    return lock_file or files.wait_for_lock(path)


def resolve_check_names(plan: Plan, names: list[str]) -> set[str]:
    check_names, resolved_names = [check.name for check in plan.record.checks], set()
    for name in names:
        matches = [name] if name in check_names else [item for item in check_names if name and item.startswith(name)]
        if len(matches) != 1:
            hint = f"Its checks are: {', '.join(map(repr, check_names))}." if check_names else "It has no checks."
            raise Error("no_such_check", f"{name!r} does not name one check of this plan.", hint, EXIT_USAGE)
        resolved_names.add(matches[0])
    return resolved_names


def _validate_plan_hierarchy(plan: Plan, into: str | None) -> None:
    """Raise if `plan` has open subplans, or is a subplan and `into` is not its parent's branch."""
    if plan.record.parent and into not in (None, plan.record.target):
        hint: Hint = f"Apply its parent, {get_short_id(plan.record.parent)}."
        raise Error("is_subplan", f"Plan {plan.name} is a subplan, and merges only into its parent.", hint, EXIT_USAGE)
    if names := [subplan.short_id for subplan in control.list_open_subplans(plan)]:
        hint = t"{PlanCommand('execute')} finishes them. To do without one, cancel it."
        raise Error("subplan_waiting", f"These subplans are not merged yet: {', '.join(names)}", hint, EXIT_WAITING)


def _prepare_merge(context: PlanContext, candidate: MergeCandidate, options: ApplyOptions, consent: Consent) -> bool:
    """Verify `candidate`. Return False if that changed the plan, in which case the merge must be recomputed."""
    plan, repo = context.plan, context.plan.repo
    if plan.get_code_tree() == plan.get_code_tree(candidate.fork.commit) and not options.into_parent:
        hint = t"{PlanCommand('status')} shows whether it has more to do, and {PlanCommand('cancel')} closes it."
        raise Error("empty_changeset", f"Plan {plan.name} changes nothing in {candidate.target}.", hint)
    if candidate.working_merge.conflicts:
        sync.merge_target(context, candidate, options.resolve)
        return False
    context.pins.pin_objects(*candidate.list_objects())
    _reject_conflict_markers(candidate)
    _reject_replayed_snapshot(plan)
    reject_credentials(candidate, options.squash or bool(_explain_forced_squash(candidate)))
    require_no_rebase(repo, candidate.target)
    if candidate.checkout:  # fail before the checks, which can be slow
        candidate.require_safe_checkout(candidate.checkout)
    if not _verify_candidate(context, candidate):
        return False
    if not options.into_parent:
        flags = _list_flags(candidate, options.is_unattended)
        consent.require_accepted_flags(context, flags, can_ask=not options.is_unattended)
    return True


def _list_flags(candidate: MergeCandidate, is_unattended: bool = False) -> list[str]:
    plan = candidate.plan
    trees = plan.get_code_tree(candidate.fork.commit), plan.get_code_tree()
    flags = review.list_flags(plan, *trees)
    if is_unattended:  # every later plan reads the notes, so the user must review a change to one
        changes = plan.repo.objects.diff_trees(*trees)
        flags += [f"changes a note: {change.path}" for change in changes if is_note_path(change.path)]
    return flags


def _reject_conflict_markers(candidate: MergeCandidate) -> None:
    """Raise if the user committed conflict markers. Those that an agent wrote are intentional, as in documentation."""
    plan, repo = candidate.plan, candidate.plan.repo
    is_rebased = changeset.find_start_commit(plan) != plan.record.base
    commit_filter = [] if is_rebased else ["--invert-grep", "--grep=^Tool: "]
    log_options = ("-c", "--name-only", "-z", "--format=", "--no-show-signature", *commit_filter)
    paths = set(filter(None, repo.git.read_fields("log", *log_options, plan.head, f"^{candidate.tip}", "--")))
    sides = (repo.objects.get_tree_id(candidate.incoming_commit), repo.objects.get_tree_id(plan.record.base))
    tree = candidate.working_merge.tree
    if marked_paths := [path for path in paths if has_new_markers(repo, path, tree, *sides)]:
        hint = t"Nothing was applied. Remove them in {PlanCommand('path')}, then apply again."
        raise ConflictError(f"Conflict markers are still in: {', '.join(sorted(marked_paths))}", hint)


def _reject_replayed_snapshot(plan: Plan) -> None:
    """Raise if rebasing a synced `plan` has copied the snapshot of uncommitted work into the plan's own commits."""
    if plan.record.dirty:
        revisions = ("--first-parent", plan.head, f"^{changeset.find_start_commit(plan)}")
        if commit := plan.repo.git("rev-list", "-1", f"--grep=^{SNAPSHOT_SUBJECT}$", *revisions, "--"):
            message = f"Commit {commit[:12]} on {plan.branch} is a snapshot of your uncommitted work."
            hint = t"Nothing was applied. Drop it with `git rebase -i` in {PlanCommand('path')}, then apply again."
            raise Error("snapshot_in_plan", message, hint, EXIT_WAITING)


def reject_credentials(candidate: MergeCandidate, squash: bool) -> None:
    """Raise if the merge adds a credential. Without `squash`, that includes one that is only in the plan's history."""
    plan, repo, objects = candidate.plan, candidate.plan.repo, candidate.plan.repo.objects
    secrets = find_committed_secrets(repo, [(objects.get_tree_id(candidate.tip), candidate.commit_merge.tree)])
    remedy: Hint = t"Remove it in {PlanCommand('path')}, then use --squash."
    if not secrets and not squash:
        commits = repo.git("rev-list", plan.head, f"^{candidate.tip}").split()
        # A merge commit is compared with its last parent, which is the target's side.
        pairs = [(parents[-1], commit) for commit in commits if (parents := objects.get_parents(commit))]
        secrets = find_committed_secrets(
            repo, [(objects.get_tree_id(old), objects.get_tree_id(new)) for old, new in pairs]
        )
        for commit in commits:
            secrets |= dict.fromkeys(find_labels(objects.read_object(commit)), f"the message of {commit[:10]}")
        remedy = "It is only in the plan's history, which --squash omits."
    if secrets:
        listing = "".join(f"\n  {location}: {label}" for label, location in secrets.items())
        hint = t"Nothing has left the plan. {remedy} If it is a false positive: {ALLOW_SECRET_COMMAND}"
        raise Error("credential", f"The plan contains a credential:{listing}", hint, EXIT_WAITING)


def _verify_candidate(context: PlanContext, candidate: MergeCandidate) -> bool:
    plan, repo = context.plan, context.plan.repo
    fork_tree = plan.get_code_tree(candidate.fork.commit)
    applicable = verifier.select_applicable_checks(context, fork_tree, plan.get_code_tree())
    checks = [check for check in applicable if check.is_blocking]
    program_checks = [check for check in checks if check.is_program]
    old_tree = new_tree = get_code_tree(repo.objects, candidate.working_merge.tree)
    verdicts = [Verdict(check, True, check.message) for check in program_checks]
    if not all(has_passed(repo, check, old_tree, plan.record.id) for check in program_checks):
        if candidate.has_target_moved:
            context.events.emit_note(f"{candidate.target} has moved, so the checks run on the merged tree.")
        parents = [candidate.incoming_commit, plan.head]
        commit = repo.create_commit(candidate.working_merge.tree, parents, "Merge, to be checked")
        with context.create_workspace_factory().open_workspace(commit) as workspace:
            verdicts = run_checks(workspace, program_checks, context.config["plan.check_timeout"])
            new_tree = workspace.code_tree
    # The other verdicts are on the plan's own change, which a merge does not alter.
    report = {} if plan.record.output is None else {"output": plan.record.output}
    verdicts += verifier.run_non_program_checks(
        context, checks, report, verdicts, lambda: create_agent_context(context, context.workspace)
    )
    if failed := verifier.filter_blocking_failures(verdicts):
        subject = "the plan's code"
        if candidate.has_target_moved:
            sync.merge_target(context, candidate)
            subject = f"the plan merged with {candidate.target}"
        verifier.record_verdicts(context, verdicts, plan.get_code_tree())
        reason = f"A required check fails on {subject}."
        context.save_record(reason, processing_state="constrained", reason=reason)
        hint = t"Nothing was applied. Let the agent repair it with {PlanCommand('execute')}, or use --waive CHECK."
        raise ChecksFailedError(f"{reason}\n{verifier.format_failures(failed)}", hint, EXIT_FAILED)
    if new_tree != old_tree:
        _commit_tool_changes(context, candidate, old_tree, new_tree, "checks")
        return False
    verifier.record_verdicts(context, verdicts, plan.get_code_tree())
    return True


def _commit_tool_changes(
    context: PlanContext, candidate: MergeCandidate, old_tree: str, new_tree: str, source: str
) -> None:
    """Commit the changes that `source` made to the plan's branch, so that they are checked before they are applied."""
    plan, repo = context.plan, context.plan.repo
    if candidate.has_target_moved:
        sync.merge_target(context, candidate)
    merge = merge_trees(repo, old_tree, repo.objects.get_tree_id(plan.head), new_tree)
    if merge.conflicts:
        message = f"The {source} rewrite lines that you have not committed, in: {', '.join(merge.conflict_kinds)}"
        raise Error("checkout_in_the_way", message, "Commit your own changes, then apply again.", EXIT_WAITING)
    message = format_commit_message(f"Keep what the {source} changed", {"Plan": plan.record.id, "Tool": "check"})
    plan.append_commit(plan.head, repo.create_commit(merge.tree, [plan.head], message))
    context.events.emit_note(f"The {source} changed files. That is now a commit of the plan.")


def _commit_to_target(
    context: PlanContext, candidate: MergeCandidate, options: ApplyOptions, messages: dict[str, str]
) -> bool:
    plan, repo = context.plan, context.plan.repo
    if plan.record.target != candidate.target:  # save it first, since the applied state is read from the target
        context.save_record(f"Set the target to {candidate.target}", target=candidate.target)
    # `revert` finds each apply by its change to the record.
    notes = ["Applied again, with newer work"] if plan.find_record_entry(candidate.tip) else []
    usage, amendments = PlanUsage(**context.agent_state.usage), [*plan.record.amendments, *notes]
    record = plan.record.copy_with_changes(
        phase="apply", processing_state="applied", reason="", usage=usage, amendments=amendments
    )
    closing_commit = plan.create_record_commit(plan.head, record, f"Apply to {candidate.target}")
    squash_reason = None if options.squash else _explain_forced_squash(candidate)
    squash = options.squash or bool(squash_reason)
    parents = [candidate.tip] if squash else [candidate.tip, closing_commit]
    tree = plan.write_record_tree(candidate.commit_merge.tree, record)
    subject = options.subject or (record.title if squash else f"Merge plan: {record.title}")
    message = _build_commit_message(plan, subject, options.trailers)
    context.pins.pin_objects(closing_commit, tree, code_tree := get_code_tree(repo.objects, tree))
    if not (options.no_verify or options.into_parent) and code_tree not in messages:
        hooked_tree, message = hooks.run_commit_hooks(context, tree, parents, message, candidate.target)
        messages[hooked_code_tree := get_code_tree(repo.objects, hooked_tree)] = message
        if hooked_code_tree != code_tree:
            _commit_tool_changes(context, candidate, code_tree, hooked_code_tree, "hooks")
            return False
    message = messages.get(get_code_tree(repo.objects, tree), message)
    commit = (repo.create_commit if options.into_parent else repo.create_signed_commit)(tree, parents, message)
    context.pins.pin_objects(commit)
    if repo.get_branch_tip(plan.branch) != plan.tip:
        hint = "Nothing was applied. Apply again."
        raise Error("branch_moved", f"{plan.branch} got a new commit during the apply.", hint)
    if update := candidate.build_checkout_update(tree):
        context.pins.pin_objects(update.files_after, update.index_before, update.index_after)
        snapshot = repo.create_commit(update.files_before, [candidate.tip], format_commit_message(SNAPSHOT_SUBJECT, {}))
        plan.create_rescue_ref(snapshot, "uncommitted")
    with signals.defer_signals():
        try:
            fast_forward_branch(repo, candidate.target, candidate.current_tip, commit, update)
        except RefMovedError:
            return False
        plan.record = record
        context.events.emit_event("applied", target=candidate.target, commit=commit, squashed=squash)
        try:
            plan.append_commit(plan.head, closing_commit)
        except Error as error:  # not fatal, since the applied state is read from the target
            context.events.emit_note(error.message)
    if squash_reason:
        context.events.emit_note(f"It was applied as one commit, because {squash_reason}.")
    return True


def _explain_forced_squash(candidate: MergeCandidate) -> str | None:
    """Return why the plan's commits must stay out of the target's history, or None if they may be merged."""
    if candidate.must_squash:
        return f"it began on work that {candidate.target} does not have"
    for path, size in candidate.transient_large_blobs.items():
        return f"its history contains files that its result does not, such as {path} ({size / 2**20:.1f} MiB)"
    return None


def _build_commit_message(plan: Plan, subject: str, extra_trailers: dict[str, object]) -> str:
    record = plan.record
    goal = "" if record.goal == record.title else truncate_middle(record.goal, 2000)
    results = {True: "passed", False: "failed", None: "not run"}
    rows = [f"- {'waived' if check.waived else results[check.passed]}: {check.name}" for check in record.checks]
    checks = "\n".join(["Checks", *rows]) if rows else ""
    summary = disable_closing_keywords(truncate_middle(record.summary, 4000))
    body = "\n\n".join(filter(None, [goal, summary, checks]))
    trailers = {"Plan": record.id, "Plan-File": plan.record_path, "Actor": record.execution_actor}
    return format_commit_message(subject, trailers | extra_trailers, body)
