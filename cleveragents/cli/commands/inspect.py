"""Commands that show one plan: status, log, trace, path, artifacts and replay."""

import click

from cleveragents.cli import base, output
from cleveragents.core.errors import EXIT_FAILED, Error, PlanCommand
lazy from cleveragents.cli.interactive import get_pause_details, open_plan
lazy from cleveragents.cli.views import live, plans
lazy from cleveragents.cli.views.envelope import render_markdown
lazy from cleveragents.core.events import strip_provider_data
lazy from cleveragents.plans import user_worktree
lazy from cleveragents.plans.local.journal import Journal
lazy from cleveragents.plans.review import PlanReview
lazy from cleveragents.services.execution.replay import replay_plan
lazy from cleveragents.services.merge.preview import preview_merge


@click.command("status", cls=base.CliCommand)
@base.plan_argument
def show_status(name: str | None) -> None:
    """Show a plan's status, and whether it would merge cleanly."""
    review = PlanReview(base.find_plan(name, or_latest=True))
    details = review.build_details() | preview_merge(review) | get_pause_details(review.plan)
    output.print_result(details, lambda printer: plans.print_plan(printer, details))


@click.command("log", cls=base.CliCommand)
@base.plan_argument
def show_log(name: str | None) -> None:
    """List a plan's commits, oldest first."""
    commits = PlanReview(base.find_plan(name, or_latest=True)).list_commits()
    rows: list[list[output.Cell]] = []
    for commit in commits:
        short_id, step = commit["commit"][:8], str(commit["step"] or "")
        rows.append([(short_id, "green"), step, commit["tool"] or "", commit["subject"]])
    output.print_table_result(commits, ["COMMIT", "STEP", "TOOL", "SUBJECT"], rows)


@click.command("trace", cls=base.CliCommand)
@base.plan_argument
@click.option("--follow", "-f", is_flag=True, help="Print until the plan stops. JSON is then one event per line.")
def show_trace(name: str | None, follow: bool) -> None:
    """Show every event of a plan: messages, tool calls, commits and checks."""
    plan = base.find_plan(name, or_latest=True)
    journal = Journal(plan.local_dir)
    if not journal.path.exists():
        hint = t"A journal stays on the machine that ran the plan, until `gc`. See {PlanCommand('log')}."
        raise Error("no_journal", f"There is no journal of {plan.name} here.", hint)
    if output.is_structured() and not follow:
        output.print_result([strip_provider_data(event) for event in journal.read_events()])
        return
    for event in journal.follow_events(lambda: follow and plan.is_running):
        if output.get_format() == "json":
            output.print_json(strip_provider_data(event))
        elif output.is_structured():
            output.print_result([strip_provider_data(event)])
        else:
            output.TextPrinter().print_line(*live.format_trace_line(event))


@click.command("path", cls=base.CliCommand)
@base.plan_argument
def show_worktree_path(name: str | None) -> None:
    """Create a worktree in which you can edit a plan, and print its path."""
    (plan := base.find_plan(name)).fast_forward_branch()
    path = str(user_worktree.ensure_user_worktree(plan))
    output.print_text_result({"path": path}, path)


@click.command("artifacts", cls=base.CliCommand)
@base.plan_argument
def show_artifacts(name: str | None) -> None:
    """Print a plan's result, metadata and verification: as Markdown, or with --format as JSON or YAML."""
    envelope = PlanReview(base.find_plan(name, or_latest=True)).build_artifacts()
    output.print_result(envelope, lambda printer: printer.print_line(render_markdown(envelope)))


@click.command("replay", cls=base.CliCommand)
@base.plan_argument
def replay_tool_calls(name: str | None) -> int:
    """Replay a plan's tool calls without a model, and report the first whose result differs."""
    with open_plan(base.find_plan(name, or_latest=True)) as context:
        outcome = replay_plan(context)

    def render_text(printer: output.TextPrinter) -> None:
        for item in outcome["skipped"]:
            printer.print_line((f"Step {item['step']} ({item['tool']}) was not replayed: {item['why']}.", "dim"))
        if item := outcome["first_difference"]:
            paths = ", ".join(item["paths"][:20])
            printer.print_line((f"Step {item['step']} ({item['tool']}) differs", "red"), f" in: {paths}")
        else:
            printer.print_line((f"All {outcome['replayed']} calls gave the same trees.", "green"))

    output.print_result(outcome, render_text)
    return 0 if outcome["identical"] else EXIT_FAILED
