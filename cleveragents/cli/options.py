"""The options of the commands that start or resume a plan, and their conversion to `PlanOptions`."""

import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypedDict
lazy from pathlib import Path

import click

from cleveragents.cli import base
from cleveragents.core.errors import EXIT_USAGE, Error
lazy from cleveragents.core import config
lazy from cleveragents.git.repo import Repo
lazy from cleveragents.plans.local.options import MAX_TEXT_BYTES, PlanOptions, read_attachments
lazy from cleveragents.tools.text import DecodedText

SETTING_FLAGS = {
    "sandbox": "sandbox.mode",
    "network": "sandbox.network",
    "automation_profile": "plan.automation_profile",
    "max_turns": "plan.max_turns",
    "max_cost": "plan.max_cost",
    "max_time": "plan.max_time",
}
MODEL_HELP = "The model, such as anthropic/NAME or openai/NAME. Repeat it to run an attempt with each."
RUN_OPTIONS = (
    click.option("--check", "checks", metavar="CMD", multiple=True, help="A command that must pass. Repeatable."),
    click.option("--model", "models", metavar="P/M", multiple=True, help=MODEL_HELP),
    click.option("--attempts", type=click.IntRange(1, 16), metavar="N", help="Run N attempts, and select the best."),
    click.option("--subplans", is_flag=True, help="Let the agent delegate parts of the goal to subplans."),
    click.option("--invariant", "invariants", metavar="TEXT", multiple=True, help="A rule that must hold. Repeatable."),
    click.option("--attach", type=click.Path(exists=True, dir_okay=False), multiple=True, help="A text file or image."),
    click.option("--base", metavar="REF", help="Start from this commit, not from HEAD."),
    click.option("--dirty", is_flag=True, help="Start from a snapshot of your uncommitted changes."),
    click.option("--allow", metavar="GLOB", multiple=True, help="Also allow writes here, such as .github/workflows/."),
    click.option("--automation-profile", metavar="NAME", help="When the plan asks for approval.  [default: trusted]"),
    click.option("--apply", is_flag=True, help="Apply the plan when it is complete, unless something is flagged."),
    click.option("--publish", is_flag=True, help="Open a pull request when the plan is complete."),
    click.option("--detach", is_flag=True, help="Run in the background."),
    click.option("--queue", is_flag=True, help="Only queue the plan. With --publish, a worker can run it."),
    click.option("--sandbox", metavar="auto|off", help="How commands are confined."),
    click.option("--network/--no-network", default=None, help="Let commands use the network."),
    click.option("--max-turns", metavar="N", help="Pause after this many model calls.  [default: 500]"),
    click.option("--max-cost", metavar="USD", help="Pause after spending this much.  [default: 10]"),
    click.option("--max-time", metavar="DURATION", help="Pause after this long.  [default: 2h]"),
    click.option("--trace", is_flag=True, help="Print every event as it happens."),
    click.option("--trace-json", is_flag=True, help="Print every event as a line of JSON."),
)
ROLES = ("strategy", "execution", "estimation", "review", "invariant", "apply")
ACTOR_OPTIONS = [click.option(f"--{role}-actor", metavar="NAME", help=f"The {role} actor or model.") for role in ROLES]


class RunFlags(TypedDict, total=False):
    """The values of `RUN_OPTIONS` and of the batch options. A command passes only those that it declares."""

    checks: tuple[str, ...]
    models: tuple[str, ...]
    attempts: int | None
    subplans: bool
    invariants: tuple[str, ...]
    attach: tuple[str, ...]
    base: str | None
    dirty: bool
    allow: tuple[str, ...]
    apply: bool
    publish: bool
    detach: bool
    queue: bool
    trace: bool
    trace_json: bool
    jobs: int | None
    scheduler: str | None


def add_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply_options(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
        return function

    return apply_options


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for name, value in options.items():
        if value is not None and (key := SETTING_FLAGS.get(name)):
            settings[key] = config.parse_setting(key, value, format_flag(name))
    return settings


def build_plan_options(repo: Repo, options: RunFlags, allow_attempts: bool = False) -> PlanOptions:
    if options["trace"] and options["trace_json"]:
        raise base.UsageError("--trace and --trace-json cannot be used together.", "Choose one.")
    if options["queue"] and (options["detach"] or options["apply"]):
        raise base.UsageError("--queue runs nothing, so it cannot be used with --detach or --apply.", "Omit one.")
    if not allow_attempts and (len(options["models"]) > 1 or (options["attempts"] or 1) > 1):
        hint = "Pass --model once, and omit --attempts. Only `run`, and `plan use` without --each, run attempts."
        message = f"This command accepts at most one --model and one attempt; got {len(options['models'])}"
        raise base.UsageError(f"{message} and {options['attempts'] or 1}.", hint)
    return PlanOptions(
        directory=repo.relative_cwd,
        model=next(iter(options["models"]), None),
        actors={flag: str(name) for flag, name in options.items() if flag.endswith("_actor") and name},
        allow=list(options["allow"]),
        checks=list(options["checks"]),
        invariants=[text for text in options["invariants"] if text.strip()],
        attachments=read_attachments([Path(path) for path in options["attach"]]),
        settings=parse_settings(options),
        base=options["base"],
        include_uncommitted=options["dirty"],
        allow_subplans=options["subplans"],
        is_queued=options["detach"] or options["queue"],
    )


def read_goal(repo: Repo, goal: str | None) -> str:
    if goal == "-":
        if not (text := DecodedText.from_bytes(sys.stdin.buffer.read(4 * MAX_TEXT_BYTES + 4))):
            raise Error("bad_goal", "Standard input is not text.", "Pass an image with --attach.", EXIT_USAGE)
        return text.content
    if goal is not None:
        return goal
    if not base.is_interactive():
        hint = 'Pass one: cleveragents run "GOAL", or - for standard input.'
        raise Error("bad_goal", "There is no goal.", hint, EXIT_USAGE)
    marker = "<!-- Write the goal above. This line and all below it are dropped. -->"
    # git's editor setting is a shell command.
    script = (repo.git("var", "GIT_EDITOR", ok_codes=None) or "vi") + ' "$1"'
    editor = shlex.join(["sh", "-c", script, "sh"])
    edited_text = click.edit(f"\n\n{marker}\n", editor=editor, extension=".md", require_save=False)
    return (edited_text or "").partition(marker)[0]
