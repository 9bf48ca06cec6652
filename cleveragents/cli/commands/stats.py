"""Commands that summarize all plans: `plan list` and `stats`."""

import re
from typing import Any, get_args

import click

from cleveragents.cli import base, output
from cleveragents.core.constants import Phase, ProcessingState
lazy from cleveragents.cli.views import listing
lazy from cleveragents.core.constants import BRANCH_PREFIX
lazy from cleveragents.plans.history.listing import PlanListing
lazy from cleveragents.plans.history.outcomes import format_cost, format_duration
lazy from cleveragents.plans.history.stats import compute_stats
lazy from cleveragents.plans.store.plan_store import PlanStore

PHASE_CHOICE = click.Choice(get_args(Phase), case_sensitive=False)
STATE_CHOICE = click.Choice(get_args(ProcessingState), case_sensitive=False)


@click.command("list", cls=base.CliCommand)
@click.argument("regex", required=False)
@click.option("--phase", type=PHASE_CHOICE, help="Only plans in this phase.")
@click.option("--state", type=STATE_CHOICE, metavar="STATE", help="Only plans in this state.")
@click.option("--action", metavar="NAME", help="Only plans created from this action.")
@click.option("--project", metavar="NAME", help="Only plans on this project.")
def list_plans(
    regex: str | None, project: str | None, phase: str | None, state: str | None, action: str | None
) -> None:
    """List plans, oldest first. REGEX filters by title, branch or id."""
    try:
        search = re.compile(regex or "", re.IGNORECASE).search
    except re.error as error:
        raise base.UsageError(f"{regex!r} is not a regular expression: {error}.", "Escape it.") from None

    def matches_filters(row: listing.PlanRow) -> object:
        return (
            phase in (None, row.phase)
            and state in (None, row.state)
            and action in (None, row.action, name := row.action.partition("@")[0], name.partition("/")[2])
            and (not project or {project, f"local/{project}"} & set(row.projects))
            and (search(row.title) or search(BRANCH_PREFIX + row.name) or search(row.id))
        )

    is_filtered = any(value is not None for value in (regex, project, phase, state, action))
    listing.show_listing(PlanListing(store := PlanStore(base.open_repo())), matches_filters if is_filtered else None)
    _report_unreadable_plans(store)


@click.command("stats", cls=base.CliCommand)
def show_stats() -> None:
    """Show plan statistics: success and revert rates, cost, time and failing checks."""
    stats = compute_stats(store := PlanStore(base.open_repo()))
    _report_unreadable_plans(store)
    output.print_result(stats, lambda printer: _print_stats(printer, stats))


def _report_unreadable_plans(store: PlanStore) -> None:
    for name, error in store.load_errors.items():
        output.print_status((f"Plan {name} cannot be read. {error.message} {error.hint}", "yellow"))


def _print_stats(printer: output.TextPrinter, stats: dict[str, Any]) -> None:
    if not stats["plans"]:
        printer.print_line('No plans. Start one with: cleveragents run "GOAL"')
        return

    def format_rate(rate: float | None) -> str:
        return "-" if rate is None else f"{rate:.0%}"

    def build_cells(group: dict[str, Any]) -> list[output.Cell]:
        cost, seconds = group["cost_usd"], group["seconds"]
        return [
            str(group["plans"]),
            format_rate(group["success_rate"]),
            format_rate(group["revert_rate"]),
            "-" if cost["median"] is None else format_cost(cost["median"]),
            "-" if cost["total"] is None else format_cost(cost["total"]) + ("+" if cost["unknown"] else ""),
            "-" if seconds["median"] is None else format_duration(seconds["median"]),
            next((check["name"][:40] for check in group["failing_checks"]), ""),
        ]

    rows = [["all", *build_cells(stats)]]
    for key in ("action", "actor", "model"):
        rows += [[f"{key} {group[key]}", *build_cells(group)] for group in stats[f"by_{key}"]]
    printer.print_table(["BY", "PLANS", "SUCCEEDED", "REVERTED", "COST", "TOTAL", "TIME", "FAILS MOST"], rows)
    printer.print_line(("COST and TIME are medians.", "dim"))
    if unfinished_count := stats["plans"] - stats["finished"]:
        printer.print_line((f"Not finished, so only under PLANS: {unfinished_count}", "dim"))
    if unpriced_count := stats["cost_usd"]["unknown"]:
        printer.print_line((f"No known price, so not in TOTAL: {unpriced_count}", "dim"))
    if checks := stats["failing_checks"]:
        printer.print_line()
        rows = [[str(check["failures"]), str(check["plans"]), check["name"]] for check in checks]
        printer.print_table(["FAILURES", "PLANS", "CHECK"], rows)
