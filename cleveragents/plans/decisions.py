"""Read a plan's decisions. All data comes from git, so this works in any clone."""

import math
import re
from typing import Any

from cleveragents.agent.decisions import Decision
from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand
from cleveragents.core.redaction import redact_data
from cleveragents.plans.plan import Plan
from cleveragents.plans.review import PlanReview
from cleveragents.plans.store.plan_store import PlanStore

# These affect every later commit of the plan.
PLAN_WIDE_DECISION_TYPES = ("prompt_definition", "invariant_enforced", "strategy_choice")


def list_decisions(plan: Plan, include_superseded: bool = False) -> list[Decision]:
    """Return the decisions in chronological order, so each parent precedes its children."""
    decisions = []
    for number, item in enumerate(plan.record.decisions, 1):
        if include_superseded or not item.superseded:
            parent_id = f"{plan.short_id}.{item.parent}" if item.parent and item.parent < number else None
            fields = {"id": f"{plan.short_id}.{number}", "type": item.type or "implementation_choice"}
            decisions.append({**item.model_dump(), **fields, "parent": parent_id})
    return list(redact_data(decisions))


def get_decision_number(decision: Decision) -> int:
    return int(decision["id"].rpartition(".")[2])


def find_decision(store: PlanStore, decision_id: str) -> tuple[Plan, Decision]:
    """Resolve `decision_id`, which is `PLAN.NUMBER`, or just `NUMBER` for the default plan."""
    if not (match := re.fullmatch(r"(?:(.+)\.)?([0-9]{1,6})", decision_id.strip())):
        hint = t"{PlanCommand('tree', plan_id='')} shows the ids, which are PLAN.NUMBER."
        raise Error("no_such_decision", f"{decision_id!r} is not the id of a decision.", hint, EXIT_USAGE)
    plan = store.find_plan(match[1], default_to_latest=True)
    decisions = list_decisions(plan, include_superseded=True)
    if not 1 <= int(match[2]) <= len(decisions):
        hint = t"{PlanCommand('tree', plan_id=plan.short_id)} shows its {len(decisions)} decisions."
        raise Error("no_such_decision", f"Plan {plan.name} has no decision {match[2]}.", hint, EXIT_USAGE)
    return plan, decisions[int(match[2]) - 1]


def explain_decision(plan: Plan, decision: Decision) -> dict[str, Any]:
    """Return `decision` with its ancestors, its children and the commits that resulted from it."""
    by_id = {item["id"]: item for item in list_decisions(plan, include_superseded=True)}
    ancestors, subtree_ids = [decision], {decision["id"]}
    while ancestors[0]["parent"]:
        ancestors.insert(0, by_id[ancestors[0]["parent"]])
    for item in by_id.values():
        if item["parent"] in subtree_ids:
            subtree_ids.add(item["id"])
    children = [item for item in by_id.values() if item["parent"] == decision["id"]]
    unrelated = [item for item in by_id.values() if item["id"] not in subtree_ids]
    commits = _list_resulting_commits(plan, decision, unrelated)
    return decision | {"plan": plan.record.id, "ancestors": ancestors[:-1], "children": children, "commits": commits}


def list_active_decisions(plan: Plan, step: int | None) -> list[Decision]:
    """Return the decisions that were in effect at `step`, or all current decisions if `step` is None."""
    return [item for item in list_decisions(plan) if step is None or item["step"] < step]


def _exclude_rewound_commits(plan: Plan, commits: list[dict[str, Any]]) -> list[dict[str, Any]]:
    index_by_commit = {item["commit"]: index for index, item in enumerate(commits)}
    retained, index = [], len(commits) - 1
    while plan.record.rewinds and index >= 0:
        retained.append(commits[index])
        restored = plan.repo.objects.get_message(commits[index]["commit"]).partition("\nRestores: ")[2].strip()
        index = min(index - 1, index_by_commit.get(restored, index))
    return retained[::-1] or commits


def _list_resulting_commits(plan: Plan, decision: Decision, unrelated: list[Decision]) -> list[dict[str, Any]]:
    """Return the commits from `decision` up to the next `unrelated` decision, or up to the rewind that undid it."""
    later = [item for item in unrelated if get_decision_number(item) > get_decision_number(decision)]
    undone_at = next((item["step"] for item in later if decision["superseded"] and not item["superseded"]), math.inf)
    is_spawn = decision["type"] == "subplan_spawn"  # its own step creates the commits
    first_step = decision["step"] if is_spawn else decision["step"] + 1
    commits = PlanReview(plan).list_commits()
    commits = commits if decision["superseded"] else _exclude_rewound_commits(plan, commits)
    commits = [item for item in commits if item["step"] and first_step <= item["step"] <= undone_at]
    if not commits or decision["type"] in PLAN_WIDE_DECISION_TYPES:
        return commits
    last_step = next((item["step"] for item in later if item["step"] >= commits[0]["step"]), math.inf)
    return [item for item in commits if item["step"] <= (first_step if is_spawn else last_step)]
