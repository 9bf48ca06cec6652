"""Help layout: command sections, examples, and wrapping to the terminal width."""

from collections.abc import Iterable, Iterator
from typing import Any

import click

from cleveragents.cli import output

MAX_COLUMNS = 100
MIN_INLINE_COLUMNS = 64  # in a narrower terminal, a description is printed below its name
DEFAULT_SECTION = "Commands"

# Keyed by group. The examples are printed after the first section.
SECTIONS = {
    "": {
        "Start here": "run, plan list, plan status, plan diff, plan apply",
        "Work with plans": "plan, serve, chat, session, why, stats",
        "Set up": "demo, init, config, trust, doctor, completion, gc, uninstall",
        "Automate": "hooks, watch, worker, mcp, eval",
        "Define": "action, actor, skill, tool, validation, invariant, trigger, automation-profile, "
        "project, resource, resource-type, schema",
    },
    "plan": {
        "Start here": "list, status, diff, prompt, apply",
        "Start and stop": "use, new, execute, pause, resume, approve, deny, cancel",
        "Inspect": "log, trace, tree, explain, compare, artifacts, replay",
        "Revise": "correct, rollback, path, sync",
        "Share or undo": "publish, revert",
    },
}
EXAMPLES = {
    "": ['run "accept trailing commas" --check "pytest -q"', "plan diff", "plan apply"],
    "run": [
        'run "accept trailing commas" --check "pytest -q"',
        'run "fix this crash" --attach crash.log --detach',
        "run - --apply < task.md",
    ],
    "plan": ["plan diff k3f9ab", 'plan prompt k3f9ab "add a test too"', "plan apply k3f9ab"],
    "plan list": ["plan list --state complete", "plan list parser"],
    "plan diff": ["plan diff --stat", "plan diff k3f9ab -- src/ '*.md'", "plan diff | git apply"],
    "plan apply": ["plan apply --dry-run", "plan apply k3f9ab --squash", "plan apply --resolve agent"],
    "plan use": ["plan use add-tests --arg path=src/parser.py"],
    "plan execute": ["plan execute k3f9ab --max-cost 20", "plan execute .cleveragents/plans/parser.yaml"],
    "plan correct": ['plan correct k3f9ab.4 --mode revert --guidance "use JSON"'],
    "why": ["why src/parser.py:42"],
    "config": ["config set provider.model anthropic/NAME", 'config set --repo plan.checks "pytest -q"'],
}
KIND_DESCRIPTIONS = {
    "action": "Reusable jobs.",
    "actor": "Models, fixed steps, graphs and other agents that do a plan's work.",
    "skill": "Sets of tools and instructions for actors.",
    "tool": "Commands and code that a model can call.",
    "validation": "Tools that verify a plan's result.",
    "automation-profile": "When a plan asks for approval, and when it continues automatically.",
    "project": "The resources that a plan works on, with their rules.",
    "resource": "Repos, directories and files.",
    "resource-type": "Kinds of resource, and how they are discovered.",
    "invariant": "Rules in natural language.",
    "trigger": "Git events and file saves that start plans.",
}


class CliHelpFormatter(click.HelpFormatter):
    def __init__(self, **_settings: Any) -> None:
        super().__init__(width=min(output.get_terminal_width(), MAX_COLUMNS) - 2)  # click's default is at least 50

    def write_heading(self, heading: str) -> None:
        self.write(f"{'':>{self.current_indent}}{output.style_cell((f'{heading}:', 'bold'))}\n")

    def write_dl(self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2) -> None:
        super().write_dl(rows, col_max if self.width >= MIN_INLINE_COLUMNS else 2, col_spacing)


class CliContext(click.Context):
    formatter_class = CliHelpFormatter


def iter_sections(group: click.Group, group_path: str) -> Iterator[tuple[str, dict[str, click.Command]]]:
    sections = {title: names.split(", ") for title, names in SECTIONS.get(group_path, {}).items()}
    assigned = {name for names in sections.values() for name in names}
    sections[DEFAULT_SECTION] = [name for name in group.commands if name not in assigned]
    for title, names in sections.items():
        commands = {name: command for name in names if (command := _find_command(group, name)) and not command.hidden}
        if commands:
            yield title, commands


def write_group(group: click.Group, context: click.Context, formatter: click.HelpFormatter) -> None:
    for index, (title, commands) in enumerate(iter_sections(group, _get_subcommand_path(context))):
        with formatter.section(title):
            formatter.write_dl([(name, command.get_short_help_str()) for name, command in commands.items()])
        if index == 0:
            write_examples(context, formatter)


def write_examples(context: click.Context, formatter: click.HelpFormatter) -> None:
    if examples := EXAMPLES.get(_get_subcommand_path(context)):
        with formatter.section("Examples"):
            for example in examples:  # never wrapped, so that one can be copied
                formatter.write(f"  {context.find_root().command_path} {example}\n")


def _get_subcommand_path(context: click.Context) -> str:
    return context.command_path.removeprefix(context.find_root().command_path).strip()


def _find_command(group: click.Group, path: str) -> click.Command | None:
    name, _, rest = path.partition(" ")
    command = group.commands.get(name)
    return _find_command(command, rest) if rest and isinstance(command, click.Group) else command
