"""The `plan diff` command, which shows git's diff with the user's diff settings and pager."""

import os
import sys

import click

from cleveragents.cli import base, output
from cleveragents.core.errors import NoSuchPlanError
lazy from cleveragents.cli.views import diff
lazy from cleveragents.plans.review import PlanReview


class PathspecCommand(base.CliCommand):
    """Records the number of arguments after `--`, which click drops. None of them is a plan name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["after_dashes"] = len(args) - args.index("--") - 1 if "--" in args else None
        return super().parse_args(ctx, args)


@click.command("diff", cls=PathspecCommand)
@base.plan_argument
@click.argument("paths", metavar="[--] [PATH]...", nargs=-1)
@click.option("--stat", is_flag=True, help="Only count the changed lines of each file.")
@click.option("--no-pager", is_flag=True, help="Do not use a pager.")
@click.pass_context
def show_diff(context: click.Context, name: str | None, paths: tuple[str, ...], stat: bool, no_pager: bool) -> None:
    """Show a plan's changes.

    On a terminal, git's pager, colors and diff settings apply. Piped output is a patch for `git apply`.
    """
    review, paths = _resolve_plan_and_paths([*([] if name is None else [name]), *paths], context.meta["after_dashes"])
    details, repo = review.build_details(), review.plan.repo
    with diff.open_diff(repo, *review.diff_trees, paths) as renderer:
        selected = renderer.list_paths() if paths else review.changed_paths
        shown = [change for change in details["changes"] if selected & {change["path"], change.get("from")}]
        if output.is_structured():
            text = renderer.render_patch(stat).decode(errors="replace")
            output.print_result({"id": details["id"], "changes": shown, "flags": details["flags"], "diff": text})
        elif sys.stdout.isatty() or output.get_format() == "color":
            text = renderer.render_for_terminal(stat)
            if no_pager or not diff.show_in_pager(repo, text):
                click.echo(text, nl=False, color=True)
        else:
            click.echo(renderer.render_patch(stat), nl=False)
    for flag in details["flags"]:
        output.print_status((f"Flagged: this plan {flag}", "yellow"))
    if not selected:
        output.print_status(f"The plan changes nothing{' in ' if paths else ''}{', '.join(paths)}.")


def _resolve_plan_and_paths(args: list[str], trailing_count: int | None) -> tuple[PlanReview, tuple[str, ...]]:
    """Split `args` into a plan and paths. Without `--`, the first is a plan if one matches, and otherwise a path."""
    if len(args) == (trailing_count or 0):
        return PlanReview(base.find_plan(None, or_latest=True)), tuple(args)
    try:
        return PlanReview(base.find_plan(args[0])), tuple(args[1:])
    except NoSuchPlanError as error:
        if trailing_count is not None or not args[0]:
            raise
        if not os.path.lexists(args[0]) and not any(char in args[0] for char in "./*?[:"):
            raise NoSuchPlanError(error.message, t"{error.next_action} A path goes after `--`.") from None
    return PlanReview(base.find_plan(None, or_latest=True)), tuple(args)
