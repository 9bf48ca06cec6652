"""The names that scripts, clients and models depend on, compared with the snapshots in `expected/`.

Descriptions and schema titles are omitted, since their wording is free.
"""

import ast
import inspect
import json
from pathlib import Path

import click
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from pydantic import BaseModel
from support.api_server import run_server
from support.cli_driver import CLI_COMMAND, edit_file
from support.fixtures import forked_project  # noqa: F401

import cleveragents
from cleveragents import api
from cleveragents.cli.main import cli
from cleveragents.core import config, errors
from cleveragents.definitions.schemas import DEFINITION_KINDS
from cleveragents.plans.record import PlanRecord
from cleveragents.services.chat.changes import REQUEST_CHANGE
from cleveragents.services.creation.drafts import PlanDraft
from cleveragents.tools.builtin.reporting import VERDICT_TOOL
from cleveragents.tools.tool_registry import BUILTIN_TOOLS

EXPECTED_DIRECTORY = Path(__file__).parent / "expected"
WORDING_KEYS = {"description", "title", "summary"}
# For each function that takes a public name as a string literal: the index of that argument.
ERROR_CODE_ARGUMENTS = {"Error": 0, "__init__": 0, "create_error_response": 1}
EVENT_TYPE_ARGUMENTS = {"emit": 0, "emit_event": 0}


@pytest.fixture
def assert_snapshot(tmp_path):
    def assert_snapshot(name, entries):
        """Compare the dict `entries` with its snapshot, which has one entry on each line."""
        rows = (f"{json.dumps(key)}: {json.dumps(value, sort_keys=True)}" for key, value in sorted(entries.items()))
        actual_path, expected_path = tmp_path / f"{name}.json", EXPECTED_DIRECTORY / f"{name}.json"
        actual_path.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        hint = f"If the change is intended, run: cp {actual_path} {expected_path}"
        assert json.loads(actual_path.read_text()) == json.loads(expected_path.read_text()), hint

    return assert_snapshot


def normalize_schema(node, document=None, parent_refs=()):
    """Return the JSON Schema `node` without wording, and with its references inlined so that no class is named."""
    document = document or node
    if isinstance(node, list):
        return [normalize_schema(item, document, parent_refs) for item in node]
    if not isinstance(node, dict):
        return node
    if reference := node.get("$ref"):
        if reference in parent_refs:
            return "(recursive)"
        target = document
        for key in reference.split("/")[1:]:
            target = target[key]
        siblings = {key: value for key, value in node.items() if key != "$ref"}
        return normalize_schema(target | siblings, document, (*parent_refs, reference))
    return {
        key: {name: normalize_schema(item, document, parent_refs) for name, item in value.items()}
        if key == "properties"
        else normalize_schema(value, document, parent_refs)
        for key, value in node.items()
        if key not in {*WORDING_KEYS, "$defs"}
    }


def describe_commands(command, path):
    def describe_parameter(parameter):
        names = [*parameter.opts, *parameter.secondary_opts] if isinstance(parameter, click.Option) else ["ARGUMENT"]
        kind = "|".join(parameter.type.choices) if isinstance(parameter.type, click.Choice) else parameter.type.name
        traits = {"required": parameter.required, "repeatable": parameter.multiple or parameter.nargs == -1}
        return " ".join([*names, kind, *(trait for trait, is_set in traits.items() if is_set)])

    yield path, [describe_parameter(parameter) for parameter in command.params]
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_commands(subcommand, f"{path} {name}")


def find_literal_arguments(index_by_function):
    """Return the string literals that the source passes to these functions at these indexes."""
    literals = set()
    for path in Path(cleveragents.__file__).parent.rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            index = index_by_function.get(getattr(call.func, "id", None) or getattr(call.func, "attr", None))
            if index is not None and index < len(call.args):
                argument = call.args[index]
                branches = [argument.body, argument.orelse] if isinstance(argument, ast.IfExp) else [argument]
                literals |= {node.value for node in branches if isinstance(node, ast.Constant)}
    return sorted(literal for literal in literals if isinstance(literal, str) and literal.isidentifier())


