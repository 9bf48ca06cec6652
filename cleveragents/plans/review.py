"""Build the summary, diff, flags and commit list of a plan for review."""

import calendar
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cleveragents.agent.state import AgentState
from cleveragents.core.redaction import find_secrets, redact_data
from cleveragents.git.objects import NULL_OBJECT_ID, get_code_tree
from cleveragents.plans import changeset, user_worktree
from cleveragents.plans.check import compute_confidence, has_passed
from cleveragents.plans.flags import compute_flags
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.local.options import load_local_state
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import INTERRUPTED_REASON
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.plans.summary import CheckSummary, PlanDetails, PlanSummary
from cleveragents.tools.permissions.allowances import Allowances
from cleveragents.tools.permissions.paths import is_note_path


def build_access_policy(plan: Plan) -> Allowances:
    record, root = plan.record, plan.repo.root
    hooks_path = os.path.relpath(root / os.path.expanduser(plan.repo.config.get("core.hookspath", "..")), root)
    if hooks_path.startswith("..") or hooks_path == ".":
        hooks_path = ""
    is_manual = record.execution_actor == "person" and bool(load_local_state(plan, "typed"))
    rules = (record.allow, record.ask, record.inside, record.read_only_paths)
    return Allowances(*rules, hooks_path, is_manual, ancestor_allowances=record.allow_above)


def list_flags(plan: Plan, old_tree: str, new_tree: str) -> list[str]:
    """Return the flags for the diff between the trees. Each completes the sentence "This plan ..."."""
    changes = list(plan.repo.objects.diff_trees(old_tree, new_tree))
    flags = compute_flags(plan.repo.objects, changes, [check.command for check in plan.record.checks])
    policy = build_access_policy(plan)
    for change in changes:
        if policy.get_denial_reason(change.path) and not is_note_path(change.path):
            flags.append(f"changes a file outside its allowances: {change.path}")
    if plan.tip and plan.is_open and (worktree_path := user_worktree.find_user_worktree(plan)):
        edits = user_worktree.snapshot_worktree(plan, worktree_path)
        flags += [f"omits a file in its worktree: {path} ({edits.omitted[path]})" for path in edits.lost_paths]
    state = plan.record.conflict.state_before if plan.record.conflict else plan.state
    if state in ("queued", "paused", "errored") or (state == "processing" and not plan.is_running):
        flags.append("was not finished by its agent")
    return flags


def parse_line_count(text: str) -> int | None:
    return None if text == "-" else int(text)  # `--numstat` prints "-" for a binary file


def _iter_strings(data: Any) -> Iterator[str]:
    for value in data.values() if isinstance(data, dict) else data:
        if isinstance(value, str):
            yield value
        elif value and isinstance(value, dict | list):
            yield from _iter_strings(value)


