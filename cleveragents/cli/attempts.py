"""Run several attempts (`--attempts`, or a repeated `--model`), and print their progress and ranking."""

from typing import Any

from cleveragents.cli import base, output
from cleveragents.cli.interactive import open_plan
from cleveragents.cli.options import RunFlags, format_flag
from cleveragents.cli.views import plans
from cleveragents.core import signals
from cleveragents.core.constants import get_short_id
from cleveragents.core.errors import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_WAITING, Error, PlanCommand
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.creation.action_resolver import ResolvedPlan
from cleveragents.services.execution import control
from cleveragents.services.parallel import attempt_runner
from cleveragents.services.parallel.process_group import get_stop_reason
from cleveragents.services.plan_service import PlanService

CONFLICT_HINT = "Omit it. Each attempt is a plan, so every `plan` command accepts it."


def run_attempts(attempts: list[list[ResolvedPlan]], plan_options: PlanOptions, options: RunFlags) -> None:
    conflicting_options = ["queue", "trace", "trace_json", *(["apply", "publish"] if options["detach"] else [])]
    if name := next(filter(options.get, conflicting_options), None):
        mode = "several attempts and --detach" if options["detach"] else "several attempts"
        raise base.UsageError(f"{format_flag(name)} cannot be used with {mode}.", CONFLICT_HINT)
    if len(attempts[0]) > 1:
        raise base.UsageError("A project in several repos cannot have several attempts.", "Run a single attempt.")
    attempt_plans = attempt_runner.create_attempts([resolved_plans[0] for resolved_plans in attempts], plan_options)
    base.ErrorContext.plan = attempt_plans[0]
    short_ids = ", ".join(plan.short_id for plan in attempt_plans)
    start_point = attempt_plans[0].record.base[:10]
    output.print_status((f"{len(attempt_plans)} attempts", "bold"), f" from {start_point}: {short_ids}")
    if options["detach"]:
        for plan in attempt_plans:
            control.run_detached(plan, [])
        show_ranking(attempt_runner.compare_attempts(attempt_plans[0]))
        return
    try:
        for plan in attempt_runner.run_attempt_plans(attempt_plans):
            reason = "" if plan.state == "complete" else get_stop_reason(plan)
            status = f"  {plan.short_id} ({plan.record.execution_actor}) is {plan.state}. "
            output.print_status(status, (reason, "yellow"))
    except signals.SignalInterrupt:
        hint = t"{PlanCommand('execute', plan_id='ID')} resumes one, and {PlanCommand('compare')} ranks them."
        raise Error("interrupted", "Interrupted. The unfinished attempts are paused.", hint, EXIT_INTERRUPTED) from None
    ranking = attempt_runner.compare_attempts(attempt_plans[0])
    base.ErrorContext.plan = best = PlanStore(attempt_plans[0].repo).load_plan(ranking[0]["name"])
    if best.state != "complete":
        if not output.is_structured():
            plans.print_attempts_table(output.TextPrinter(), ranking)
        hint = t"{PlanCommand('execute')} resumes the best one, and {PlanCommand('compare')} ranks them again."
        message = f"No attempt is complete. {best.short_id}: {get_stop_reason(best)}"
        raise Error("no_winner", message, hint, EXIT_FAILED if best.state == "errored" else EXIT_WAITING)
    with open_plan(best) as context:
        PlanService(context).deliver_plan(options["apply"], options["publish"])
    show_ranking(attempt_runner.compare_attempts(best))


def show_ranking(ranking: list[dict[str, Any]]) -> None:
    def render_text(printer: output.TextPrinter) -> None:
        plans.print_attempts_table(printer, ranking)
        if ranking[0]["processing_state"] in ("complete", "applied"):
            printer.print_line("\n", ("The best: ", "bold"), get_short_id(ranking[0]["name"]))
            plans.print_plan(printer, ranking[0])
        else:
            printer.print_line(
                "\n", ("Next: ", "bold"), f"cleveragents plan compare {get_short_id(ranking[0]['name'])}"
            )

    output.print_result(ranking[0] | {"attempts": ranking}, render_text)
