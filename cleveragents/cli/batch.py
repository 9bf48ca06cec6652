"""Run a batch (`plan use --each`), and print its progress and summary."""

from contextlib import closing
from pathlib import Path

import click

from cleveragents.cli import base, output
from cleveragents.cli.options import SETTING_FLAGS, RunFlags, build_plan_options, format_flag
from cleveragents.cli.views import plans
from cleveragents.core.errors import EXIT_FAILED
from cleveragents.git.repo import Repo
from cleveragents.plans.review import PlanReview
from cleveragents.services.workers import batch

FINISHED_STATES = ("complete", "applied")
LOCAL_OPTIONS = ("apply", "jobs", *SETTING_FLAGS, "attach")


def run_batch(
    repo: Repo, action: str, projects: list[str], arguments: dict[str, str], batch_file: str, options: RunFlags
) -> None:
    plan_options = build_plan_options(repo, options)
    for name in ("detach", "trace", "trace_json", "queue", *(LOCAL_OPTIONS if options["scheduler"] else ())):
        if options.get(name) and (name != "queue" or options["scheduler"] or options["jobs"]):
            mode = "--scheduler, where each worker's own settings apply" if name in LOCAL_OPTIONS else "this batch"
            raise base.UsageError(f"{format_flag(name)} cannot be used with {mode}.", "Omit it.")
    prepared_items = batch.prepare_batch(repo, action, projects, arguments, Path(batch_file), plan_options)
    items = {item.plan.name: item for item in prepared_items}
    pending, problems = [item for item in items.values() if item.plan.state not in FINISHED_STATES], {}
    flags = [f"--{flag}" for flag in ("apply", "publish") if options[flag]]
    if options["queue"]:
        outcomes = batch.queue_batch(pending, options["publish"])
    elif options["scheduler"]:
        outcomes = batch.run_batch_on_dask(pending, options["scheduler"], flags)
    else:
        outcomes = batch.run_batch_locally(pending, options["jobs"] or 4, flags)
    with closing(outcomes):  # stops the child processes if this loop is interrupted
        for number, (item, problem) in enumerate(outcomes, 1):
            items[item.plan.name], problems[item.plan.name] = item, problem
            status = f"[{number}/{len(pending)}] line {item.line_number}: {item.plan.name} is {item.plan.state}. "
            output.print_status(status, (problem.partition("\n")[0], "yellow"))
    results, failure_count = [], 0
    expected_states = (*FINISHED_STATES, "queued") if options["queue"] else FINISHED_STATES
    for name, item in items.items():
        fields = {"line": item.line_number, "repo": str(item.plan.repo.root), "problem": problems.get(name) or None}
        results.append(PlanReview(item.plan).build_summary() | fields)
        if results[-1]["processing_state"] not in expected_states or fields["problem"]:
            failure_count += 1

    def render_text(printer: output.TextPrinter) -> None:
        plans.print_plan_table(printer, results)
        hint = " The same command resumes only the others." if failure_count else ""
        printer.print_line(f"{len(results) - failure_count} of {len(results)} done.{hint}")

    output.print_result(results, render_text)
    raise click.exceptions.Exit(EXIT_FAILED if failure_count else 0)
