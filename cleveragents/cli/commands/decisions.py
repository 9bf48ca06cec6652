"""Commands about decisions: tree, explain, correct, rollback, compare and why."""

import os
import re
from typing import Any, Unpack

import click

from cleveragents.cli import base, output
from cleveragents.cli.options import RunFlags
lazy from cleveragents.cli import attempts
lazy from cleveragents.cli.interactive import open_ui, show_plan
lazy from cleveragents.cli.plan_runner import resume_unless_running
lazy from cleveragents.cli.views import decision_tree
lazy from cleveragents.plans import decisions
lazy from cleveragents.plans.history.why import explain_line
lazy from cleveragents.plans.store.plan_store import PlanStore
lazy from cleveragents.services.execution import correction
lazy from cleveragents.services.parallel import attempt_runner


@click.command("tree", cls=base.CliCommand)
@base.plan_argument
@click.option("--superseded", "--all", is_flag=True, help="Also show the decisions that were undone.")
def show_decision_tree(name: str | None, superseded: bool) -> None:
    """Show a plan's decisions as a tree."""
    tree = decisions.list_decisions(base.find_plan(name, or_latest=True), superseded)
    output.print_result(tree, lambda printer: decision_tree.print_tree(printer, tree))


@click.command("explain", cls=base.CliCommand)
@click.argument("id", metavar="DECISION")
def explain_decision(id: str) -> None:
    """Show one decision, and the commits that followed from it. `plan tree` lists the ids."""
    explanation = decisions.explain_decision(*_find_decision(id))
    output.print_result(explanation, lambda printer: decision_tree.print_explanation(printer, explanation))


@click.command("correct", cls=base.CliCommand)
@click.argument("id", metavar="DECISION")
@click.option(
    "--mode",
    type=click.Choice(["revert", "append"], case_sensitive=False),
    required=True,
    help="With revert, undo the decision and everything after it. With append, keep everything and add a fix.",
)
@click.option("--guidance", metavar="TEXT", default="", help="What to do instead.")
@click.option("--dry-run", is_flag=True, help="Only show what would be undone.")
@click.option("--detach", is_flag=True, help="Run in the background.")
def correct_decision(id: str, mode: Any, guidance: str, dry_run: bool, **options: Unpack[RunFlags]) -> None:
    """Correct a decision, and resume the plan from there."""
    plan, decision = _find_decision(id)
    if dry_run:
        preview = correction.preview_correction(plan, decision, mode)
        output.print_result(preview, lambda printer: decision_tree.print_undo_preview(printer, preview))
        return
    with open_ui() as ui:
        plan = correction.correct_decision(plan, decision, mode, guidance, ui)
    resume_unless_running(plan, options)


@click.command("rollback", cls=base.CliCommand)
@click.argument("name", metavar="PLAN")
@click.argument("checkpoint")
def roll_back_plan(name: str, checkpoint: str) -> None:
    """Roll a plan and its conversation back to one of its commits. `plan log` lists them."""
    with open_ui() as ui:
        plan = correction.roll_back_plan(base.find_plan(name), checkpoint, ui)
    show_plan(plan)


@click.command("compare", cls=base.CliCommand)
@base.plan_argument
def compare_attempts(name: str | None) -> None:
    """Rank a plan and the other attempts at its goal. PLAN defaults to the latest plan that has other attempts."""
    candidates = [] if name else PlanStore(base.open_repo()).list_plans(include_merged=False)
    attempt_plans = [plan for plan in candidates if plan.record.rivals]
    plan = attempt_plans[-1] if attempt_plans else base.find_plan(name, or_latest=True)
    attempts.show_ranking(attempt_runner.compare_attempts(plan))


@click.command("why", cls=base.CliCommand)
@click.argument("location", metavar="FILE:LINE")
def show_line_origin(location: str) -> None:
    """Show the plan, goal and decisions behind a line."""
    if not (match := re.fullmatch(r"(.+?):([1-9][0-9]{0,8})(:[0-9]+)?:?", location, re.DOTALL)):
        raise base.UsageError(f"{location!r} is not FILE:LINE.", "Write it as src/app.py:42.")
    repo = base.open_repo()
    origin = explain_line(repo, os.path.relpath(os.path.realpath(match[1]), repo.root), int(match[2]))
    output.print_result(origin, lambda printer: decision_tree.print_line_origin(printer, origin))


def _find_decision(decision_id: str) -> Any:
    base.ErrorContext.plan, decision = decisions.find_decision(PlanStore(base.open_repo()), decision_id)
    return base.ErrorContext.plan, decision
