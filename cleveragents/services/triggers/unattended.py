"""Running a triggered plan, within the limits on concurrent plans and on daily cost."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from cleveragents.core import files
from cleveragents.core.config import Config
from cleveragents.core.errors import EXIT_WAITING, Error, PlanCommand, format_hint
from cleveragents.git.repo import Repo
from cleveragents.plans.local import notices
from cleveragents.plans.plan import Plan
from cleveragents.services.execution import control
from cleveragents.services.plan_context import PlanContext, UserInterface, open_plan_context
from cleveragents.services.plan_service import PlanService


def spawn_triggered_plan(plan: Plan, cause: str) -> None:
    control.spawn_command(plan, "hooks", "work", plan.name, cause)


def run_triggered_plan(plan: Plan, cause: str, ui: UserInterface) -> None:
    with _acquire_run_lock(plan.repo):
        try:
            with open_plan_context(plan, ui) as context:
                if context.plan.state != "queued":
                    return  # the user has started or closed it in the meantime
                with _reserve_budget(context):
                    PlanService(context).resume_plan()
            state = context.plan.state
            outcome = t"is complete. See {PlanCommand('diff')}." if state == "complete" else t"is {state}."
        except Error as error:
            outcome = t"has stopped. {error.message.partition(chr(10))[0]} {error.next_action}"
    notices.post_notice(plan.repo, format_hint(t"Plan {plan.name}, started by {cause}, {outcome}", plan.short_id))


@contextmanager
def _reserve_budget(context: PlanContext) -> Iterator[None]:
    """Reserve part of today's remaining budget, so that concurrent plans cannot exceed it together."""
    config, plan_id = context.config, context.plan.record.id
    with _open_daily_costs(context.plan.repo) as costs:
        remaining_cost = config["plan.max_daily_cost"] - sum(costs.values())
        if remaining_cost <= 0 or len(costs) >= config["plan.max_daily_plans"]:
            key = "plan.max_daily_cost" if remaining_cost <= 0 else "plan.max_daily_plans"
            hint = t"Raise {key}, or run it yourself with {PlanCommand('execute')}."
            message = f"Triggers have reached today's limit ({key} is {config[key]:g})."
            raise Error("bound_reached", message, hint, EXIT_WAITING)
        max_plan_cost = config["plan.max_daily_cost"] / config["plan.max_running"]
        costs[plan_id] = context.limits.max_cost = min(context.limits.max_cost, remaining_cost, max_plan_cost)
    try:
        yield
    finally:
        with _open_daily_costs(context.plan.repo) as costs:
            costs[plan_id] = context.agent_state.priced_cost_usd


@contextmanager
def _open_daily_costs(repo: Repo) -> Iterator[dict[str, float]]:
    """Yield today's spent or reserved cost by plan id, under a lock, and save it on exit."""
    path, today = repo.local_dir / "spent.json", time.strftime("%Y-%m-%d")
    with files.wait_for_lock(repo.local_dir / "spent.lock"):
        hint = t"Delete it, which resets today's totals, then run {PlanCommand('execute')}."
        costs_by_date: dict[str, Any] = files.read_json(path, {}, hint)
        costs = costs_by_date.get(today, {})
        if not isinstance(costs, dict) or not all(isinstance(cost, int | float) for cost in costs.values()):
            raise Error("damaged_state", f"The state file {path} has an invalid entry for {today}.", hint)
        yield costs
        files.write_atomically(path, json.dumps({today: costs}).encode())


def _acquire_run_lock(repo: Repo) -> BinaryIO:
    while True:
        for index in range(Config(repo.root)["plan.max_running"]):
            if lock := files.acquire_lock(repo.local_dir / f"turns/{index}"):
                return lock
        time.sleep(0.5)
