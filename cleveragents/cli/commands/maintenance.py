"""Maintenance commands: doctor, gc and uninstall."""

from typing import Any
lazy from dataclasses import asdict
lazy from pathlib import Path

import click

from cleveragents.cli import base, output
from cleveragents.core.errors import EXIT_FAILED, EXIT_WAITING, Error
lazy from cleveragents.services.maintenance import cleanup
lazy from cleveragents.services.maintenance.doctor import run_diagnostics

dry_run_option = click.option("--dry-run", is_flag=True, help="Only show what would be removed.")


@click.command("doctor", cls=base.CliCommand)
def run_doctor() -> int:
    """Check git, the sandbox, API keys, hooks and state, and show how to fix each problem."""
    findings = run_diagnostics(Path.cwd())
    colors = {"ok": "green", "warning": "yellow", "problem": "red"}
    rows: list[list[output.Cell]] = []
    for finding in findings:
        rows.append([finding.name, (finding.status, colors[finding.status]), finding.detail])
        if finding.fix:
            rows.append(["", "fix", finding.fix])
    is_healthy = all(finding.status != "problem" for finding in findings)
    output.print_table_result({"ok": is_healthy, "findings": [asdict(finding) for finding in findings]}, [], rows)
    return 0 if is_healthy else EXIT_FAILED


@click.command("gc", cls=base.CliCommand)
@click.argument("names", metavar="[PLAN]...", nargs=-1)
@dry_run_option
@click.option("--force", is_flag=True, help="Also remove unmerged plans. Their work is saved in rescue refs.")
@click.option("--older-than", metavar="DURATION", default="30d", show_default=True, help="For closed plans' journals.")
def collect_garbage(names: tuple[str, ...], dry_run: bool, force: bool, older_than: str) -> None:
    """Remove unused worktrees, merged branches and old journals."""
    min_age_seconds = 0 if older_than.rstrip("smhd") == "0" else base.parse_duration(older_than, "--older-than")
    report = cleanup.collect_garbage(base.open_repo(), list(names), dry_run, force, min_age_seconds)
    output.print_result(report, lambda printer: _print_cleanup_report(printer, report))


@click.command("uninstall", cls=base.CliCommand)
@dry_run_option
@click.option("--yes", "-y", is_flag=True, help="Uninstall even if some work is not merged.")
def uninstall_from_repo(dry_run: bool, yes: bool) -> None:
    """Remove the data that CleverAgents stores for this repo. Branches are kept."""
    repo = base.open_repo()
    unmerged = cleanup.list_unmerged_work(repo)
    listing = "".join(
        f"\n  {item['name']}: {item['what']}{'; it will be lost' if item['lost'] else ''}" for item in unmerged
    )
    if unmerged and not dry_run and not yes and not base.ask_confirmation(f"Not merged:{listing}\nUninstall anyway?"):
        hint = "Keep a commit with `git branch NAME REF`. Then run `cleveragents uninstall --yes`."
        message = f"Nothing was removed, because this work is not merged:{listing}"
        raise Error("unmerged_work", message, hint, EXIT_WAITING)
    report = cleanup.uninstall_from_repo(repo, dry_run) | {"unmerged": unmerged}
    if unmerged and not output.is_structured():
        output.TextPrinter().print_line((f"Not merged:{listing}", "yellow"))
    output.print_result(report, lambda printer: _print_cleanup_report(printer, report))


def _print_cleanup_report(printer: output.TextPrinter, report: dict[str, Any]) -> None:
    for item in report["removed"]:
        printer.print_line("Would remove" if report["dry_run"] else "Removed", f" {item['kind']} {item['name']}")
    for item in report["kept"]:
        printer.print_line((f"Kept {item['name']}: {item['why']}", "dim"))
    for ref in report["rescued"]:
        printer.print_line(f"Still reachable from {ref}")
    verb = "Would free" if report["dry_run"] else "Freed"
    printer.print_line((f"{verb} {report['freed_bytes'] / 2**20:,.1f} MiB.", "bold"))
