"""The tool interface, and its implementation for typed functions."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from itertools import product
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic.fields import FieldInfo

from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.workspace import Workspace

ToolArguments = dict[str, Any]
JSON_TYPES: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
SCHEMA_KEY_BY_CONSTRAINT = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "pattern": "pattern",
    "min_length": "min{}",
    "max_length": "max{}",
}
ToolCaller = Callable[["Tool", ToolArguments], ToolResult]  # how a composite tool calls other tools


class Tool(ABC):
    name: str
    description: str
    can_write = False
    is_interruptible = False  # it runs a program, so it can be interrupted halfway
    is_composite = False
    is_agent = False  # the call does not fail if some of its changes were forbidden and reverted
    is_repeatable = True  # it has no effect beyond the worktree

    @property
    @abstractmethod
    def schema(self) -> dict[str, Any]: ...

    @abstractmethod
    def validate_arguments(self, arguments: ToolArguments) -> ToolArguments:
        """Return `arguments` in the form that `execute_call` takes. Raise `ToolCallError` if they are invalid."""

    @abstractmethod
    def execute_call(self, workspace: Workspace, arguments: ToolArguments, call_tool: ToolCaller) -> ToolResult: ...

    def authorize_call(self, workspace: Workspace, request_id: str, arguments: ToolArguments) -> None:  # noqa: B027
        """Reject the call or request the user's approval, before it starts."""

    def parse_arguments(self, arguments_json: str) -> ToolArguments:
        try:
            arguments = json.loads(arguments_json)
            json.dumps(arguments, ensure_ascii=False).encode()  # rejects lone surrogates, which JSON can encode
        except (ValueError, RecursionError) as error:
            raise ToolCallError(f"The arguments are not valid JSON, and may have been cut off: {error}") from None
        if not isinstance(arguments, dict):
            raise ToolCallError("The arguments must be a JSON object.")
        return self.validate_arguments(arguments)


class FunctionTool(Tool):
    """A tool whose schema comes from a function's signature, and whose description comes from its docstring."""

    def __init__(
        self,
        name: str,
        function: Callable[..., ToolResult],  # takes the workspace, then the model's arguments
        can_write: bool = False,
        is_interruptible: bool = False,
        authorize: Callable[[Workspace, str, ToolArguments], None] | None = None,
    ) -> None:
        self._function, self._authorize = function, authorize
        self.name, self.description = name, " ".join((function.__doc__ or "").split())
        self.can_write, self.is_interruptible = can_write, is_interruptible

    @cached_property
    def schema(self) -> dict[str, Any]:
        return _build_object_schema(self._fields)

    def validate_arguments(self, arguments: ToolArguments) -> ToolArguments:
        # Models write null for an argument that they mean to omit.
        non_null_arguments = {name: value for name, value in arguments.items() if value is not None}
        try:
            return dict(self._arguments_model.model_validate(non_null_arguments))
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
            raise ToolCallError(f"{problems}. {self.name} takes: {', '.join(self._fields)}.") from None

    def authorize_call(self, workspace: Workspace, request_id: str, arguments: ToolArguments) -> None:
        if self._authorize:
            self._authorize(workspace, request_id, arguments)

    def execute_call(self, workspace: Workspace, arguments: ToolArguments, call_tool: ToolCaller) -> ToolResult:
        return self._function(workspace, **arguments)

    @cached_property
    def _fields(self) -> dict[str, FieldInfo]:
        parameters = list(inspect.signature(self._function).parameters.values())[1:]
        defaults = {item.name: item.default for item in parameters if item.default is not item.empty}
        build_field = FieldInfo.from_annotated_attribute  # a default of `...` marks a required field
        return {item.name: build_field(item.annotation, defaults.get(item.name, ...)) for item in parameters}

    @cached_property
    def _arguments_model(self) -> type[BaseModel]:
        fields: dict[str, Any] = {name: (item.annotation, item) for name, item in self._fields.items()}
        return create_model(self.name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)


def _build_object_schema(fields: dict[str, FieldInfo]) -> dict[str, Any]:
    """Build a schema without references, which small servers do not resolve, and without titles or empty defaults."""
    required = [name for name, item in fields.items() if item.is_required()]
    properties = {name: _build_field_schema(item) for name, item in fields.items()}
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _build_field_schema(field_info: FieldInfo) -> dict[str, Any]:
    base_type, type_args = get_origin(field_info.annotation) or field_info.annotation, get_args(field_info.annotation)
    if base_type in (Union, UnionType):  # `X | None`
        schema = _build_field_schema(FieldInfo.from_annotation(type_args[0]))
    elif base_type is Literal:
        schema = {"type": JSON_TYPES[type(type_args[0])], "enum": list(type_args)}
    elif base_type is list:
        schema = {"type": "array", "items": _build_field_schema(FieldInfo.from_annotation(type_args[0]))}
    elif isinstance(base_type, type) and issubclass(base_type, BaseModel):
        schema = _build_object_schema(base_type.model_fields)
    else:
        schema = {} if base_type is Any else {"type": JSON_TYPES[base_type]}
    for constraint, (name, key) in product(field_info.metadata, SCHEMA_KEY_BY_CONSTRAINT.items()):
        if hasattr(constraint, name):
            schema[key.format("Items" if base_type is list else "Length")] = getattr(constraint, name)
    default = None if field_info.is_required() else field_info.default
    annotations = {"description": field_info.description, "default": default}
    return schema | {key: value for key, value in annotations.items() if value and not field_info.default_factory}
