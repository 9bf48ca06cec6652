"""The schemas of tools, validations and skills."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cleveragents.core.yaml_files import LenientModel, define_field
from cleveragents.definitions import validators
from cleveragents.definitions.schemas.base import Definition, DefinitionReference, JsonSchema, QueryExpression, Seconds

CommandLine = Annotated[str | list[str], BeforeValidator(validators.validate_command)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
McpTransport = Literal["stdio", "http", "streamable-http", "streamable_http"]


class ToolStep(LenientModel):
    tool: str = define_field("The tool to call.")
    args: dict[str, Any] = define_field("The arguments. Strings support `{{ argument }}` and `{{ steps[0] }}`.", {})


class ProgramSpec(LenientModel):
    """The keys of any definition that runs a command."""

    command: CommandLine | None = define_field("A shell command or argv list. `{{ name }}` is passed as data.", None)
    timeout: Seconds | None = define_field("The time limit for the command.", None)
    env: dict[VariableName, str] = define_field("Environment variables for the command.", {})
    network: bool = define_field("Whether the command may use the network.", False)
    readable: list[str] = define_field("Directories outside the repo that it may read, such as its install path.", [])

    def iter_permissions(self) -> Iterator[str]:
        if self.network:
            yield f"uses the network: {self.command or 'its code'}"
        yield from (f"reads {directory}" for directory in self.readable)


class ToolDefinition(ProgramSpec, Definition):
    """A tool that a model can call: a command, Python code, or a sequence of other tools."""

    code: str | None = define_field("Python code that defines `run(params)`.", None)
    steps: list[ToolStep] = define_field("Other tools to call, in order.", [])
    input_schema: JsonSchema = define_field("A JSON Schema for the arguments.", {"type": "object"})
    output_schema: JsonSchema | None = define_field("A JSON Schema for the printed output or return value.", None)
    read_only: bool = define_field("If true, the tool cannot write files and is available in Strategize.", False)

    body_keys: ClassVar[tuple[str, ...]] = ("command", "code", "steps")

    @model_validator(mode="after")
    def _validate_body(self) -> Self:
        if sum(bool(getattr(self, key)) for key in self.body_keys) != 1:
            raise ValueError(f"needs exactly one of: {', '.join(self.body_keys)}")
        if self.input_schema.get("type", "object") != "object":
            raise ValueError("input_schema must describe an object")
        return self

    def iter_references(self) -> Iterator[DefinitionReference]:
        yield from self._build_references("tool", (step.tool for step in self.steps))


class Validation(ToolDefinition):
    """A tool that checks a code tree. Its result is its exit code or a `{passed, message, data}` object."""

    mode: Literal["required", "informational"] = define_field("A failure blocks only in `required` mode.", "required")
    weight: float = define_field("The weight of the result in the plan's confidence.", 1, ge=0, allow_inf_nan=False)
    wraps: str | None = define_field("A tool to call instead of a command.", None)
    args: dict[str, Any] = define_field("The arguments of the call.", {})
    transform: QueryExpression | None = define_field("JMESPath from the output to a result object or boolean.", None)

    body_keys = ("command", "code", "steps", "wraps")

    def iter_references(self) -> Iterator[DefinitionReference]:
        yield from super().iter_references()
        yield from self._build_references("tool", [self.wraps])


class ToolFilter(LenientModel):
    include: list[str] = define_field("Names or globs of the tools to include. Default: all.", [])
    exclude: list[str] = define_field("Names or globs of the tools to exclude.", [])


def _expand_list(value: Any) -> Any:
    return {"include": value} if isinstance(value, list) else value


ToolFilterOrList = Annotated[ToolFilter, BeforeValidator(_expand_list, json_schema_input_type=ToolFilter | list[str])]


class McpServerSpec(LenientModel):
    name: str = define_field("The name in messages, and the prefix for conflicting tool names.", pattern=r"^[\w.-]+$")
    transport: McpTransport | None = define_field("The transport. Default: inferred from `command` or `url`.", None)
    command: str | None = define_field("The program, for stdio. It starts in the plan's worktree.", None)
    args: list[str] = define_field("The arguments for `command`.", [])
    env: dict[str, str] = define_field("Environment variables, in addition to basic ones such as PATH and HOME.", {})
    url: str | None = define_field("The endpoint, for streamable HTTP.", None)
    headers: dict[str, str] = define_field("HTTP headers to send with each request.", {})
    tool_filter: ToolFilterOrList | None = define_field("The tools to expose. A list is short for `include`.", None)
    timeout: Seconds = define_field("The time limit for startup and for each call.", 60)

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        has_command = bool(self.command)
        if has_command == bool(self.url) or (self.transport and (self.transport == "stdio") != has_command):
            raise ValueError("needs `command` for stdio, or `url` for streamable HTTP")
        return self

    def find_scripts(self, checkout: Path) -> dict[str, Path]:
        """Return the path of each word of the command line that names a script in `checkout`."""
        extensions = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")
        words = (word for word in (self.command or "", *self.args) if "/" in word or word.endswith(extensions))
        return {word: checkout / word for word in words if not os.path.isabs(word) and os.path.isfile(checkout / word)}


class Skill(Definition):
    """A set of tools and instructions for actors."""

    tools: list[str] = define_field("The names of the tools to include.", [])
    inline_tools: list[ToolDefinition] = define_field("Tools that are defined in this file.", [])
    includes: list[str] = define_field("Other skills to include.", [])
    mcp_servers: list[McpServerSpec] = define_field("MCP servers whose tools to include.", [])
    agent_skill_folders: list[str] = define_field("Directories that have a `SKILL.md`, or their parents.", [])

    def iter_references(self) -> Iterator[DefinitionReference]:
        yield from self._build_references("tool", self.tools)
        yield from self._build_references("skill", self.includes)
        inline_names = {name for tool in self.inline_tools for name in (tool.name, tool.name.rpartition("/")[2])}
        for tool in self.inline_tools:
            yield from ((kind, name) for kind, name in tool.iter_references() if name not in inline_names)

    def iter_permissions(self) -> Iterator[str]:
        for tool in self.inline_tools:
            yield from tool.iter_permissions()
        for server in self.mcp_servers:
            words = [*(f"{name}={value}" for name, value in server.env.items()), server.command or "", *server.args]
            yield f"connects to {server.url}" if server.url else f"runs unconfined: {' '.join(words)}"
