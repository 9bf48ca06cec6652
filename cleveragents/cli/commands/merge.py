"""Commands that merge, publish or close a plan: apply, sync, revert, cancel and publish."""

from collections.abc import Mapping
from typing import Any

import click

from cleveragents.cli import base, output
from cleveragents.core.errors import EXIT_FAILED, EXIT_WAITING, Error
lazy from cleveragents.cli.interactive import open_plan, open_ui, show_plan
lazy from cleveragents.cli.views import plans
lazy from cleveragents.plans.review import PlanReview
lazy from cleveragents.services.merge import apply
lazy from cleveragents.services.merge.preview import preview_merge
lazy from cleveragents.services.plan_service import PlanService
lazy from cleveragents.services.pull_requests.publish import Publisher

resolve_option = click.option(
    "--resolve",
    type=click.Choice(["ours", "theirs", "agent"]),
    help="Resolve conflicts with ours (the target's side), with theirs (the plan's side), or with the agent.",
)
no_verify_option = click.option("--no-verify", is_flag=True, help="Skip the repo's commit hooks.")


@click.command("apply", cls=base.CliCommand)
@click.argument("names", metavar="[PLAN]...", nargs=-1)
@click.option("--yes", "-y", is_flag=True, help="Apply even if something is flagged.")
@click.option("--into", metavar="BRANCH", help="Apply to this branch, not to the plan's target.")
@click.option("--squash", is_flag=True, help="Create one ordinary commit instead of a merge commit.")
@click.option("--dry-run", is_flag=True, help="Only show whether the plan would merge.")
@resolve_option
@click.option("--waive", metavar="CHECK", multiple=True, help="Apply even if this check fails. Repeatable.")
@click.option("--subject", metavar="TEXT", help="The first line of the commit message.")
@no_verify_option
def apply_plans(names: tuple[str, ...], dry_run: bool, waive: tuple[str, ...], **options: Any) -> int:
    """Merge plans into their target, in order. A plan that fails does not block the others."""
    selected_plans = [base.find_plan(name, or_latest=True) for name in names or [None]]
    results: list[Mapping[str, Any]] = []
    exit_codes = {0}
    for plan in selected_plans:
        base.ErrorContext.plan = plan
        try:
            if dry_run:
                apply.resolve_check_names(plan, list(waive))
                results.append((review := PlanReview(plan)).build_details() | preview_merge(review, options["into"]))
                continue
            with open_plan(plan) as context:
                PlanService(context).apply_plan(apply.ApplyOptions(waive=list(waive), **options))
            results.append(PlanReview(context.plan).build_details())
        except Error as error:
            if len(selected_plans) == 1:
                raise
            results.append(base.serialize_error(error))
            base.print_error(results[-1]["error"], is_waiting=error.exit_code == EXIT_WAITING)
            exit_codes.add(error.exit_code)

    def render_text(printer: output.TextPrinter) -> None:
        if len(results) > 1 and not dry_run:
            plans.print_plan_table(printer, [result for result in results if "id" in result])
        else:
            for result in (result for result in results if "changes" in result):
                plans.print_plan(printer, result)

    output.print_result(results if len(selected_plans) > 1 else results[0], render_text)
    return EXIT_FAILED if EXIT_FAILED in exit_codes else max(exit_codes)


@click.command("sync", cls=base.CliCommand)
@base.plan_argument
@resolve_option
def sync_with_target(name: str | None, resolve: Any) -> None:
    """Merge the target's new commits into a plan."""
    with open_plan(base.find_plan(name)) as context:
        PlanService(context).sync_plan(resolve)
    show_plan(context.plan)


@click.command("revert", cls=base.CliCommand)
@base.plan_argument
@no_verify_option
def revert_plan(name: str | None, no_verify: bool) -> None:
    """Undo an applied plan with a new commit."""
    with open_plan(base.find_plan(name, or_latest=True)) as context:
        PlanService(context).revert_plan(no_verify)
    show_plan(context.plan)


@click.command("cancel", cls=base.CliCommand)
@base.plan_argument
@click.option("--reason", metavar="TEXT", default="", help="The reason, which is saved in the plan's record.")
def cancel_plan(name: str | None, reason: str) -> None:
    """Close a plan, stopping it if it is running. Its branch is kept."""
    with open_ui() as ui:
        plan = PlanService.cancel_plan(base.find_plan(name), reason, ui)
    show_plan(plan)


@click.command("publish", cls=base.CliCommand)
@base.plan_argument
@click.option("--draft", is_flag=True, help="Open the pull request as a draft.")
@click.option("--squash", is_flag=True, help="Push one commit for each round of review.")
@click.option("--signoff", "-s", is_flag=True, help="Add your Signed-off-by to each round's last commit.")
@click.option("--remote", metavar="NAME", help="Push to this remote.")
@click.option("--branch", metavar="NAME", help="The branch's name on the remote.")
@no_verify_option
def publish_plan(name: str | None, no_verify: bool, **options: Any) -> None:
    """Push a plan, and open or update its pull request."""
    with open_plan(base.find_plan(name)) as context:
        published = Publisher(context, **options).publish_plan(no_verify)
    details = PlanReview(context.plan).build_details() | {"published": published}
    output.print_result(details, lambda printer: plans.print_plan(printer, details, show_next_steps=False))
