"""Best of N: several attempts at one goal, each an ordinary plan."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.plan import Plan
from cleveragents.plans.review import PlanReview
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.creation import branch
from cleveragents.services.creation.action_resolver import ResolvedPlan
from cleveragents.services.parallel.process_group import POLL_INTERVAL_SECONDS, PlanProcessGroup
from cleveragents.services.plan_context import NON_INTERACTIVE

MAX_ATTEMPTS = 16


def create_attempts(attempts: list[ResolvedPlan], options: PlanOptions) -> list[Plan]:
    """Create a queued plan for each of `attempts`, all from the same commit."""
    if len(attempts) > MAX_ATTEMPTS:
        message = f"At most {MAX_ATTEMPTS} attempts are allowed; got {len(attempts)}."
        raise Error("bad_usage", message, "--attempts counts for each --model.", EXIT_USAGE)
    plan_ids, plans = [branch.generate_plan_id() for _ in attempts], []
    start_point = branch.resolve_start_point(attempts[0].repo, options)
    options = replace(options, is_queued=True)
    for attempt, plan_id in zip(attempts, plan_ids, strict=True):
        other_ids = [other_id for other_id in plan_ids if other_id != plan_id]
        with branch.create_plan(attempt, options, NON_INTERACTIVE, plan_id, start_point, rivals=other_ids) as context:
            plans.append(context.plan)
    return plans


def run_attempt_plans(plans: list[Plan]) -> Iterator[Plan]:
    """Run `plans` concurrently, and yield each when its process exits."""
    with PlanProcessGroup() as process_group:
        for plan in plans:
            process_group.start_plan(plan)
        while process_group.processes:
            yield from process_group.reap_finished()
            time.sleep(POLL_INTERVAL_SECONDS)


def compare_attempts(plan: Plan) -> list[dict[str, Any]]:
    """Return the details of `plan` and of the other attempts at its goal, best first."""
    store, attempts = PlanStore(plan.repo), []
    for plan_id in sorted([plan.record.id, *plan.record.rivals]):
        with suppress(Error):  # its branch has been deleted
            attempts.append(store.find_plan(plan_id))
    details = [PlanReview(attempt).build_details() | {"seconds": attempt.record.seconds} for attempt in attempts]
    return sorted(details, key=_get_rank_key)


def _get_rank_key(details: dict[str, Any]) -> tuple[Any, ...]:
    """Rank by verdicts, then diff size, then cost. An empty diff or a flag, such as for edited tests, ranks lower."""
    usage = details["usage"]
    return (
        details["processing_state"] not in ("complete", "applied"),
        -details["confidence"],
        not details["changes"],
        bool(details["flags"]),
        sum((change["added"] or 0) + (change["removed"] or 0) or 1 for change in details["changes"]),
        math.inf if usage["cost_usd"] is None else usage["cost_usd"],
        usage["input_tokens"] + usage["output_tokens"],
    )
