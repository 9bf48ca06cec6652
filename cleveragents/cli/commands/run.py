"""Commands that start, resume or pause a plan: run, use, new, execute, resume, pause, prompt, approve and deny."""

import os
from typing import Unpack
lazy from pathlib import Path

import click

from cleveragents.cli import base, output
from cleveragents.cli.options import ACTOR_OPTIONS, RUN_OPTIONS, RunFlags, add_options, build_plan_options, read_goal
from cleveragents.core.errors import EXIT_USAGE, Error, NoSuchPlanError, PlanCommand
lazy from cleveragents.cli.batch import run_batch
lazy from cleveragents.cli.interactive import show_plan
lazy from cleveragents.cli.plan_runner import resume_plan, resume_unless_running, start_action, start_resolved_plans
lazy from cleveragents.cli.startup import import_plan_runner, prepare_to_run
lazy from cleveragents.core import config, yaml_files
lazy from cleveragents.plans.local import notices
lazy from cleveragents.services.creation import drafts
lazy from cleveragents.services.creation.action_resolver import DEFAULT_ACTION
lazy from cleveragents.services.creation.amendments import amend_plan
lazy from cleveragents.services.execution import control
lazy from cleveragents.services.plan_context import PlanContext
lazy from cleveragents.services.plan_service import PlanService
lazy from cleveragents.services.pull_requests.publish import fetch_issue_goal
lazy from cleveragents.tools.permissions.approvals import ApprovalAnswer


@click.command("run", cls=base.CliCommand)
@click.argument("goal", required=False)
@click.option("--issue", type=click.IntRange(min=1), metavar="N", help="Take the goal from this issue.")
@add_options(*RUN_OPTIONS)
def run_goal(goal: str | None, issue: int | None, **options: Unpack[RunFlags]) -> None:
    """Turn a goal into a checked branch.

    GOAL describes the task in natural language. With -, it is read from standard input. If omitted, your editor opens.
    """
    repo = prepare_to_run(options)
    plan_options = build_plan_options(repo, options, allow_attempts=True)
    if issue:
        goal = f"{fetch_issue_goal(repo, issue)}\n\n{read_goal(repo, goal) if goal else ''}"
    start_action(repo, DEFAULT_ACTION, [], {"goal": read_goal(repo, goal)}, plan_options, options, issue=issue)


@click.command("use", cls=base.CliCommand)
@click.argument("action")
@click.argument("projects", metavar="[PROJECT]...", nargs=-1)
@click.option("--arg", "pairs", metavar="NAME=VALUE", multiple=True, help="An argument of the action. Repeatable.")
@click.option("--each", type=click.Path(exists=True, dir_okay=False), help="One plan for each line of this JSONL file.")
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="With --each: concurrent plans.  [default: 4]")
@click.option("--scheduler", metavar="ADDRESS", help="With --each: run the plans on this Dask cluster.")
@add_options(*ACTOR_OPTIONS, *RUN_OPTIONS)
def use_action(
    action: str, projects: tuple[str, ...], pairs: tuple[str, ...], each: str | None, **options: Unpack[RunFlags]
) -> None:
    """Start a plan from an action."""
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise Error("bad_arguments", f"--arg {malformed[0]} has no value.", "Write it as --arg NAME=VALUE.", EXIT_USAGE)
    repo = prepare_to_run(options, should_prefetch=not each and not projects)
    arguments = dict(pair.split("=", 1) for pair in pairs)
    if each:
        run_batch(repo, action, list(projects), arguments, each, options)
    elif options["jobs"] or options["scheduler"]:
        raise base.UsageError("--jobs and --scheduler are for a batch.", "Add --each FILE.")
    else:
        plan_options = build_plan_options(repo, options, allow_attempts=True)
        start_action(repo, action, list(projects), arguments, plan_options, options)


@click.command("new", cls=base.CliCommand)
@click.argument("title")
def create_draft(title: str) -> None:
    """Write a draft plan file, for you to edit and then execute."""
    path = os.path.relpath(drafts.create_draft(base.open_repo(), title))
    output.print_text_result({"file": path}, f"Wrote {path}. Edit it, then run: cleveragents plan execute {path}")


