"""Convert plans to the API's response models."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cleveragents.api.models import Changes, Commit, RequiredAction, Status, Summary
from cleveragents.core.constants import BRANCH_PREFIX
from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand
from cleveragents.core.redaction import redact_data, redact_text
from cleveragents.git.objects import NULL_OBJECT_ID
from cleveragents.git.repo import Repo
from cleveragents.plans import decisions
from cleveragents.plans.history.listing import PlanListing
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.plan import Plan
from cleveragents.plans.review import PlanReview, parse_line_count
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.tools.permissions.approvals import ApprovalManager

PLAN_REF_PREFIX = f"refs/heads/{BRANCH_PREFIX}"
# Keyed by a plan's state or, if it is paused, by the code of the error that paused it.
REQUIRED_ACTIONS: dict[str, RequiredAction] = {
    "complete": "review",
    "conflicted": "conflict",
    "errored": "repair",
    "constrained": "repair",
    "paused": "resume",
    "approval_needed": "approval",
    "denied": "approval",
    "blocked": "answer",
}


def build_summary(plan: Plan) -> Summary:
    fields = PlanReview(plan).build_summary()
    return Summary.from_dict(fields | {"tip": plan.tip, "needs": _get_required_action(fields, plan.record.waiting_for)})


def list_summaries(repo: Repo) -> dict[str, Summary]:
    """Return every plan's summary by name, from the index that `plan list` uses."""
    store, tips, summaries = PlanStore(repo), repo.list_refs(PLAN_REF_PREFIX), {}
    for name, text in PlanListing(store).render_summaries("api", json.dumps).items():
        fields = json.loads(text)
        waiting_for = store.load_plan(name).record.waiting_for if fields["processing_state"] == "paused" else ""
        fields |= {"tip": tips.get(PLAN_REF_PREFIX + name), "needs": _get_required_action(fields, waiting_for)}
        summaries[name] = Summary.from_dict(fields)
    return summaries


def build_status(plan: Plan) -> Status:
    review, record = PlanReview(plan), plan.record
    fields = review.build_details() | record.model_dump(include={"goal", "guidance", "evidence", "output"})
    question = _read_pending_question(plan) if fields["processing_state"] == "paused" else None
    # Only the machine that ran a plan has its pending question. On another machine, resuming asks it again.
    waiting_for = "blocked" if record.waiting_for == "blocked" else ""
    needs = "approval" if question else _get_required_action(fields, waiting_for)
    fields |= {"steps": record.strategy.steps if record.strategy else [], "question": question, "needs": needs}
    return Status.from_dict(redact_data(fields) | {"tip": plan.tip, "revision": review.revision})


def get_diff_trees(review: PlanReview, commit: str | None) -> tuple[str, str]:
    """Return the code trees before and after the plan, or its commit `commit`."""
    if commit is None:
        return review.diff_trees
    plan = review.plan
    matches = [item["commit"] for item in review.list_commits() if item["commit"].startswith(commit)]
    if len(matches) != 1 or not re.fullmatch("[0-9a-f]{4,40}", commit):
        message = f"{commit!r} is not one of the commits of {plan.name}."
        raise Error("no_such_commit", message, t"{PlanCommand('log')} lists them.", EXIT_USAGE)
    return plan.get_code_tree(plan.repo.objects.get_parents(matches[0])[0]), plan.get_code_tree(matches[0])


def build_changes(review: PlanReview, commit: str | None) -> Changes:
    arguments = ("diff-tree", "-r", "-z", "-M", "--raw", "--numstat", *get_diff_trees(review, commit))
    rows, files, file_index = iter(review.plan.repo.git.read_fields(*arguments)), [], 0
    for row in rows:  # git lists the modes and blobs of all files, then their line counts
        if row.startswith(":"):
            old_mode, new_mode, old, new, kind = row.removeprefix(":").split()
            file: dict[str, Any] = {"old_path": redact_text(next(rows)) if kind.startswith("R") else None}
            file["path"] = redact_text(next(rows))
            for side, mode, blob in (("old", old_mode, old), ("new", new_mode, new)):
                file[side] = None if blob == NULL_OBJECT_ID else {"mode": mode, "blob": blob}
            files.append(file)
        else:
            added, removed, path = row.split("\t", 2)
            if not path:  # skip the two paths of a rename
                next(rows), next(rows)
            files[file_index] |= {"added": parse_line_count(added), "removed": parse_line_count(removed)}
            file_index += 1
    return Changes.from_dict({"revision": review.revision, "files": files})


def list_commits(plan: Plan) -> list[Commit]:
    all_decisions, commits = decisions.list_decisions(plan, include_superseded=True), []
    for item in redact_data(PlanReview(plan).list_commits()):
        step, decision_id = item["step"] or 0, None
        for decision in all_decisions:
            # Subplans are merged in the same step that spawns them.
            if decision["step"] < step or (decision["step"] == step and decision["type"] == "subplan_spawn"):
                decision_id = decision["id"]
        trees = set(map(plan.get_code_tree, [item["commit"], *plan.repo.objects.get_parents(item["commit"])[:1]]))
        commits.append(Commit.from_dict(item | {"changes_code": len(trees) > 1, "decision": decision_id}))
    return commits


def _get_required_action(fields: Mapping[str, Any], waiting_for: str) -> RequiredAction | None:
    state = fields["processing_state"]
    if state == "complete" and fields["read_only"]:
        return None  # it has nothing to apply, so it would need review forever
    if state == "paused" and not fields["interrupted"]:
        return REQUIRED_ACTIONS.get(waiting_for, "resume")
    return REQUIRED_ACTIONS.get(state)


def _read_pending_question(plan: Plan) -> dict[str, str] | None:
    approvals = ApprovalManager(None)
    with suppress(Error):  # resuming reports a corrupt journal
        for event in Journal(plan.local_dir).read_events():
            if not event.get("undone"):
                approvals.apply_event(event)
    return approvals.pending_question and {key: approvals.pending_question[key] for key in ("request", "text", "topic")}
