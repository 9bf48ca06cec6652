"""Open a plan for a command, with a user interface attached."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial

from cleveragents.cli import base, output
from cleveragents.cli.views import plans
from cleveragents.cli.views.live import EventDisplay
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.plan import Plan
from cleveragents.plans.review import PlanReview
from cleveragents.services.plan_context import PlanContext, UserInterface, open_plan_context

ContextFactory = Callable[[UserInterface], AbstractContextManager[PlanContext]]


@contextmanager
def open_ui(trace: bool = False, quiet: bool = False) -> Iterator[UserInterface]:
    with closing(EventDisplay(trace, quiet)) as display:
        if base.is_interactive():
            yield UserInterface(display, display.ask_confirmation, display.ask_approval)
        else:
            yield UserInterface(display)


@contextmanager
def open_with_ui(open_context: ContextFactory, trace: bool = False, quiet: bool = False) -> Iterator[PlanContext]:
    with open_ui(trace, quiet) as ui, open_context(ui) as context:
        base.ErrorContext.plan = context.plan
        yield context


def open_plan(plan: Plan, trace: bool = False, is_closing: bool = False) -> AbstractContextManager[PlanContext]:
    return open_with_ui(partial(open_plan_context, plan, is_closing=is_closing), trace)


def get_pause_details(plan: Plan) -> dict[str, str | None]:
    """Return the error code that paused `plan`, if it ran on this machine. No other machine can answer it."""
    is_paused_locally = plan.state == "paused" and Journal(plan.local_dir).path.exists()
    return {"waiting_for": plan.record.waiting_for if is_paused_locally and plan.record.waiting_for else None}


def show_plan(plan: Plan) -> None:
    details = PlanReview(plan).build_details() | get_pause_details(plan)
    output.print_result(details, lambda printer: plans.print_plan(printer, details))
