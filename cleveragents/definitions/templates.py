"""Substitution in definitions: `${VAR}` from the environment, and Jinja templates from arguments."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import cache, partial
from typing import Any
lazy import json

lazy from jinja2 import Template, TemplateSyntaxError

lazy from cleveragents.definitions import template_sandbox

# `${ARG_NAME}` is a tool argument, which only the tool's shell can expand.
VARIABLE_PATTERN = re.compile(r"\$(\$?)\{(?!ARG_)([A-Za-z_]\w*)(?::-?([^{}]*))?\}")
CODE_KEYS = ("command", "code")
MAX_RESULT_CHARS = 2**20


class UnsetVariableError(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(f"the environment variable {name} is not set")
        self.name = name


def find_variables(data: Any) -> set[str]:
    if isinstance(data, str):
        return {match[2] for match in VARIABLE_PATTERN.finditer(data) if not match[1]}
    if isinstance(data, dict):
        data = list(data.values())
    return {name for item in data for name in find_variables(item)} if isinstance(data, list) else set()


def expand_variables(
    data: Any,
    environment: Mapping[str, str] = os.environ,
    variable_names: Collection[str] | None = None,
    strict: bool = True,
) -> Any:
    """Expand each `${VAR}` in `data`; `$${VAR}` escapes it. In CODE_KEYS, unset variables are left to the shell."""

    def expand_match(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if variable_names is not None and name not in variable_names:
            return match[0]
        if escaped:
            return match[0][1:]
        if name not in environment and default is None and strict:
            raise UnsetVariableError(name)
        return environment.get(name, match[0] if default is None else default)

    expand = partial(expand_variables, environment=environment, variable_names=variable_names)
    if isinstance(data, dict):
        return {key: expand(item, strict=strict and key not in CODE_KEYS) for key, item in data.items()}
    if isinstance(data, list):
        return [expand(item, strict=strict) for item in data]
    return VARIABLE_PATTERN.sub(expand_match, data) if isinstance(data, str) else data


@cache
def compile_template(text: str) -> Template | None:
    """Compile `text`. Return None for plain text, which avoids importing Jinja."""
    if not _has_template(text):
        return None
    try:
        return _create_environment().compile_template(text)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise ValueError(f"not a template: {error}") from None


def render_value(data: Any, values: Mapping[str, Any]) -> Any:
    """Render every string in `data` with `values`. Raise ValueError if a template fails."""
    if isinstance(data, dict | list):
        with template_sandbox.share_budget() if _has_template(str(data)) else nullcontext():
            if isinstance(data, dict):
                return {key: render_value(item, values) for key, item in data.items()}
            return [render_value(item, values) for item in data]
    if isinstance(data, str) and (expression := re.fullmatch(r"\{\{([^{}]+)\}\}", data)):
        # A string that is a single expression keeps the type of that expression.
        return json.loads(render_text(f"{{{{ ({expression[1]}) | tojson }}}}", values))
    return render_text(data, values) if isinstance(data, str) else data


def render_text(text: str, values: Mapping[str, Any]) -> str:
    if not (template := compile_template(text)):
        return text
    chunks, size = [], 0
    try:
        with template_sandbox.share_budget():
            for chunk in template.generate(values):
                chunks.append(chunk)
                if (size := size + len(chunk)) > MAX_RESULT_CHARS:
                    raise OverflowError("its result is over 1 MiB")
            return template_sandbox.charge_value("".join(chunks))
    except Exception as error:  # a template expression can raise any exception
        raise ValueError(f"in the template {text[:80]!r}: {error}") from None


def _has_template(text: str) -> bool:
    return "{{" in text or "{%" in text


@cache
def _create_environment() -> template_sandbox.LimitedEnvironment:
    return template_sandbox.LimitedEnvironment()
