"""Print docs/reference.md, generated from the code. `make docs` runs this script."""

import inspect
import json
import typing

import click
from pydantic import BaseModel

from cleveragents.cli.help import EXAMPLES
from cleveragents.cli.main import cli
from cleveragents.core import config
from cleveragents.definitions.schemas import DEFINITION_KINDS, Definition
from cleveragents.services.creation.drafts import PlanDraft


def format_table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def format_value(value):
    if value is None or value in ([], {}, ""):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def iter_commands(command, path):
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            yield from iter_commands(subcommand, [*path, name])
    elif not command.hidden:
        yield " ".join(path), command


def iter_command_sections():
    """Yield the Markdown blocks for the commands. Commands with identical help and options share one section."""
    entries = {}
    for name, command in iter_commands(cli, []):
        context = click.Context(command)
        records = (param.get_help_record(context) for param in command.params if isinstance(param, click.Option))
        options = tuple(
            (f"`{flags}`", text) for flags, text in filter(None, records) if not flags.startswith("--format")
        )
        arguments = " ".join(command.collect_usage_pieces(context)[1:])
        entries.setdefault((arguments, command.help, options), []).append(name)
    for (arguments, text, options), names in entries.items():
        yield f"### {names[0]} {arguments}".rstrip()
        prose, _, verbatim = inspect.cleandoc(text).partition("\n\n\b\n")
        yield prose
        if block := verbatim or "\n".join(f"cleveragents {example}" for example in EXAMPLES.get(names[0], ())):
            yield f"```\n{block}\n```"
        if len(names) > 1:
            yield "Also applies to: " + ", ".join(f"`{name}`" for name in names[1:]) + "."
        if options:
            yield format_table(["Option", "Meaning"], options)


def iter_key_rows(model, prefix="", skip=()):
    for name, field in model.model_fields.items():
        if name in skip:
            continue
        key, description = prefix + (field.alias or name), field.description
        default = "" if field.is_required() or field.default_factory else format_value(field.default)
        if typing.get_origin(field.annotation) is typing.Literal:
            description += f" One of: {', '.join(map(str, typing.get_args(field.annotation)))}."
        yield f"`{key}`", "required" if field.is_required() else default, description
        for nested_model in dict.fromkeys(iter_models(field.annotation)):
            if not issubclass(nested_model, Definition):
                yield from iter_key_rows(nested_model, f"{key}.")


def iter_models(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for type_argument in typing.get_args(annotation):
        yield from iter_models(type_argument)


def iter_sections():
    headers = ["Key", "Default", "Meaning"]
    yield "# Reference"
    yield "Generated from the code by `make docs`: [commands](#commands), [settings](#settings), [keys](#definitions)."
    yield "## Commands"
    yield "Every command takes `--format rich|color|table|plain|json|yaml`."
    yield from iter_command_sections()
    yield "## Settings"
    yield (
        "In order of precedence: a command-line option, `CLEVERAGENTS_<SECTION>_<KEY>`, the plan's project, "
        "`.cleveragents/config.toml` and `~/.cleveragents/config.toml`. The last column shows whether a repo's config "
        'file may set the key; "if trusted" applies to a value that is more permissive than your own setting.'
    )
    specs = config.SETTING_SPECS
    rows = [(f"`{key}`", format_value(spec.default), spec.help, spec.allowed_in_repo) for key, spec in specs.items()]
    yield format_table([*headers, "In a repo"], rows)
    yield "## Definitions"
    yield "Every kind has these keys."
    yield format_table(headers, iter_key_rows(Definition))
    for kind, model in {**DEFINITION_KINDS, "a plan file that you write": PlanDraft}.items():
        yield f"### {kind}"
        yield model.__doc__
        yield format_table(headers, iter_key_rows(model, skip=Definition.model_fields))


if __name__ == "__main__":
    print("\n\n".join(iter_sections()))
