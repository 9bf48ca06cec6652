"""Tools that definitions describe. Arguments reach them as data, never as shell text."""

import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cleveragents.core import files
from cleveragents.definitions import templates, validators
from cleveragents.definitions.schemas import ProgramSpec, ToolDefinition
from cleveragents.sandbox.layout import CommandResult
from cleveragents.tools.custom.quoting import substitute_placeholders
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.tool import Tool, ToolArguments, ToolCaller
from cleveragents.tools.workspace import Workspace

DEFAULT_TIMEOUT_SECONDS = 300
MAX_OUTPUT_BYTES = 4 * 2**20
MAX_ARGUMENT_BYTES = 100_000  # Linux limits one argument to 128 KiB
ToolLookup = Callable[[str], Tool]


class JsonSchemaTool(Tool):
    input_schema: dict[str, Any]

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object", "properties": {}, **_add_array_items(self.input_schema)}

    def validate_arguments(self, arguments: ToolArguments) -> ToolArguments:
        properties = self.input_schema.get("properties", {})
        defaults = {name: schema.get("default") for name, schema in properties.items() if isinstance(schema, dict)}
        defaults = {name: value for name, value in defaults.items() if value is not None}
        if problems := validators.format_schema_errors(self.input_schema, defaults | arguments):
            raise ToolCallError(f"The arguments do not fit the tool's schema: {problems}")
        return defaults | arguments


