"""Commands for standalone runs of one tool, skill or actor."""

from collections.abc import Callable
from typing import Any
lazy import json
lazy from functools import partial

import click

from cleveragents.cli import base, output
from cleveragents.cli.commands.definitions import GROUPS
from cleveragents.core.errors import EXIT_USAGE, Error
lazy from cleveragents.cli.interactive import open_with_ui
lazy from cleveragents.cli.views import plans
lazy from cleveragents.plans.local.options import PlanOptions
lazy from cleveragents.plans.review import PlanReview
lazy from cleveragents.plans.summary import PlanDetails
lazy from cleveragents.services.creation import action_resolver
lazy from cleveragents.services.creation.pinning import pin_definition
lazy from cleveragents.services.execution import actor_factory, standalone
lazy from cleveragents.services.plan_context import PlanContext
lazy from cleveragents.services.plan_service import PlanService
lazy from cleveragents.tools import tool_registry


@GROUPS["tool"].command("run")
@click.argument("name")
@click.option("--input", "input_json", metavar="JSON", default="{}", help="The tool's arguments, as a JSON object.")
@click.option("--skill", "skills", metavar="NAME", multiple=True, help="A skill that provides the tool.")
def run_tool(name: str, input_json: str, skills: tuple[str, ...]) -> None:
    """Call a tool on HEAD's files, without a model. Any changes become a plan that you can apply."""
    try:
        arguments = json.loads(input_json)
    except (ValueError, RecursionError) as error:
        arguments = error
    if not isinstance(arguments, dict):
        detail = f": {arguments}" if isinstance(arguments, Exception) else ""
        hint = """Write it as '{"key": "value"}'."""
        raise Error("bad_arguments", f"--input is not a JSON object{detail}.", hint, EXIT_USAGE)
    required = [("skill", skill) for skill in skills] if skills else [("tool", name)]
    call_tool = partial(standalone.call_tool, name=name, arguments=arguments, skills=list(skills))
    report, plan = _run_standalone(f"Call {name}", None, required, call_tool)
    text = report["output"] if isinstance(report["output"], str) else json.dumps(report["output"], indent=2)
    _show_result({"tool": name, "output": report["output"], "plan": plan}, text)


@GROUPS["actor"].command("run")
@click.argument("name")
@click.argument("prompt")
def run_actor(name: str, prompt: str) -> None:
    """Send one prompt to an actor, and print its answer. Any changes become a plan that you can apply."""
    report, plan = _run_standalone(prompt, name, [], lambda context: standalone.run_actor(context, name))
    data = {"actor": name, "response": report["summary"], "output": report.get("output"), "plan": plan}
    _show_result(data, report["summary"])


@GROUPS["skill"].command("tools")
@click.argument("name")
def list_skill_tools(name: str) -> None:
    """List a skill's tools, and where each comes from. This starts its MCP servers."""
    goal = f"List the tools of {name}"
    report, _ = _run_standalone(goal, None, [("skill", name)], lambda context: standalone.list_tools(context, name))
    rows = [[tool["name"], tool["source"], tool["description"][:80]] for tool in report["output"]]
    output.print_table_result(report["output"], ["TOOL", "FROM", "ABOUT"], rows)


def _run_standalone(
    goal: str, actor: str | None, required: list[tuple[str, str]], operation: Callable[[PlanContext], dict[str, Any]]
) -> tuple[dict[str, Any], PlanDetails | None]:
    options = PlanOptions(actors={"execution_actor": actor or actor_factory.USER_ACTOR})
    repo = base.open_repo()
    resolved = action_resolver.resolve_action(repo, action_resolver.DEFAULT_ACTION, [], {"goal": goal}, options)[0]
    for kind, name in required:
        if kind != "tool" or not tool_registry.find_builtin_tool(name):
            pin_definition(resolved.definitions, resolved.config, kind, name)
    with open_with_ui(partial(PlanService.create_plan, resolved, options), quiet=True) as context:
        report = operation(context)
    return report, PlanReview(context.plan).build_details() if context.plan.tip else None


def _show_result(data: dict[str, Any], text: str) -> None:
    output.print_text_result(data, text)
    if data["plan"] and not output.is_structured():
        (printer := output.TextPrinter()).print_line()
        plans.print_plan(printer, data["plan"] | {"summary": ""})
