"""YAML to and from pydantic models, with errors that name the line."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
lazy from ruamel.yaml import YAML
lazy from ruamel.yaml.error import MarkedYAMLError, YAMLError

from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.core.generated_yaml import MAX_NESTING_DEPTH, MAX_NODE_COUNT, dump_yaml

MAX_ALIAS_CHARS = 2**20  # the text that aliases and merge keys may add to a document


class StrictModel(BaseModel):
    """An unknown key is an error. Validators are built on first use, which most commands never reach."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class LenientModel(StrictModel):
    """A model for user-written YAML: camelCase keys are read as snake_case, and a null value counts as omitted."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        normalized = {to_snake_case(key): value for key, value in data.items()}
        if len(normalized) < len(data):
            raise ValueError("a key is given twice, in different spellings")
        return {key: value for key, value in normalized.items() if value is not None or key not in cls.model_fields}


def define_field(description: str, default: Any = ..., **constraints: Any) -> Any:
    return Field(default, description=description, **constraints)


def to_snake_case(key: object) -> str:
    return re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", str(key)).lower().replace("-", "_")


def to_json_value(data: Any) -> Any:
    """Return `data` with YAML dates and non-string keys converted to strings, since JSON has neither."""
    if isinstance(data, dict):
        return {str(key): to_json_value(item) for key, item in data.items()}
    if isinstance(data, list):
        return [to_json_value(item) for item in data]
    return data if isinstance(data, str | int | float | None) else str(data)


def parse_yaml(text: str, source: str) -> Any:
    yaml = _create_parser()
    try:
        if re.search(rf"[\[{{]{{{MAX_NESTING_DEPTH + 1}}}", text):  # the scanner takes seconds to detect this
            raise RecursionError
        node = yaml.compose(text)
        _check_expanded_size(node, len(text) + MAX_ALIAS_CHARS)
        return node and yaml.constructor.construct_document(node)
    except RecursionError:
        problem, line = f"nested more than {MAX_NESTING_DEPTH} deep", 0
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem, line = getattr(error, "problem", None) or str(error), mark.line if mark else 0
    hint = "Put quotes around text that begins with {{." if "unhashable" in problem else "Correct the YAML there."
    raise Error("bad_yaml", f"{source}:{line + 1}: {problem}", hint, EXIT_USAGE)


def _check_expanded_size(root: Any, max_chars: int) -> None:
    """Raise a YAML error as soon as `root`, with every alias expanded, exceeds `max_chars` or the node limit."""
    char_count = 0
    for node_count, node in enumerate(_walk_nodes(root)):
        char_count += len(node.value) if node and node.id == "scalar" else 0
        if node_count > MAX_NODE_COUNT:
            problem = f"more than {MAX_NODE_COUNT:,} values once its aliases are expanded"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if char_count > max_chars:
            problem = "aliases add more than 1 MiB of text to the document"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def validate_document[Model: BaseModel](model: type[Model], data: Any, text: str, source: str) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        root = _create_parser().compose(text)
        problems = []
        for problem in error.errors():
            key_path = ".".join(map(str, problem["loc"])) or "the file"
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                similar = get_close_matches(str(problem["loc"][-1]), _list_field_names(model, problem["loc"][:-1]), n=1)
                message = "unknown key" + (f"; did you mean {similar[0]}?" if similar else "")
            elif isinstance(problem["input"], str) and problem["input"].startswith("${"):
                message += "; a variable here needs a default, as in ${NAME:default}"
            problems.append(f"{source}:{_find_line_number(root, problem['loc'])}: {key_path}: {message}")
        raise Error("bad_definition", "\n".join(problems), "Correct those lines.", EXIT_USAGE) from None


def _create_parser() -> Any:
    return YAML(typ="safe", pure=True)


def _list_field_names(annotation: Any, location: Sequence[str | int]) -> list[str]:
    """Return the field names of the model at `location` within `annotation`."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for inner in get_args(annotation) for key in _list_field_names(inner, location)]
    fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
    if not (steps := [step for step in location if isinstance(step, str)]):
        return list(fields)
    return _list_field_names(fields[steps[0]].annotation, steps[1:]) if steps[0] in fields else []


def _walk_nodes(node: Any, depth: int = 0) -> Iterator[Any]:
    if depth > MAX_NESTING_DEPTH:
        raise RecursionError
    yield node
    if node and node.id != "scalar":
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                yield from _walk_nodes(child, depth + 1)


def _find_line_number(node: Any, location: Sequence[str | int]) -> int:
    line = 0
    for step in location:
        if node and node.id == "sequence" and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line
        elif node and node.id == "mapping":
            for key, value in node.value:
                if to_snake_case(key.value) == step:
                    line, node = key.start_mark.line, value
                    break
    return line + 1


def update_yaml(text: str, data: dict[str, Any]) -> str:
    """Return `data` as YAML, preserving every comment in `text` and the formatting of keys with unchanged values."""
    root, old_data = _create_parser().compose(text), parse_yaml(text, "")
    outside_scalars = list(text)
    for node in (node for node in _walk_nodes(root) if node.id == "scalar"):
        start, end = node.start_mark.index, node.end_mark.index
        start = text.find("\n", start) if node.style in ("|", ">") else start  # a comment can follow the indicator
        outside_scalars[start:end] = "\n" * (end - start)

    def extract_comments(start: int, end: int) -> str:
        return "".join(f"{comment}\n" for comment in re.findall("#.*", "".join(outside_scalars[start:end])))

    key_offsets = {key.value: key.start_mark.index for key, _ in root.value}
    starts = [*key_offsets.values(), len(text)]
    sections = [text[: starts[0]]]
    for key, start, end in zip(key_offsets, starts, starts[1:], strict=False):
        if key not in data:
            sections.append(extract_comments(start, end))
        elif data[key] == old_data[key]:
            sections.append(text[start:end].removesuffix("\n") + "\n")
        else:
            sections.append(dump_yaml({key: data[key]}) + extract_comments(start, end))
    result = "".join(sections) + "".join(dump_yaml({key: data[key]}) for key in data if key not in key_offsets)
    with suppress(Error):
        if parse_yaml(result, "") == data:
            return result
    return extract_comments(0, len(text)) + dump_yaml(data)  # `text` was not a block mapping with one key after another