@dataclass
class PlanReview:
    plan: Plan

    @cached_property
    def tree(self) -> str:
        """The plan's tree, including uncommitted edits or a conflict resolution in its user worktree."""
        plan = self.plan
        worktree_path = user_worktree.find_user_worktree(plan)
        if worktree_path and (self.is_resolving_conflict or not user_worktree.is_merging(worktree_path)):
            return user_worktree.snapshot_worktree(plan, worktree_path).tree
        return plan.repo.objects.get_tree_id(plan.head)

    @cached_property
    def is_resolving_conflict(self) -> bool:
        worktree_path = user_worktree.find_user_worktree(self.plan) if self.plan.record.conflict else None
        return worktree_path is not None and user_worktree.is_resolving_conflict(self.plan, worktree_path)

    @cached_property
    def flags(self) -> list[str]:
        return list_flags(self.plan, *self.diff_trees)

    @cached_property
    def revision(self) -> str:
        """An id for the reviewed content: the tip, the code with any uncommitted edits, and the flags."""
        digest = hashlib.sha256(ascii([self.diff_trees[1], self.flags]).encode()).hexdigest()
        return f"{(self.plan.tip or NULL_OBJECT_ID)[:16]}.{digest[:16]}"

    @cached_property
    def diff_trees(self) -> tuple[str, str]:
        """The ChangeSet, as the code trees before and after."""
        plan = self.plan
        may_be_in_history = plan.state == "applied" or plan.record.reverted or not plan.tip
        if may_be_in_history and (containing_commit := PlanStore(plan.repo).find_containing_commit(plan)):
            return changeset.find_applied_trees(plan, containing_commit)
        if plan.record.conflict and self.is_resolving_conflict:
            start = plan.record.conflict.merging
        else:
            target_tip = None if plan.record.reverted else changeset.get_target_tip(plan)
            start = changeset.find_fork_point(plan, target_tip).commit
        return plan.get_code_tree(start), get_code_tree(plan.repo.objects, self.tree)

    @cached_property
    def changed_paths(self) -> set[str]:
        return {change.path for change in self.plan.repo.objects.diff_trees(*self.diff_trees)}

    def build_summary(self) -> PlanSummary:
        plan, record = self.plan, self.plan.record
        is_interrupted = plan.state == "processing" and not plan.is_running
        live_usage = self._read_journal_usage() if plan.state == "processing" else None
        checks = self._summarize_checks()
        verdicts = zip(record.checks, (check["passed"] for check in checks), strict=True)
        summary: PlanSummary = {
            "id": record.id,
            "name": plan.name,
            "title": record.title,
            "action": record.action,
            "automation_profile": record.automation_profile,
            "strategy_actor": record.strategy_actor,
            "execution_actor": record.execution_actor,
            "estimation_actor": record.estimation_actor,
            "invariant_actor": record.invariant_actor,
            "review_actor": record.review_actor,
            "projects": record.projects,
            "linked": record.linked,
            "parent": record.parent,
            "subplans": [item.model_dump() for item in record.subplans],
            "rivals": record.rivals,
            "read_only": record.read_only,
            "estimate": record.estimate or None,
            "invariants": [invariant.model_dump(exclude_defaults=True) for invariant in record.invariants],
            "phase": record.phase,
            "processing_state": "paused" if is_interrupted else plan.state,
            "interrupted": is_interrupted,
            "reason": INTERRUPTED_REASON if is_interrupted else record.reason,
            "usage": live_usage or record.usage.model_dump(),
            "reverted": record.reverted,
            "branch": plan.branch,
            "target": record.target,
            "base": record.base,
            "file": plan.record_path,
            "checks": checks,
            "confidence": compute_confidence(check.model_copy(update={"passed": passed}) for check, passed in verdicts),
            "summary": record.summary,
            "created": record.created,
        }
        # A fetched or manually edited record can contain secrets. One scan is faster than redacting each field.
        return redact_data(summary) if find_secrets("\n".join(_iter_strings(summary))) else summary

    def get_summary_cache_key(self) -> str | None:
        """Return a key that covers all inputs of the summary of a plan with a branch, or None if it is running."""
        plan, record = self.plan, self.plan.record
        if plan.state == "processing":
            return None
        # A revert is stored in the target's copy of the record, so it does not change the tip.
        record_hash = hashlib.sha256(ascii(record).encode()).hexdigest() if record.reverted else ""
        checks = self._summarize_checks() if plan.is_open else ""
        return f"{plan.name} {plan.tip} {plan.state} {record.target} {record_hash} {checks}"

    def build_details(self) -> PlanDetails:
        """Return the summary plus the fields that require the diff: `changes` and `flags`."""
        rows = iter(self.plan.repo.git.read_fields("diff-tree", "-r", "-z", "-M", "--numstat", *self.diff_trees))
        changes = []
        for row in rows:
            added, removed, path = row.split("\t", 2)
            paths = {"path": path} if path else {"from": next(rows), "path": next(rows)}
            changes.append({**paths, "added": parse_line_count(added), "removed": parse_line_count(removed)})
        return {**self.build_summary(), "changes": changes, "flags": self.flags}

    def build_artifacts(self) -> dict[str, Any]:
        """Return the plan's result, metadata and verification for other programs."""
        plan, record, details = self.plan, self.plan.record, self.build_details()
        created_time = updated_time = calendar.timegm(time.strptime(record.created, "%Y-%m-%dT%H:%M:%SZ"))
        if commits := changeset.list_record_commits(plan, plan.tip or "HEAD"):
            commit_time = plan.repo.git("log", "-1", "--no-show-signature", "--format=%ct", commits[-1], "--")
            updated_time = int(commit_time or created_time)
        result = redact_data(record.model_dump(include={"summary", "output", "evidence"}))
        metadata = {
            "plan": record.id,
            **{key: details[key] for key in ("title", "action", "branch", "processing_state", "usage")},
            "actor": record.execution_actor,
            "started": record.created,
            "updated": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(updated_time)),
            "seconds": max(0, updated_time - created_time),
        }
        result["changed_files"] = sorted(self.changed_paths)
        verification = {"confidence": details["confidence"], "verifiers": details["checks"], "flags": details["flags"]}
        return {"result": result, "metadata": metadata, "verification": verification}

    def list_commits(self) -> list[dict[str, Any]]:
        plan = self.plan
        if plan.tip:
            selection = ["--first-parent", plan.tip]
        else:
            selection = ["--fixed-strings", f"--grep=Plan: {plan.record.id}", "--ignore-missing", "HEAD"]
        trailers = (f"%(trailers:key={key},valueonly,separator=%x2C)" for key in ("Plan", "Step", "Tool", "Actor"))
        options = ("-z", "--reverse", "--no-show-signature", "--format=" + "%x00".join(["%H", "%s", *trailers]))
        fields = plan.repo.git.read_fields("log", *options, *selection, f"^{plan.record.base}", "--")
        rows = [fields[start : start + 6] for start in range(0, len(fields), 6)]
        # If the user has rebased the branch, the target's commits precede the plan's.
        first = next((index for index, (_, _, plan_id, *_) in enumerate(rows) if plan_id == plan.record.id), 0)
        commits = []
        for commit, subject, _, step, tool, actor in rows[first:]:
            values = {"step": int(step) if step.isdecimal() else None, "tool": tool or None, "actor": actor or None}
            commits.append({"commit": commit, "subject": subject, **values})
        return commits

    def _summarize_checks(self) -> list[CheckSummary]:
        plan, record = self.plan, self.plan.record
        tree = changeset.compute_code_tree_id(plan, self.tree) if plan.is_open and record.checks else ""
        is_current = not tree or tree == record.checked_tree
        return [
            {
                "name": check.name,
                "mode": check.mode,
                "passed": check.passed if is_current else (has_passed(plan.repo, check, tree, record.id) or None),
                "stale": not is_current and check.passed is not None,
                "fails_on_base": check.fails_on_base,
                "waived": check.waived,
                "skipped": check.skipped and is_current,
                "weight": float(check.weight),
                "message": check.message if is_current else "",
            }
            for check in record.checks
        ]

    def _read_journal_usage(self) -> dict[str, Any] | None:
        """Sum the usage in the journal. Tool output dominates the file, so only lines with usage are parsed."""
        agent_state, path = AgentState(), Journal(self.plan.local_dir).path
        # `plan execute` reports a missing or corrupt journal.
        with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb", buffering=2**20) as file:
            for line in file:
                if b'"usage":{' in line and line.endswith(b"\n") and "usage" in (event := json.loads(line)):
                    agent_state.apply_event({"type": "compacted", "usage": event["usage"]})
            return agent_state.usage
        return None
