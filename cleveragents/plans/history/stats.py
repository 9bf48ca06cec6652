"""Aggregate plan outcomes: overall, and by action, actor and model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from cleveragents.core.redaction import redact_data
from cleveragents.plans.history import outcomes
from cleveragents.plans.history.outcomes import PlanOutcome
from cleveragents.plans.store.plan_store import PlanStore

MAX_FAILING_CHECKS = 5


def compute_stats(store: PlanStore) -> dict[str, Any]:
    plans = outcomes.list_all_outcomes(store)
    stats = _aggregate_outcomes(plans)
    stats["by_action"] = _aggregate_by_group(plans, "action", lambda plan: [plan.action])
    stats["by_actor"] = _aggregate_by_group(plans, "actor", lambda plan: [plan.actor])
    stats["by_model"] = _aggregate_by_group(plans, "model", lambda plan: set(plan.models))
    return dict(redact_data(stats))


def _aggregate_by_group(
    plans: list[PlanOutcome], key: str, get_group_names: Callable[[PlanOutcome], Iterable[str]]
) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for plan in plans:
        for name in get_group_names(plan):
            groups[name].append(plan)
    sorted_names = sorted(groups, key=lambda name: (-len(groups[name]), name))
    return [{key: name, **_aggregate_outcomes(groups[name])} for name in sorted_names]


def _aggregate_outcomes(plans: list[PlanOutcome]) -> dict[str, Any]:
    finished = [plan for plan in plans if plan.is_finished]
    succeeded = sum(plan.has_succeeded for plan in finished)
    applied, reverted = sum(plan.was_applied for plan in finished), sum(plan.is_reverted for plan in finished)
    failures: Counter[str] = Counter()
    for plan in finished:
        failures.update(plan.failure_counts)
    plan_counts = Counter(name for plan in finished for name, count in plan.failure_counts.items() if count > 0)
    names = sorted(+failures, key=lambda name: (-failures[name], name))[:MAX_FAILING_CHECKS]
    return {
        "plans": len(plans),
        "finished": len(finished),
        "succeeded": succeeded,
        "applied": applied,
        "reverted": reverted,
        "success_rate": round(succeeded / len(finished), 4) if finished else None,
        "revert_rate": round(reverted / applied, 4) if applied else None,
        "cost_usd": _summarize_values([plan.cost for plan in finished]),
        "seconds": _summarize_values([plan.seconds for plan in finished]),
        "turns": _summarize_values([plan.turn_count for plan in finished]),
        "failing_checks": [{"name": name, "failures": failures[name], "plans": plan_counts[name]} for name in names],
    }


def _summarize_values(values: list[float | None]) -> dict[str, float | None]:
    samples = outcomes.sort_non_null(values)
    return {
        "total": round(sum(samples), 6) if samples else None,
        "median": round(outcomes.compute_median(samples), 6) if samples else None,
        "unknown": len(values) - len(samples),
    }