@click.command("execute", cls=base.CliCommand)
@click.argument("name", metavar="[PLAN | FILE]", required=False)
@add_options(*ACTOR_OPTIONS, *RUN_OPTIONS)
def execute_plan(name: str | None, **options: Unpack[RunFlags]) -> None:
    """Resume a plan from where it stopped, or start a plan file that you wrote. Options override the plan's own."""
    import_plan_runner()
    if name and name.lower().endswith((".yaml", ".yml")) and not (name := _find_or_start_plan_file(name, options)):
        return
    plan = base.find_plan(name, or_latest=True)
    plan_options = build_plan_options(plan.repo, options)

    def amend_and_approve(context: PlanContext) -> None:
        amend_plan(context, plan_options)
        if not os.environ.get(notices.BACKGROUND_VARIABLE):  # `plan prompt --detach` starts this, not the user
            PlanService(context).approve_pending_gate()

    resume_plan(plan, options, amend_and_approve)


@click.command("resume", cls=base.CliCommand)
@base.plan_argument
@click.option("--detach", is_flag=True, help="Run in the background.")
def resume_paused_plan(name: str | None, **options: Unpack[RunFlags]) -> None:
    """Resume a paused plan."""
    resume_plan(base.find_plan(name), options, lambda context: PlanService(context).approve_pending_gate())


@click.command("pause", cls=base.CliCommand)
@base.plan_argument
def pause_plan(name: str | None) -> None:
    """Stop a running plan so that it can be resumed later."""
    if not (plan := base.find_plan(name)).is_running:
        output.print_status(f"Plan {plan.name} is not running.")
    show_plan(control.stop_plan(plan))


@click.command("prompt", cls=base.CliCommand)
@click.argument("name", metavar="PLAN")
@click.argument("text")
@click.option("--detach", is_flag=True, help="Run in the background.")
def prompt_plan(name: str, text: str, **options: Unpack[RunFlags]) -> None:
    """Answer a plan's question, steer a running plan, or request more work from a finished one."""
    PlanService.send_guidance(plan := base.find_plan(name), text)
    resume_unless_running(plan, options)


@click.command("approve", cls=base.CliCommand)
@base.plan_argument
@click.option("--always", is_flag=True, help="Allow all such requests for the rest of this plan.")
def approve_request(name: str | None, always: bool) -> None:
    """Approve a plan's pending request, and resume from that tool call."""
    _answer_approval(name, ApprovalAnswer(approved=True, always=always))


@click.command("deny", cls=base.CliCommand)
@base.plan_argument
@click.option("--reason", metavar="TEXT", default="", help="The reason, which is sent to the agent.")
def deny_request(name: str | None, reason: str) -> None:
    """Deny a plan's pending request, and resume without it."""
    _answer_approval(name, ApprovalAnswer(approved=False, reason=reason))


def _find_or_start_plan_file(file: str, options: RunFlags) -> str | None:
    """Return the id or name of the plan that `file` belongs to. If there is none, adopt and run it, and return None."""
    if not Path(file).is_file():
        hint = t"Create one with {PlanCommand('new', '"TITLE"', plan_id='')}."
        raise NoSuchPlanError(f"There is no file {file}.", hint)
    repo, text = base.open_repo(), config.read_text(Path(file))
    path = os.path.relpath(Path(file).resolve(), repo.root)
    if not drafts.parse_draft(text, path):
        return str(yaml_files.parse_yaml(text, path)["id"])
    if plan := drafts.find_adopting_plan(repo, path, text):
        return plan
    plan_options = build_plan_options(repo, options)
    start_resolved_plans([drafts.resolve_draft(repo, path, text, plan_options)], plan_options, options)
    return None


def _answer_approval(name: str | None, answer: ApprovalAnswer) -> None:
    resume_plan(base.find_plan(name), {}, lambda context: PlanService(context).answer_approval(answer))
