"""Parsing an action's arguments and rendering its goal."""

from typing import Any

from cleveragents.core import redaction
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.definitions import templates, validators
from cleveragents.definitions.registry import DefinitionEntry
from cleveragents.definitions.schemas import Action
from cleveragents.definitions.schemas.actions import ActionArgument
from cleveragents.plans.local.options import MAX_TEXT_BYTES

SCHEMA_TYPES: dict[str, Any] = {"integer": "integer", "number": "float", "boolean": "boolean", "array": "list"}


def sanitize_text(text: str) -> str:
    return redaction.redact_text(text.encode(errors="replace").decode("utf-8-sig").replace("\r\n", "\n").strip())


def render_goal(entry: DefinitionEntry, raw_arguments: dict[str, str]) -> dict[str, Any]:
    """Return the record's `goal`, `definition_of_done` and `arguments` fields."""
    action: Action = entry.definition
    arguments = _parse_arguments(entry, raw_arguments)
    try:
        text = action.long_description or ("" if "goal" in arguments else action.description or entry.name)
        goal = sanitize_text(templates.render_text(text, arguments) if text else str(arguments["goal"]))
        done = sanitize_text(templates.render_text(action.definition_of_done, {"goal": goal, **arguments}))
    except ValueError as error:
        raise Error("bad_definition", f"{entry.source}: {error}", "Correct the template.", EXIT_USAGE) from None
    if not goal or len(goal) > MAX_TEXT_BYTES:
        problem = f"over {MAX_TEXT_BYTES // 1024} KiB" if goal else "empty"
        hint = "Commit the long part as a file, and name it." if goal else 'Say what to do: cleveragents run "GOAL"'
        raise Error("bad_goal", f"The goal is {problem}.", hint, EXIT_USAGE)
    arguments = {name: value for name, value in arguments.items() if (name, value) != ("goal", goal)}
    return {"goal": goal, "definition_of_done": done, "arguments": arguments}


def _parse_arguments(entry: DefinitionEntry, raw_arguments: dict[str, str]) -> dict[str, Any]:
    """Return the value of each declared argument. An omitted one with no default is the empty string."""
    schema, declared = entry.definition.inputs_schema, _get_declared_arguments(entry.definition)
    problems, arguments = [f"{name}: there is no such argument" for name in raw_arguments if name not in declared], {}
    for name, argument in declared.items():
        try:
            if name in raw_arguments:
                text = sanitize_text(raw_arguments[name])
                arguments[name] = validators.convert_argument(text, argument.type, argument.choices)
            elif argument.default is not None:
                arguments[name] = argument.default
            elif argument.required:
                raise ValueError("it is required" + (f" ({argument.description})" if argument.description else ""))
        except ValueError as error:
            problems.append(f"{name}: {error}")
    if not problems and schema and (problem := validators.format_schema_errors(schema, arguments)):
        problems.append(problem)
    if problems:
        hint = f"It takes: {', '.join(f'--arg {name}=...' for name in declared) or 'no arguments'}."
        raise Error("bad_arguments", f"Bad arguments for {entry.name}: {'; '.join(problems)}.", hint, EXIT_USAGE)
    return dict.fromkeys(declared, "") | arguments


def _get_declared_arguments(action: Action) -> dict[str, ActionArgument]:
    """Return `action.arguments` by name, plus the properties that only `action.inputs_schema` declares."""
    declared = {argument.name: argument for argument in action.arguments}
    for name, schema in (action.inputs_schema or {}).get("properties", {}).items():
        if name not in declared and isinstance(schema, dict):
            argument_type = SCHEMA_TYPES.get(str(schema.get("type")), "string")
            declared[name] = ActionArgument.model_construct(
                name=name, type=argument_type, default=schema.get("default")
            )
    return declared
