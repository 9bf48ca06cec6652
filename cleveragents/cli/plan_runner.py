"""Start and resume plans, with a user interface attached."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from typing import Any

import click

from cleveragents.cli import base, output
from cleveragents.cli.interactive import open_plan, open_with_ui, show_plan
from cleveragents.cli.options import RunFlags
from cleveragents.cli.views import plans
from cleveragents.cli.views.live import EventDisplay
from cleveragents.core.errors import EXIT_WAITING, Error, PlanRunningError
from cleveragents.core.events import EventBus
from cleveragents.git.repo import Repo
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.plan import Plan
from cleveragents.plans.review import PlanReview
from cleveragents.services.creation import branch
from cleveragents.services.creation.action_resolver import ResolvedPlan, resolve_action
from cleveragents.services.execution import control
from cleveragents.services.plan_context import PlanContext, UserInterface
from cleveragents.services.plan_service import PlanService
lazy from cleveragents.cli.attempts import run_attempts

PlanCallback = Callable[[PlanContext], object]


def start_action(
    repo: Repo,
    action: str,
    projects: list[str],
    arguments: dict[str, str],
    plan_options: PlanOptions,
    options: RunFlags,
    **record_fields: Any,
) -> None:
    def resolve_for_model(model: str | None) -> list[ResolvedPlan]:
        resolved_plans = resolve_action(repo, action, projects, arguments, replace(plan_options, model=model))
        return [replace(resolved, fields=resolved.fields | record_fields) for resolved in resolved_plans]

    branch.resolve_base(repo, plan_options)  # report a missing base commit before any other error
    models = list(options["models"] or [None]) * (options["attempts"] or 1)
    if len(models) == 1:
        start_resolved_plans(resolve_for_model(plan_options.model), plan_options, options)
    else:
        run_attempts([resolve_for_model(model) for model in models], plan_options, options)


def resume_plan(plan: Plan, options: RunFlags, before_run: PlanCallback = lambda context: None) -> None:
    show_plan(dispatch_plan(open_plan(plan, bool(options.get("trace"))), before_run, options))


def resume_unless_running(plan: Plan, options: RunFlags) -> None:
    if plan.is_running:
        output.print_status("The agent will get this at its next turn.")
        show_plan(plan)
    else:
        resume_plan(plan, options)


def start_resolved_plans(resolved_plans: list[ResolvedPlan], plan_options: PlanOptions, options: RunFlags) -> None:
    if len(resolved_plans) > 1:
        _start_linked_plans(resolved_plans, plan_options, options)
        return

    def warn_if_uncommitted(context: PlanContext) -> None:
        status_options = "--porcelain", "-z", "--no-renames", "--ignore-submodules=all"
        entries = resolved_plans[0].repo.git.read_fields("status", *status_options, ok_codes=None)
        # Definitions and plan files are read from the checkout, so their uncommitted changes do take effect.
        if any(not entry.split(maxsplit=1)[-1].startswith(".cleveragents/") for entry in entries):
            text = "Your uncommitted changes are not in this plan. To include them, commit them or use --dirty."
            EventBus(context.ui.on_event).emit_note(text)

    # In a large repo `git status` takes as long as the rest of startup, so it is joined only when the context closes.
    with ThreadPoolExecutor(1) as executor:

        def start_status_check(context: PlanContext) -> None:
            if not plan_options.include_uncommitted and not plan_options.base:
                context.callback(executor.submit(warn_if_uncommitted, context).result)

        create_plan = partial(PlanService.create_plan, resolved_plans[0], plan_options)
        show_plan(dispatch_plan(open_with_ui(create_plan, options["trace"]), start_status_check, options))


def _start_linked_plans(resolved_plans: list[ResolvedPlan], plan_options: PlanOptions, options: RunFlags) -> None:
    """Create one plan per repo, and then run each. A plan that fails does not block the others."""
    for resolved in resolved_plans:
        branch.resolve_start_point(resolved.repo, plan_options)
    plan_ids, created_plans, exit_code = [branch.generate_plan_id() for _ in resolved_plans], [], 0
    results: list[dict[str, Any]] = []
    queued_options = replace(plan_options, is_queued=True)
    for resolved, plan_id in zip(resolved_plans, plan_ids, strict=True):
        linked_ids = [other_id for other_id in plan_ids if other_id != plan_id]
        create_plan = partial(PlanService.create_plan, resolved, queued_options, linked=linked_ids)
        with closing(EventDisplay()) as display, create_plan(UserInterface(display), plan_id) as context:
            created_plans.append(context.plan)
    for plan in created_plans:
        try:
            completed = dispatch_plan(open_plan(plan, options["trace"]), lambda context: None, options)
            results.append(dict(PlanReview(completed).build_details()))
        except Error as error:
            results.append(base.serialize_error(error))
            base.print_error(results[-1]["error"], is_waiting=error.exit_code == EXIT_WAITING)
            exit_code = exit_code or error.exit_code
        results[-1]["repo"] = str(plan.repo.root)

    def render_text(printer: output.TextPrinter) -> None:
        for result in (result for result in results if "error" not in result):
            printer.print_line((f"\nIn {result['repo']}:", "cyan"))
            plans.print_plan(printer, result)

    output.print_result(results[0] | {"linked_plans": results[1:]}, render_text)
    raise click.exceptions.Exit(exit_code)


def dispatch_plan(manager: AbstractContextManager[PlanContext], before_run: PlanCallback, options: RunFlags) -> Plan:
    try:
        with manager as context:
            before_run(context)
            if options.get("queue"):
                PlanService(context).queue_plan(bool(options.get("publish")))
            elif not options.get("detach"):
                PlanService(context).resume_plan(bool(options.get("apply")), bool(options.get("publish")))
    except Error as error:
        is_plan_shown = not output.is_structured() and not isinstance(error, PlanRunningError)
        if is_plan_shown and "changes" in (result := base.serialize_error(error)):
            plans.print_plan(output.TextPrinter(), result, show_next_steps=False)
        raise
    if options.get("detach"):
        return control.run_detached(context.plan, [f"--{flag}" for flag in ("apply", "publish") if options.get(flag)])
    return context.plan