def list_json_fields(value, prefix=""):
    if isinstance(value, list):
        return {field for item in value for field in list_json_fields(item, f"{prefix}[]")}
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in list_json_fields(item, f"{prefix}.{key}")} or {prefix}
    return {prefix}


def test_commands_and_options_match_snapshot(assert_snapshot):
    assert_snapshot("commands", dict(describe_commands(cli, "cleveragents")))


def test_settings_match_snapshot(assert_snapshot):
    settings = {
        name: {"default": key.default, "in_repo": key.allowed_in_repo} for name, key in config.SETTING_SPECS.items()
    }
    assert_snapshot("settings", settings | {"providers.NAME": sorted(config.PROVIDER_PARSERS)})


def test_definition_and_plan_file_keys_match_snapshot(assert_snapshot):
    models = {**DEFINITION_KINDS, "draft plan file": PlanDraft, "plan file": PlanRecord}
    assert_snapshot(
        "file_schemas", {name: normalize_schema(model.model_json_schema()) for name, model in models.items()}
    )


def test_model_tool_schemas_match_snapshot(assert_snapshot):
    tools = [*BUILTIN_TOOLS.values(), VERDICT_TOOL, REQUEST_CHANGE]
    assert_snapshot("model_tools", {tool.name: normalize_schema(tool.schema) for tool in tools})


def test_error_codes_and_event_types_match_snapshot(assert_snapshot):
    error_codes, event_types = map(find_literal_arguments, (ERROR_CODE_ARGUMENTS, EVENT_TYPE_ARGUMENTS))
    error_codes = sorted({*error_codes, *(item.code for item in vars(errors).values() if hasattr(item, "code"))})
    assert_snapshot("codes", {"errors": error_codes, "events": event_types})


def test_python_api_matches_snapshot(assert_snapshot):
    entries = {"__all__": sorted(api.__all__)}
    for name in api.__all__:
        if issubclass(exported := getattr(api, name), BaseModel):
            entries[name] = normalize_schema(exported.model_json_schema())
        for method_name, method in vars(exported).items() if exported in (api.Client, api.Error) else ():
            if inspect.isfunction(method) and (method_name == "__init__" or not method_name.startswith("_")):
                parameters = inspect.signature(method).parameters.values()
                entries[f"{name}.{method_name}"] = [str(item.replace(annotation=item.empty)) for item in parameters]
    assert_snapshot("python_api", entries)


def test_openapi_matches_snapshot(project, assert_snapshot):
    with run_server(project) as server:
        document = server.get("/openapi.json")
    operations = {
        f"{method.upper()} {path}": normalize_schema(operation, document)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    assert_snapshot("openapi", operations)


def test_mcp_tools_match_snapshot(project, assert_snapshot):
    arguments = [*CLI_COMMAND[1:], "mcp", "--repo", str(project.root), "--allow-apply", "--allow-approvals"]
    command = StdioServerParameters(command=CLI_COMMAND[0], args=arguments)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(command)) as client:
        tools = portal.call(client.list_tools).tools
    schemas = {tool.name: [normalize_schema(tool.input_schema), normalize_schema(tool.output_schema)] for tool in tools}
    assert_snapshot("mcp_tools", schemas)


def test_json_output_fields_and_trailers_match_snapshot(project, assert_snapshot):
    outputs = {"run": project.run_plan(edit_file("app.py", "0", "1"), check="true")}
    session_id = project.run_json("session", "create")["id"]
    commands = [
        *("plan list", "plan status", "plan diff", "plan log", "plan tree", "plan explain 1", "plan artifacts"),
        *("plan replay", "plan compare", "plan path", "plan apply --dry-run", "plan apply", "why app.py:1", "stats"),
        *("plan revert", "gc", "doctor", "hooks status", "config list", "session list", "uninstall --dry-run"),
        "plan status unknown",
    ]
    outputs |= {
        command: project.run_json(*command.split(), exit_code=2 * ("unknown" in command)) for command in commands
    }
    outputs["session show"] = project.run_json("session", "show", session_id)
    trailers = project.run_git("log", "--format=%(trailers:only,keyonly)").split()
    fields = {command: sorted(list_json_fields(output)) for command, output in outputs.items()}
    assert_snapshot("json_fields", fields | {"commit trailers": sorted(set(trailers))})
