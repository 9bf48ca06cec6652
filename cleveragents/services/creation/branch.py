"""Creating the branch and the first record of a resolved plan."""

import os
import re
import shutil
import time
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from ulid import ULID

from cleveragents.agent.decisions import DecisionTree
from cleveragents.core import redaction
from cleveragents.core.constants import get_short_id
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.git.checkouts import require_no_git_operation
from cleveragents.git.repo import Repo, format_single_line
from cleveragents.git.uncommitted import commit_uncommitted_work
from cleveragents.plans.local import options
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import FORMAT_VERSION, DecisionRecord, PlanInvariant, PlanRecord
from cleveragents.services.creation.action_resolver import ResolvedPlan
from cleveragents.services.plan_context import (
    PlanContext,
    UserInterface,
    acquire_plan_lock,
    allow_false_positives,
    get_recorded_settings,
)

StartPoint = tuple[str, str | None, dict[str, str]]  # the base, the target, and the paths that a snapshot omitted


def generate_plan_id() -> str:
    """Return a random ULID. The library's are sequential within a millisecond, so siblings' short ids look alike."""
    return str(ULID(ULID().bytes[:6] + os.urandom(10)))


@contextmanager
def create_plan(
    resolved: ResolvedPlan,
    plan_options: PlanOptions,
    ui: UserInterface,
    plan_id: str = "",
    start_point: StartPoint | None = None,
    **extra_fields: Any,
) -> Iterator[PlanContext]:
    """Create the plan's branch, lock the plan, and yield its context. `extra_fields` are added to its record."""
    repo = resolved.repo
    title = format_single_line(resolved.fields["goal"].partition("\n")[0].lstrip("# ")) or "Plan"
    fields = dict(resolved.fields, title=resolved.fields.get("title", title), **extra_fields)
    initial_decisions, decisions = _build_initial_decisions(fields, resolved.decisions), DecisionTree()
    for decision in initial_decisions:
        decisions.apply_event({"type": "decision", "made": decision})
    repo.require_recent_git()
    base, target, omitted = start_point or resolve_start_point(repo, plan_options)
    record = PlanRecord.model_construct(
        format=FORMAT_VERSION,
        id=plan_id or generate_plan_id(),
        phase="strategize",
        processing_state="queued" if plan_options.is_queued else "processing",
        attachments=list(plan_options.attachments),
        settings=get_recorded_settings(resolved.config),
        created=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        target=target,
        folder=repo.relative_cwd,
        base=base,
        dirty=plan_options.include_uncommitted and base != repo.resolve_commit("HEAD"),
        definitions=resolved.definitions.digests,
        decisions=[DecisionRecord.model_construct(**item) for item in decisions.entries],
        **fields,
    )
    stem = PurePosixPath(record.adopted.file).stem.lower() if record.adopted else slugify_title(record.title)
    plan = Plan(repo, f"{stem}-{get_short_id(record.id)}", record, None)
    with acquire_plan_lock(plan), redaction.open_scope():
        allow_false_positives(repo, resolved.config)
        try:
            options.save_local_state(plan, **resolved.local_state, definitions=resolved.definitions.to_json())
            tip = plan.create_record_commit(base, record, f"Plan: {record.title}")
            repo.update_ref(f"refs/heads/{plan.branch}", tip, None)
        except BaseException:
            shutil.rmtree(plan.local_dir)
            raise
        plan.tip = tip
        with PlanContext(plan, ui, is_new=True) as context:
            context.definitions.pinned |= resolved.definitions.pinned  # avoids validating them again
            context.events.emit_event("started", plan=plan.name, base=base, target=target, dirty=record.dirty)
            context.events.emit_event("state", phase=record.phase, state=record.processing_state, reason="")
            for decision in initial_decisions:
                context.events.emit_event("decision", made=decision)
            if omitted:
                context.events.emit_event("left_out", paths=omitted)
            yield context


def build_invariant_decision(invariant: PlanInvariant) -> dict[str, Any]:
    rationale = f"From the {invariant.source} scope{', non-overridable' if invariant.non_overridable else ''}."
    question = "Which rule must hold?"
    return {"type": "invariant_enforced", "question": question, "chosen": invariant.text, "rationale": rationale}


def _build_initial_decisions(fields: dict[str, Any], extra_decisions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    goal = fields["goal"] if len(fields["goal"]) <= 500 else fields["title"]
    root = {"type": "prompt_definition", "question": "What is the goal?", "chosen": goal}
    return [root, *map(build_invariant_decision, fields["invariants"]), *extra_decisions]


def discard_plan(plan: Plan) -> None:
    """Delete the branch and the local state of a `plan` that has done no work."""
    plan.repo.update_ref(f"refs/heads/{plan.branch}", None, plan.tip)
    shutil.rmtree(plan.local_dir)
    plan.tip = None


def resolve_base(repo: Repo, plan_options: PlanOptions) -> str:
    if base := repo.resolve_commit(plan_options.base or "HEAD"):
        return base
    if plan_options.base:
        hint = "Give --base a branch, tag or commit."
        raise Error("bad_base", f"{plan_options.base!r} is not a commit.", hint, EXIT_USAGE)
    hint = "Make one: git add -A && git commit -m 'First commit' (add --allow-empty if there are no files)."
    raise Error("no_commits", "This branch has no commits yet, and a plan starts from one.", hint, EXIT_USAGE)


def resolve_start_point(repo: Repo, plan_options: PlanOptions) -> StartPoint:
    if plan_options.include_uncommitted and plan_options.base:
        raise Error("bad_usage", "--dirty cannot be combined with --base.", "Remove one of them.", EXIT_USAGE)
    base = resolve_base(repo, plan_options)
    target = (plan_options.base or "").removeprefix("refs/heads/") or None
    if not target or not repo.get_branch_tip(target):
        target = plan_options.target or repo.get_current_branch()
    if not plan_options.include_uncommitted:
        return base, target, {}
    require_no_git_operation(repo.root)
    base, snapshot = commit_uncommitted_work(repo.git, repo, base)
    return base, target, snapshot.omitted


def slugify_title(title: str) -> str:
    ascii_title = unicodedata.normalize("NFKD", title).encode("ascii", "ignore").decode().lower()
    slug = "-".join(re.findall("[a-z0-9]+", ascii_title))
    if len(slug) > 40:
        return slug[:41].rpartition("-")[0] or slug[:40]
    return slug or "plan"
