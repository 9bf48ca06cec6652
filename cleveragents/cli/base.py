"""Code shared by all commands: `--format`, repo and plan lookup, and error reporting."""

import sys
from collections.abc import Mapping
from typing import Any
lazy from contextlib import suppress
lazy from pathlib import Path

import click

from cleveragents.cli import help, output
from cleveragents.core.errors import CLI_PREFIX, EXIT_USAGE, Error, FixedCodeError, NoSuchPlanError, PlanCommand
lazy from cleveragents.cli import completers
lazy from cleveragents.core import config, errors
lazy from cleveragents.git.fast_forward import recover_repo
lazy from cleveragents.git.repo import Repo
lazy from cleveragents.plans.local import notices
lazy from cleveragents.plans.plan import Plan
lazy from cleveragents.plans.review import PlanReview
lazy from cleveragents.plans.store.plan_store import PlanStore
lazy from cleveragents.plans.user_worktree import repair_worktree_links


class UsageError(FixedCodeError):
    code, exit_code = "bad_usage", EXIT_USAGE


class ErrorContext:
    plan: Plan | None = None  # the plan that an error is reported with


def _set_format(_context: click.Context, _option: click.Parameter, value: str | None) -> None:
    output.OutputSettings.format = value or output.OutputSettings.format


FORMAT_OPTION = click.Option(
    ["--format"],
    type=click.Choice(output.FORMATS, case_sensitive=False),
    metavar="FORMAT",
    expose_value=False,
    callback=_set_format,
    help="Output: rich, color, table, plain, json or yaml.",
)


class CliCommand(click.Command):
    context_class = help.CliContext

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(FORMAT_OPTION)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing and not isinstance(self, click.Group):  # shell completion
            completers.attach_completers(ctx)
        return super().parse_args(ctx, args)

    def get_short_help_str(self, limit: int = 45) -> str:
        return super().get_short_help_str(200)  # the command list wraps a summary instead of truncating it

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        help.write_examples(ctx, formatter)


class CliGroup(CliCommand, click.Group):
    command_class = CliCommand
    group_class = type

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in registration order, not sorted

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        help.write_group(self, ctx, formatter)
        click.Command.format_options(self, ctx, formatter)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text(f"`{ctx.command_path} COMMAND --help` describes each command.")


plan_argument = click.argument("name", metavar="[PLAN]", required=False)


def open_repo(show_notices: bool = True) -> Repo:
    """Open the repo of the current directory, and repair it if it was moved or a command crashed."""
    repo = Repo(Path.cwd())
    repair_worktree_links(repo)
    if message := recover_repo(repo):
        output.print_status((message, "yellow"))
    for notice in notices.consume_notices(repo) if show_notices else ():
        output.print_status((notice, "cyan"))
    return repo


def parse_duration(text: str, flag: str) -> float:
    try:
        return config.parse_seconds(text)
    except ValueError as error:
        raise UsageError(f"{flag} is {text!r}: {error}.", "Correct the value.") from None


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask_confirmation(question: str) -> bool:
    """Return False without prompting if the process is non-interactive."""
    return is_interactive() and click.confirm(output.sanitize_text(question), err=True)


def find_plan(name: str | None, or_latest: bool = False) -> Plan:
    if name == "":  # a script's unset variable must not select a plan to apply or cancel
        raise NoSuchPlanError("The plan's name is empty.", t"{PlanCommand('list', plan_id='')} shows them.")
    ErrorContext.plan = PlanStore(open_repo()).find_plan(name, or_latest)
    return ErrorContext.plan


def serialize_error(error: Error, command_prefix: str = CLI_PREFIX) -> dict[str, Any]:
    """Return `error` as JSON data, with as many fields of `ErrorContext.plan` as can be loaded."""
    plan_fields: Mapping[str, Any] = {}
    if plan := ErrorContext.plan:
        with suppress(Error, OSError):
            review = PlanReview(PlanStore(plan.repo).load_plan(plan.name))
            plan_fields = review.build_summary()
            plan_fields = review.build_details()
    error = errors.format_error(error, plan.short_id if plan else None, command_prefix)
    return {**plan_fields, "error": {"code": error.code, "message": error.message, "hint": error.hint}}


def print_error(error: dict[str, str], is_waiting: bool) -> None:
    output.print_wrapped(("Stopped: ", "yellow") if is_waiting else ("Error: ", "red"), error["message"])
    output.print_wrapped(("Next: ", "bold"), error["hint"])
