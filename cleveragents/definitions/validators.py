"""Validation and conversion of single values in definitions. Invalid values raise ValueError."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

lazy import jmespath
lazy from jsonschema import Draft202012Validator, SchemaError, validators
lazy from referencing import Registry
lazy from referencing.exceptions import Unresolvable

from cleveragents.core import config
from cleveragents.core.errors import Error
from cleveragents.definitions import templates

NAME_PATTERN = r"^(\w[\w.-]*/)?\w[\w.-]*$"


def validate_version(version: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+(-[\w.-]+)?(\+[\w.-]+)?", version, re.ASCII):
        raise ValueError("expected a semantic version, such as 1.2.0")
    return version


def get_version_sort_key(version: str | None) -> tuple[Any, ...]:
    """Return a key that orders versions as semver.org specifies: a pre-release precedes its release."""
    release, _, prerelease = str(version or "").partition("+")[0].partition("-")
    parts = [(not part.isdecimal(), int(part) if part.isdecimal() else 0, part) for part in prerelease.split(".")]
    return [int(number) for number in re.findall(r"\d+", release)], not prerelease, parts


def validate_schema(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        validators.validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema at {error.json_path}: {error.message}") from None
    return schema


def format_schema_errors(schema: dict[str, Any], value: Any) -> str:
    """Return the violations of `schema` by `value`, or "" if it is valid. An external `$ref` is never fetched."""
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        errors = list(validator.iter_errors(value))[:10]
    except (Unresolvable, RecursionError) as error:
        return f"the schema cannot be used: {error}"
    messages = (f"{error.json_path.removeprefix('$.')}: {error.message[:300]}" for error in errors)
    return "; ".join(message.removeprefix("$: ") for message in messages)


def validate_query(expression: str) -> str:
    try:
        jmespath.compile(expression)
    except RecursionError:
        raise ValueError("nested too deep") from None
    return expression


def evaluate_query(expression: str, data: Any) -> Any:
    return jmespath.search(expression, data)


def validate_template(text: str) -> str:
    templates.compile_template(text)
    return text


def validate_command(value: Any) -> Any:
    if isinstance(value, bool | dict):
        raise ValueError("expected a shell command or a list of arguments; put quotes around it")
    return value


def validate_gate(value: Any) -> Any:
    with suppress(ValueError, TypeError):
        if value in ("ask", "auto") or (not isinstance(value, bool) and 0 <= float(value) <= 1):
            return value
    raise ValueError("expected ask, auto, or a confidence from 0 to 1")


def validate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    flat_settings = {}
    for section, table in settings.items():
        for name, value in table.items() if isinstance(table, dict) else [("", table)]:
            key = f"{section}.{name}".rstrip(".")
            try:
                flat_settings[key] = config.parse_setting(key, value, "config")
            except Error as error:
                raise ValueError(f"{error.message.removeprefix('config: ')} {error.hint}") from None
            if config.require_setting(key, "config").allowed_in_repo == "never":
                raise ValueError(f"only the user's own config can set {key}")
    return flat_settings


def iter_setting_permissions(settings: dict[str, Any]) -> Iterator[str]:
    user_settings = config.read_config_file(config.get_user_config_path()) if settings else {}
    for key, value in settings.items():
        if config.is_more_permissive(key, value, user_settings.get(key)):
            yield f"sets {key} to {value!r}"


def convert_argument(value: Any, type_name: str, choices: list[Any]) -> Any:
    """Convert `value`, from the command line or from YAML, to `type_name`, and check it against `choices`."""
    text = str(value).strip()
    try:
        if type_name == "list":
            if isinstance(value, str) and text.startswith("["):
                value = json.loads(text)
            elif not isinstance(value, list):
                value = config.parse_comma_list(text)
        elif type_name == "boolean":
            value = config.parse_boolean(text)
        elif type_name == "string":
            value = str(value)
        elif not math.isfinite(value := int(text) if type_name == "integer" else float(text)):
            raise ValueError
    except ValueError, OverflowError, RecursionError:
        raise ValueError(f"expected {'an' if type_name == 'integer' else 'a'} {type_name}, not {text[:60]!r}") from None
    for item in value if type_name == "list" else [value]:
        if choices and item not in choices and str(item) not in map(str, choices):
            raise ValueError(f"expected one of {', '.join(map(str, choices))}, not {item!r}")
    return value


def validate_graph(nodes: list[str], edges: list[tuple[str, str]], entry_node: str, exit_nodes: list[str]) -> None:
    if duplicates := [node for node in nodes if nodes.count(node) > 1]:
        raise ValueError(f"two nodes have the id {duplicates[0]}")
    for node in (entry_node, *exit_nodes, *(end for edge in edges for end in edge)):
        if node not in nodes:
            raise ValueError(f"there is no node {node}")
    predecessors = {node: [source for source, target in edges if target == node] for node in nodes}
    try:
        order = list(TopologicalSorter(predecessors).static_order())
    except CycleError as error:
        raise ValueError(f"the edges form a cycle: {' -> '.join(error.args[1])}") from None
    reachable = {entry_node}
    for node in order:
        reachable.update(target for source, target in edges if source == node and node in reachable)
    if unreachable := [node for node in order if node not in reachable]:
        raise ValueError(f"unreachable from {entry_node}: {', '.join(unreachable)}")