class CustomTool(JsonSchemaTool):
    def __init__(
        self, definition: ToolDefinition, get_tool: ToolLookup, cwd: str = "", timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> None:
        self.definition, self._get_tool, self._cwd, self._timeout = definition, get_tool, cwd, timeout
        self.name, self.description = definition.name.rpartition("/")[2], definition.description or definition.name
        self.input_schema, self.can_write = definition.input_schema, not definition.read_only
        self.is_composite = bool(definition.steps)
        self.is_interruptible, self.is_repeatable = not definition.steps, not definition.network
        self.last_process_result: CommandResult | None = None

    def authorize_call(self, workspace: Workspace, request_id: str, arguments: ToolArguments) -> None:
        if not self.is_composite:
            workspace.authorize_command(request_id, f"{self.name}: {self.definition.command or self.definition.code}")

    def execute_call(self, workspace: Workspace, arguments: ToolArguments, call_tool: ToolCaller) -> ToolResult:
        result = self._run_steps(arguments, call_tool) if self.is_composite else self._run_program(workspace, arguments)
        schema = self.definition.output_schema
        if schema and not result.is_error and (problems := validators.format_schema_errors(schema, result.output)):
            message = f"The tool's output does not fit its schema: {problems}"
            return ToolResult(message, result.commit_subject, is_error=True)
        return result

    def _run_steps(self, arguments: ToolArguments, call_tool: ToolCaller) -> ToolResult:
        outputs: list[Any] = []
        for number, step in enumerate(self.definition.steps, 1):
            tool = self._get_tool(step.tool)
            if tool.can_write and not self.can_write:
                raise ToolCallError(f"{self.name} is read-only, but its step {number} ({step.tool}) writes.")
            result = call_tool(tool, render_arguments(step.args, {"steps": outputs, **arguments}))
            if result.is_error:
                return ToolResult(f"Step {number} ({step.tool}) failed: {result.text}", is_error=True)
            outputs.append(result.output)
        return ToolResult(result.text, value=result.value)

    def _run_program(self, workspace: Workspace, arguments: ToolArguments) -> ToolResult:
        definition, timeout = self.definition, self.definition.timeout or self._timeout
        defaults = dict.fromkeys(self.input_schema.get("properties", ()), "")
        self.last_process_result, stdout = run_program(
            workspace, definition, arguments, defaults, timeout, self._cwd, definition.read_only, definition.code
        )
        return create_tool_result(self.last_process_result, stdout, f"Call {self.name}")


def render_arguments(args: ToolArguments, variables: Mapping[str, Any]) -> ToolArguments:
    try:
        return dict(templates.render_value(args, variables))
    except ValueError as error:
        raise ToolCallError(str(error)) from None


def create_tool_result(process_result: CommandResult, stdout: str, subject: str) -> ToolResult:
    try:
        value = json.loads(stdout)
    except ValueError, RecursionError:
        value = None
    if process_result.exit_code == 0:
        return ToolResult(stdout.rstrip("\n") or process_result.output.strip(), subject, value=value)
    status = "[Timed out.]" if process_result.timed_out else f"[Exit code {process_result.exit_code}]"
    text = "\n".join(filter(None, [stdout.strip(), process_result.output.strip(), status]))
    return ToolResult(text, subject, is_error=True, value=value)


def run_program(
    workspace: Workspace,
    program: ProgramSpec,
    arguments: ToolArguments,
    defaults: ToolArguments,
    timeout: float,
    cwd: str = "",
    read_only: bool = False,
    code: str | None = None,
    stdin: str | None = None,
) -> tuple[CommandResult, str]:
    """Run `program` in the sandbox. Return its result, which includes standard error, and its standard output."""
    variables = defaults | arguments
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in variables.items()}
    texts = {name: text for name, text in texts.items() if re.fullmatch(r"\w+", name, re.ASCII)}
    env = {f"ARG_{name.upper()}": text for name, text in texts.items() if _is_valid_argument(text)}
    workspace.prepare_sandbox()
    temp_dir = Path(tempfile.mkdtemp(dir=workspace.worktree.layout.temp))
    try:
        (temp_dir / "input").write_text(json.dumps(arguments) if stdin is None else stdin, encoding="utf-8")
        # Set inside the sandbox: PATH or LD_PRELOAD must not reach its launcher, which is not confined.
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in program.env.items())
        (temp_dir / "env").write_text(exports, encoding="utf-8")
        if code:
            (temp_dir / "tool.py").write_text(code, encoding="utf-8")
            shutil.copyfile(files.TEMPLATES_DIR / "run_tool.py", temp_dir / "run_tool.py")
            line = shlex.join(["python3", str(temp_dir / "run_tool.py"), str(temp_dir / "tool.py")])
        elif isinstance(program.command, list):
            line = shlex.join(_render_argument(template, variables) for template in program.command)
        else:
            line = substitute_placeholders(program.command or "", env)
        if not _is_valid_argument(line):
            raise ToolCallError("The arguments are too long for a command line, or have a NUL character.")
        # Open it before the program runs, which could replace it with a link to one of the user's files.
        with (temp_dir / "output").open("w+b") as output:
            directory = shlex.quote(str(temp_dir))
            script = f"exec <{directory}/input >{directory}/output; . {directory}/env\n{line}"
            process_result = workspace.run_command(script, timeout, cwd, program.network, env, read_only)
            skipped_bytes = max(0, os.fstat(output.fileno()).st_size - MAX_OUTPUT_BYTES)
            output.seek(skipped_bytes)
            stdout = output.read(MAX_OUTPUT_BYTES).decode(errors="replace")
            return process_result, f"[... cut ...]\n{stdout}" if skipped_bytes else stdout
    finally:
        shutil.rmtree(temp_dir, ignore_errors=True)


def _add_array_items(schema: Any) -> Any:
    """Return `schema` with `items` on every array, because OpenAI rejects a tool schema without it."""
    if isinstance(schema, list):
        return [_add_array_items(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    missing: dict[str, Any] = {"items": {}} if schema.get("type") == "array" else {}
    return missing | {key: _add_array_items(part) for key, part in schema.items()}


def _is_valid_argument(text: str) -> bool:
    return "\0" not in text and len(text.encode(errors="replace")) <= MAX_ARGUMENT_BYTES


def _render_argument(template: str, variables: ToolArguments) -> str:
    value = render_arguments({"word": template}, variables)["word"]
    return value if isinstance(value, str) else json.dumps(value)
