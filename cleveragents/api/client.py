"""The client of the Python API."""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from subprocess import Popen
from typing import Any

from cleveragents.agent import prompts
from cleveragents.api import converters, models, patches, permissions
from cleveragents.api.models import Changes, Comment, Commit, Decision, Event, Options, Status, Summary
from cleveragents.api.polling import EventPoller, SummaryPoller
from cleveragents.core import config, errors, redaction
from cleveragents.core.constants import ProcessingState
from cleveragents.core.errors import EXIT_USAGE, EXIT_WAITING, Error, NoSuchPlanError, NotARepoError, PlanCommand
from cleveragents.core.redaction import redact_data, redact_text
from cleveragents.git.fast_forward import recover_repo
from cleveragents.git.repo import Repo
from cleveragents.git.uncommitted import register_included_secrets
from cleveragents.plans import decisions, user_worktree
from cleveragents.plans.plan import Plan
from cleveragents.plans.review import PlanReview
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.creation.action_resolver import DEFAULT_ACTION
from cleveragents.services.execution import control, correction
from cleveragents.services.merge import apply
from cleveragents.services.merge.consent import Consent
from cleveragents.services.merge.preview import preview_merge
from cleveragents.services.parallel import attempt_runner, subplan_merge
from cleveragents.services.plan_context import NON_INTERACTIVE, allow_false_positives, open_plan_context
from cleveragents.services.plan_service import PlanService
from cleveragents.tools.permissions.approvals import ApprovalAnswer

POLL_SECONDS = 0.1
DIFF_ARGUMENTS = ("-c", "diff.suppressBlankEmpty=false", "diff-tree", "-r", "-p", "-M")


