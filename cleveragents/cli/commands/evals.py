"""The `eval` command, which runs scenarios."""

lazy from dataclasses import asdict
lazy from pathlib import Path

import click

from cleveragents.cli import base, output
from cleveragents.core.errors import EXIT_FAILED, EXIT_USAGE, Error
lazy from cleveragents.core import files
lazy from cleveragents.core.config import Config
lazy from cleveragents.providers.factory import select_model
lazy from cleveragents.services.evals import results, scenario, trial
lazy from cleveragents.services.execution.actor_factory import build_provider_settings


@click.command("eval", cls=base.CliCommand)
@click.argument("names", metavar="[SCENARIO]...", nargs=-1)
@click.option("--model", "models", metavar="P/M", multiple=True, help="Run live with this model. Repeatable.")
@click.option("--record", is_flag=True, help="Save the calls of each passing run as its scenario's golden.")
@click.option("--junit", type=click.Path(dir_okay=False), metavar="FILE", help="Write the results as JUnit XML.")
def run_evals(names: tuple[str, ...], models: tuple[str, ...], record: bool, junit: str | None) -> int:
    """Run scenarios with a model, or replay their goldens at no cost.

    SCENARIO is a YAML file, a directory of them, or the name of a built-in scenario. The default is all built-in ones.
    """
    if record and (len(models) != 1 or not names or not all(Path(name).exists() for name in names)):
        hint = "Use it as: cleveragents eval PATH --model P/M --record"
        raise base.UsageError("--record needs one model, and the paths of the scenarios to change.", hint)
    # Validate all input before the first model call.
    scenarios = {path: scenario.load_scenario(path) for path in scenario.find_scenarios(list(names))}
    selected_models: list[str | None] = [select_model(model, build_provider_settings(Config(None))) for model in models]
    unrecorded = [path for path, definition in scenarios.items() if not definition.golden]
    if unrecorded and not selected_models:
        hint = f"Record one: cleveragents eval {unrecorded[0]} --model P/M --record"
        raise Error("no_golden", f"{unrecorded[0]} has no golden, and no --model is given.", hint, EXIT_USAGE)
    trials = []
    for model in dict.fromkeys(selected_models or [None]):
        for path, definition in scenarios.items():
            trials.append(result := trial.run_trial(path, definition, model, record))
            verdict = ("passed", "green") if result.passed else ("FAILED", "red")
            output.print_status(verdict, f" {result.scenario} ({result.model}, {result.seconds:.1f} s)")
    if junit:
        files.write_atomically(Path(junit), results.render_junit_xml(trials))
    totals = results.summarize_by_model(trials)

    def render_text(printer: output.TextPrinter) -> None:
        for failed in (item for item in trials if not item.passed):
            problems = [f"\n  {problem}" for problem in failed.problems]
            printer.print_line((f"{failed.scenario} ({failed.model})", "red"), *problems)
        rows = []
        for total in totals:
            pass_rate = f"{total['passed']}/{total['total']} ({total['pass_rate']:.0%})"
            cost = "no known price" if total["cost_usd"] is None else f"${total['cost_usd']:.4f}"
            rows.append([total["model"], pass_rate, cost, f"{total['seconds']:.1f} s"])
        printer.print_table(["MODEL", "PASSED", "COST", "TIME"], rows)

    passed = all(item.passed for item in trials)
    output.print_result({"passed": passed, "models": totals, "results": [asdict(item) for item in trials]}, render_text)
    return 0 if passed else EXIT_FAILED
