"""Commands that start plans automatically: hooks, watch and worker."""

import sys
from typing import get_args
lazy import os
lazy from contextlib import closing, suppress

import click

from cleveragents.cli import base, output
from cleveragents.core.constants import HookEvent
lazy from cleveragents.cli.views.live import EventDisplay
lazy from cleveragents.core.errors import Error
lazy from cleveragents.definitions.registry import DefinitionRegistry
lazy from cleveragents.plans.local import notices
lazy from cleveragents.plans.store.plan_store import PlanStore
lazy from cleveragents.services.plan_context import UserInterface
lazy from cleveragents.services.triggers import dispatch, install, trigger_events, unattended
lazy from cleveragents.services.triggers.watch import watch_checkout
lazy from cleveragents.services.workers.worker import QueueWorker


@click.group("hooks", cls=base.CliGroup)
def hooks_group() -> None:
    """Let git hooks start plans, as this repo's triggers specify."""


@hooks_group.command("install")
def install_hooks() -> None:
    """Install the git hooks. Existing hooks keep running."""
    (repo := base.open_repo()).claim_state_dir()
    install.install_hooks(repo)
    _print_hook_status()


@hooks_group.command("uninstall")
def uninstall_hooks() -> None:
    """Remove the git hooks, and restore the previous ones."""
    install.uninstall_hooks(base.open_repo())
    _print_hook_status()


@hooks_group.command("status")
def show_hook_status() -> None:
    """Show which hooks are installed, and their triggers."""
    _print_hook_status()


@hooks_group.command("run")
@click.argument("event", type=click.Choice(get_args(HookEvent)), metavar="EVENT")
@click.argument("args", nargs=-1)
@click.option("--at", nargs=3, hidden=True)
def run_hook(event: str, args: tuple[str, ...], at: tuple[str, ...] | None) -> None:
    """Fire the triggers for a git event. A hook manager must forward the hook's arguments and standard input."""
    if at:  # a background run, which must survive the terminal's closing
        with suppress(OSError):
            os.setsid()
    repo = base.open_repo(show_notices=False)
    has_input = event in ("pre-push", "post-rewrite") and not sys.stdin.isatty()
    hook_input = os.fsdecode(sys.stdin.buffer.read()) if has_input else ""
    lines = [line.split() for line in hook_input.splitlines() if line.strip()]
    started: list[str] = []
    with closing(EventDisplay(quiet=True)) as display:
        try:
            for trigger_event in trigger_events.parse_hook_events(repo, event, list(args), lines, at):
                started += dispatch.dispatch_event(trigger_event, UserInterface(display))
        except (Error, OSError) as error:
            if event.startswith("pre-"):
                raise
            # An error is invisible in the background, and under a hook manager it would fail `git checkout`.
            notices.post_notice(repo, f"The {event} triggers could not start. {error}")
    if started or output.is_structured():
        output.print_text_result({"started": started}, f"Started: {', '.join(started)}")


@hooks_group.command("work", hidden=True)
@click.argument("name")
@click.argument("cause")
def run_triggered_plan(name: str, cause: str) -> None:
    unattended.run_triggered_plan(PlanStore(base.open_repo()).load_plan(name), cause, UserInterface(EventDisplay()))


@click.command("watch", cls=base.CliCommand)
@click.option("--quiet", metavar="DURATION", default="1s", show_default=True, help="The delay after the last save.")
def watch_files(quiet: str) -> None:
    """Start queued plan files and `on: change` triggers when files are saved. JSON is one object per line."""
    repo = base.open_repo()
    for index, started in enumerate(watch_checkout(repo, base.parse_duration(quiet, "--quiet"))):
        banner = [f"Watching {repo.root}. Ctrl-C stops it; started plans keep running."] if index == 0 else []
        for text in [*banner, *(f"Started plan {name}" for name in started), *notices.consume_notices(repo)]:
            if output.is_structured():
                output.print_json({"message": text})
            else:
                output.TextPrinter().print_line(text)


@click.command("worker", cls=base.CliCommand)
@click.argument("names", metavar="[PLAN]...", nargs=-1)
@click.option("--remote", metavar="NAME", default="origin", show_default=True, help="The remote that is the queue.")
@click.option("--once", is_flag=True, help="Exit when the queue is empty.")
@click.option("--lease", metavar="DURATION", default="5m", show_default=True, help="When a dead worker's lock expires.")
@click.option("--publish", is_flag=True, help="Open a pull request for each plan that completes.")
def run_worker(names: tuple[str, ...], remote: str, once: bool, lease: str, publish: bool) -> None:
    """Take queued plans from a remote, run them, and push their results."""
    repo, lease_seconds = base.open_repo(), base.parse_duration(lease, "--lease")
    with closing(EventDisplay()) as display:
        worker = QueueWorker(repo, remote, lease_seconds, UserInterface(display), publish)
        results = list(worker.process_queue(list(names), once))
    rows = [[result["name"], result["outcome"]] for result in results]
    output.print_table_result(results, ["PLAN", "OUTCOME"], rows, "No plan was queued.")


def _print_hook_status() -> None:
    repo = base.open_repo()
    entries = DefinitionRegistry(repo).list_entries("trigger", include_packs=False)
    hooks = install.list_hook_statuses(repo)
    rows: list[list[output.Cell]] = []
    for hook in hooks:
        hook["triggers"] = [entry.name for entry in entries if entry.data.get("on") == hook["event"]]
        state = ("installed", "green") if hook["installed"] else ("not installed", "dim")
        rows.append([hook["event"], state, "yes" if hook["chained"] else "", ", ".join(hook["triggers"])])
    output.print_table_result(hooks, ["EVENT", "STATE", "CHAINS ANOTHER", "TRIGGERS"], rows)