class Client:
    """A thread-safe client for the plans of the repo at `path`. Failures raise `Error`.

    `plan` arguments accept the same names as the command line. Plans run in separate processes that outlive the
    caller. `settings` overrides config keys, as flags do, for the plans that this client starts. If `may_apply` is
    false, no call can cause a plan to be applied. If `may_approve` is false, no call can replace a user's approval.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = ".",
        settings: Mapping[str, Any] = {},
        may_apply: bool = True,
        may_approve: bool = True,
    ) -> None:
        if not Path(path).is_dir():
            raise NotARepoError(f"There is no directory {path}.", "Name a git checkout.")
        self.root = Repo(Path(path).resolve()).root
        register_included_secrets(self.root)
        self.settings = {key: config.parse_setting(key, value, "settings") for key, value in settings.items()}
        self.may_apply, self.may_approve = may_apply, may_approve
        self._child_processes: dict[str, Popen[bytes]] = {}  # by plan id

    def start(self, goal: str, options: Options | None = None) -> Status:
        """Start a plan for `goal`, and return its status once it is running."""
        return self.use(DEFAULT_ACTION, {"goal": goal}, options=options)

    def use(
        self,
        action: str,
        arguments: Mapping[str, str] = {},
        projects: Sequence[str] = (),
        options: Options | None = None,
    ) -> Status:
        """Start a plan from `action` with `arguments`, and return its status once it is running."""
        options = options or Options()
        _reject_nul_characters(action, *arguments, *projects, options.base or "", *options.checks)
        with self._open_repo() as repo:
            resolved, plan_options = permissions.resolve_restricted_action(
                repo, action, list(projects), dict(arguments), options, self.settings, self.may_apply
            )
            if options.checks and not self.may_approve:
                permissions.require_preapproved_commands(resolved)
            plans = attempt_runner.create_attempts([resolved] * options.attempts, plan_options)
            flags = ["--apply"] if options.apply else []
            with _sanitize_errors(plans[0]):
                started = [control.run_detached(plan, flags, self._child_processes) for plan in plans]
                return converters.build_status(started[0])

    def plans(self, state: ProcessingState | None = None) -> list[Summary]:
        """Return the summaries of all plans, or of those in `state`, oldest first."""
        with self._open_repo() as repo:
            summaries = sorted(converters.list_summaries(repo).values(), key=lambda plan: plan.id)
            return [plan for plan in summaries if state in (None, plan.processing_state)]

    def status(self, plan: str) -> Status:
        with self._open_plan(plan) as loaded_plan:
            return converters.build_status(loaded_plan)

    def wait(self, plan: str, timeout: float | None = None) -> Status:
        """Wait until the plan stops for any reason or `timeout` seconds have passed, and return its status."""
        with self._open_plan(plan) as loaded_plan:
            _wait_until_stopped(loaded_plan, math.inf if timeout is None else timeout)
        return self.status(loaded_plan.name)

    def diff(self, plan: str, commit: str | None = None, paths: Sequence[str] = ()) -> str:
        """Return the patch of the plan, or of its commit `commit`, optionally limited to `paths`."""
        _reject_nul_characters(*paths)
        for path in paths:
            if not path or not Path(os.path.normpath(self.root / path)).is_relative_to(self.root):
                message = f"{redact_text(path)!r} is not a path in the repo."
                raise Error("bad_usage", message, "Pass a path relative to the repo's root.", EXIT_USAGE)
        with self._open_plan(plan) as loaded_plan:
            trees = converters.get_diff_trees(PlanReview(loaded_plan), commit)
            patch = loaded_plan.repo.git.run_command(*DIFF_ARGUMENTS, *trees, "--", *paths)
            return patches.redact_patch(patch.stdout.decode(errors="replace"), loaded_plan.repo.objects.read_object)

    def changes(self, plan: str, commit: str | None = None) -> Changes:
        """Return the files that the plan, or its commit `commit`, changes."""
        with self._open_plan(plan) as loaded_plan:
            return converters.build_changes(PlanReview(loaded_plan), commit)

    def commits(self, plan: str) -> list[Commit]:
        with self._open_plan(plan) as loaded_plan:
            return converters.list_commits(loaded_plan)

    def decisions(self, plan: str, superseded: bool = False) -> list[Decision]:
        """Return the plan's decisions, parents first. With `superseded`, include those that corrections undid."""
        with self._open_plan(plan) as loaded_plan:
            return [Decision.from_dict(item) for item in decisions.list_decisions(loaded_plan, superseded)]

    def subplans(self, plan: str) -> list[Status]:
        with self._open_plan(plan) as loaded_plan:
            subplans = (_find_subplan(loaded_plan, item.id) for item in loaded_plan.record.subplans)
            return [converters.build_status(subplan) for subplan in subplans if subplan]

    def attempts(self, plan: str) -> list[Status]:
        """Return the statuses of the plan and the other attempts at its goal, best first."""
        with self._open_plan(plan) as loaded_plan:
            store, ranking = PlanStore(loaded_plan.repo), attempt_runner.compare_attempts(loaded_plan)
            return [converters.build_status(store.load_plan(item["name"])) for item in ranking]

    def merge(self, plan: str) -> models.MergePreview:
        """Preview the merge of the plan into its target, without changing anything."""
        with self._open_plan(plan) as loaded_plan:
            loaded_plan.require_open()
            return models.MergePreview.from_dict(redact_data(preview_merge(PlanReview(loaded_plan))["merge"]))

    def trace(self, plan: str, after: int = 0) -> list[Event]:
        """Return the events whose `seq` is greater than `after`. Only the machine that ran the plan has events."""
        with self._open_plan(plan) as loaded_plan:
            return list(EventPoller(loaded_plan, after).read_new_events())

    def follow(self, plan: str, after: int = 0) -> Iterator[Event]:
        """Yield the events that `trace` returns, then each new event until the plan stops."""
        poller = self.watch(plan, after)
        while poller.is_running:
            yield from poller.read_new_events()
            time.sleep(POLL_SECONDS)
        yield from poller.read_new_events()

    def watch(self, plan: str, after: int = 0) -> EventPoller:
        """Return a poller for the plan's events, as a non-blocking alternative to `follow`."""
        with self._open_plan(plan) as loaded_plan:
            return EventPoller(loaded_plan, after)

    def board(self) -> SummaryPoller:
        """Return a poller for all plan summaries, which is faster than calling `plans` repeatedly."""
        with self._open_repo() as repo:
            return SummaryPoller(repo)

    def apply(self, plan: str, revision: str | None = None, yes: bool = False, squash: bool = False) -> Status:
        """Merge the plan into its target. This blocks while its checks run, if they must run again."""
        with self._open_plan(plan) as loaded_plan:
            if not self.may_apply:
                raise permissions.create_apply_error("This would apply the plan.")
            options = apply.ApplyOptions(yes=yes, squash=squash)
            if revision is not None and loaded_plan.is_open:
                if (review := PlanReview(loaded_plan)).revision != revision:
                    message = "The plan has changed since you read it. Nothing was applied."
                    raise Error("plan_changed", message, "Review it again.", EXIT_WAITING)
                consent = Consent(review.diff_trees[1], frozenset(review.flags if yes else ()))
                options = replace(options, consent=consent)
            with open_plan_context(loaded_plan, NON_INTERACTIVE) as context:  # commits the edits in the user worktree
                PlanService(context).apply_plan(options)
            return converters.build_status(context.plan)

    def cancel(self, plan: str, reason: str = "") -> Status:
        """Cancel the plan, stopping it first if it is running. Its branch is not deleted."""
        with self._open_plan(plan) as loaded_plan:
            return converters.build_status(PlanService.cancel_plan(loaded_plan, reason, NON_INTERACTIVE))

    def pause(self, plan: str) -> Status:
        with self._open_plan(plan) as loaded_plan:
            return converters.build_status(control.stop_plan(loaded_plan))

    def resume(self, plan: str) -> Status:
        """Resume the plan where it stopped. This does not approve a pending request."""
        with self._open_plan(plan) as loaded_plan:
            self._require_run_permission(loaded_plan)
            return self._resume_plan(loaded_plan)

    def approve(self, plan: str, request: str | None = None, always: bool = False) -> Status:
        """Approve the pending request and resume the plan. If `request` is set, it must be the pending one's id."""
        return self._answer_approval(plan, request, ApprovalAnswer(True, always))

    def deny(self, plan: str, request: str | None = None, reason: str = "") -> Status:
        """Deny the pending request and resume the plan. The agent receives `reason`."""
        return self._answer_approval(plan, request, ApprovalAnswer(False, reason=reason))

    def prompt(self, plan: str, text: str = "", comments: Sequence[Comment] = ()) -> Status:
        """Send `text` and `comments` to answer a question, guide a running plan or extend a finished one."""
        with self._open_plan(plan) as loaded_plan:
            self._require_run_permission(loaded_plan)
            PlanService.send_guidance(loaded_plan, "\n\n".join([text, *map(_format_comment, comments)]))
            return self._resume_plan(loaded_plan)

    def correct(self, decision: str, text: str, mode: correction.CorrectionMode = "revert") -> Status:
        """Rewind to before `decision` and rerun with `text`. With `mode="append"`, fix it from the current state."""
        with self._open_decision(decision) as (loaded_plan, entry):
            self._require_run_permission(loaded_plan)
            return self._resume_plan(correction.correct_decision(loaded_plan, entry, mode, text, NON_INTERACTIVE))

    def preview_correction(self, decision: str) -> models.CorrectionPreview:
        """Return what `correct` would undo, without changing anything."""
        with self._open_decision(decision) as (loaded_plan, entry):
            return models.CorrectionPreview.from_dict(redact_data(correction.preview_correction(loaded_plan, entry)))

    def _answer_approval(self, plan: str, request: str | None, answer: ApprovalAnswer) -> Status:
        with self._open_plan(plan) as loaded_plan:
            if not self.may_approve:
                raise permissions.create_approve_error("This would answer on the user's behalf.")
            self._require_run_permission(loaded_plan)
            # The process that asked releases the lock shortly after the question is visible.
            with open_plan_context(loaded_plan, NON_INTERACTIVE, timeout_seconds=2) as context:
                PlanService(context).answer_approval(answer, request)
            return self._resume_plan(context.plan)

    def _require_run_permission(self, plan: Plan) -> None:
        plan.require_open()
        if not self.may_apply:
            permissions.require_manual_apply(plan)
            process = self._child_processes.get(plan.record.id)
            if plan.is_running and not (process and process.poll() is None):
                raise permissions.create_apply_error("Someone else is running this plan, perhaps with --apply.")
            if plan.record.parent:  # a subplan's work is merged into its parent
                self._require_run_permission(PlanStore(plan.repo).find_plan(plan.record.parent))

    def _resume_plan(self, plan: Plan) -> Status:
        if plan.state != "processing":
            # A process that has just finished the plan releases its lock shortly after, and reads no more guidance.
            _wait_until_stopped(plan, timeout_seconds=2)
        running_plan = plan if plan.is_running else control.run_detached(plan, [], self._child_processes)
        return converters.build_status(running_plan)

    @contextmanager
    def _open_repo(self) -> Iterator[Repo]:
        """Open a new `Repo` for each call: it is not thread-safe, and the git config may have changed."""
        repo = Repo(self.root)
        try:
            with redaction.open_scope(), _sanitize_errors(None):
                with suppress(Error):  # an operation that needs the settings reports their error
                    allow_false_positives(repo, config.Config(repo.root, self.settings))
                user_worktree.repair_worktree_links(repo)
                recover_repo(repo)
                yield repo
        finally:
            repo.close()

    @contextmanager
    def _open_plan(self, name: str) -> Iterator[Plan]:
        if not name.strip():  # a script's unset variable must not pick a plan to apply or cancel
            raise NoSuchPlanError("The plan's name is empty.", t"{PlanCommand('list', plan_id='')} shows them.")
        with self._open_repo() as repo, _sanitize_errors(plan := PlanStore(repo).find_plan(name)):
            yield plan

    @contextmanager
    def _open_decision(self, decision_id: str) -> Iterator[tuple[Plan, dict[str, Any]]]:
        if not decision_id.rpartition(".")[0].strip():  # a bare number would select whichever plan is open
            message = f"{decision_id!r} is not the id of a decision."
            raise Error("no_such_decision", message, "The format is PLAN.NUMBER.", EXIT_USAGE)
        with self._open_repo() as repo:
            plan, decision = decisions.find_decision(PlanStore(repo), decision_id)
            with _sanitize_errors(plan):
                yield plan, decision


def _wait_until_stopped(plan: Plan, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while plan.is_running and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _find_subplan(parent: Plan, subplan_id: str) -> Plan | None:
    if parent.tip:
        return subplan_merge.load_subplan(parent, subplan_id)
    with suppress(Error):  # its record was merged with its parent's, unless it failed
        return PlanStore(parent.repo).find_plan(subplan_id)
    return None


@contextmanager
def _sanitize_errors(plan: Plan | None) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise errors.format_error(error, plan.short_id if plan else None) from None


def _reject_nul_characters(*arguments: str) -> None:
    if any("\0" in argument for argument in arguments):  # a subprocess argument cannot contain one
        raise Error("bad_usage", "A name or a command has a NUL character in it.", "Remove that.", EXIT_USAGE)


def _format_comment(comment: Comment) -> str:
    location = f"{comment.path}:{comment.line}{', a line that you removed' if comment.side == 'old' else ''}"
    code = " ".join(comment.code.split())[:300]
    return prompts.render_prompt("line_comment", place=location, code=code, text=comment.text)
