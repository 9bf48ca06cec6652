"""MCP servers, through the official SDK. Its event loop runs in a thread, behind blocking calls."""

import base64
import json
import logging
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import httpx2
import mcp_types
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from cleveragents.core import redaction
from cleveragents.core.errors import Error
from cleveragents.definitions.schemas import McpServerSpec
from cleveragents.tools import images
from cleveragents.tools.custom.programs import JsonSchemaTool
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.tool import ToolArguments, ToolCaller
from cleveragents.tools.workspace import Workspace

MAX_PAGE_COUNT = 100
# A busy server does not notice that its parent was killed. This kills its process group when either process exits.
WATCHDOG_SCRIPT = """
(while kill -0 $PPID && kill -0 $$; do /bin/sleep 1; done; kill -s KILL -- -$$) </dev/null >/dev/null 2>&1 &
exec "$@"
"""

# The SDK logs tracebacks for errors that this module already reports.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class McpConnection:
    def __init__(self, spec: McpServerSpec, cwd: Path, checkout: Path) -> None:
        self.spec, self._cwd, self._checkout = spec, cwd, checkout
        self._exit_stack = ExitStack()
        self._client: Client | None = None
        for value in spec.headers.values():
            if value.lower().startswith(("bearer ", "token ", "basic ")):
                redaction.register_secret(f"{spec.name}-header".replace(".", "-"), value.partition(" ")[2])

    def list_tools(self) -> list[McpTool]:
        tools: list[mcp_types.Tool] = []
        cursor = None
        try:
            for _ in range(MAX_PAGE_COUNT):
                page = self.send_request(lambda client: partial(client.list_tools, cursor=cursor))
                tools += page.tools
                if not (cursor := page.next_cursor):
                    break
            else:
                raise ToolCallError(f"The MCP server {self.spec.name} lists its tools on over {MAX_PAGE_COUNT} pages.")
        except ToolCallError as error:
            raise Error("mcp_failed", str(error), "Check its entry in the skill, and that it is installed.") from None
        tool_filter = self.spec.tool_filter
        include, exclude = (tool_filter.include or ["*"], tool_filter.exclude) if tool_filter else (["*"], [])
        included = [tool for tool in tools if any(fnmatchcase(tool.name, glob) for glob in include)]
        return [McpTool(self, tool) for tool in included if not any(fnmatchcase(tool.name, glob) for glob in exclude)]

    def send_request(self, create_request: Callable[[Client], Callable[[], Any]]) -> Any:
        """Return the response. Stop a server that has exited or timed out, so that the next request restarts it."""
        try:
            client = self._client or self._start_client()
            return self._portal.call(self._call_with_timeout, create_request(client))
        except Exception as error:  # the SDK propagates any transport exception, often in groups
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]  # type: ignore[assignment]
            stderr = self._read_stderr_tail()
            is_timeout = isinstance(error, TimeoutError) or getattr(error, "code", 0) == mcp_types.REQUEST_TIMEOUT
            is_error_response = isinstance(error, MCPError) and error.code != mcp_types.CONNECTION_CLOSED
            if is_timeout or not is_error_response or not self._client:
                self.close()
            problem = f"failed: {error or type(error).__name__}"
            if is_timeout:
                problem = f"did not answer in {self.spec.timeout:g} s"
            details = f" stderr: {stderr}" if stderr else ""
            raise ToolCallError(f"The MCP server {self.spec.name} {problem}.{details}") from None

    def close(self) -> None:
        self._client = None
        with suppress(Exception):
            self._exit_stack.close()

    def _start_client(self) -> Client:
        self._stderr_file = self._exit_stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self._portal = self._exit_stack.enter_context(start_blocking_portal())
        # Pending requests must not keep the event loop alive.
        self._exit_stack.callback(self._portal.call, self._portal.stop, True)
        self._client = self._exit_stack.enter_context(self._portal.wrap_async_context_manager(self._connect_client()))
        return self._client

    @asynccontextmanager
    async def _connect_client(self) -> AsyncIterator[Client]:
        spec = self.spec
        async with AsyncExitStack() as stack:
            if spec.url:
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=spec.headers, timeout=spec.timeout))
                transport = streamable_http_client(spec.url, http_client=http)
            else:
                # The server is not confined, so its own code must come from the checkout, not from the agent's files.
                scripts = spec.find_scripts(self._checkout)
                argv = [str(scripts.get(argument, argument)) for argument in (spec.command or "", *spec.args)]
                env = ({"PYTHONSAFEPATH": "1"} if "-m" in argv else {}) | spec.env
                args = ["-c", WATCHDOG_SCRIPT, spec.name, *argv]
                parameters = StdioServerParameters(command="/bin/sh", args=args, env=env, cwd=self._cwd)
                transport = stdio_client(parameters, errlog=self._stderr_file)
            yield await stack.enter_async_context(Client(transport, read_timeout_seconds=spec.timeout))

    async def _call_with_timeout(self, request: Callable[[], Any]) -> Any:
        with anyio.fail_after(self.spec.timeout):
            return await request()

    def _read_stderr_tail(self) -> str:
        with suppress(AttributeError, ValueError):
            self._stderr_file.seek(0)
            return self._stderr_file.read()[-500:].strip()
        return ""


class McpTool(JsonSchemaTool):
    is_interruptible = True
    is_repeatable = False

    def __init__(self, server: McpConnection, tool: mcp_types.Tool) -> None:
        self.server, self._remote_name = server, tool.name
        self.name, self.description, self.input_schema = tool.name, tool.description or tool.name, tool.input_schema
        self.can_write = not (tool.annotations and tool.annotations.read_only_hint)

    def execute_call(self, workspace: Workspace, arguments: ToolArguments, call_tool: ToolCaller) -> ToolResult:
        workspace.expect_changes(read_only=not self.can_write)
        response = self.server.send_request(lambda client: partial(client.call_tool, self._remote_name, arguments))
        texts, image = [], None
        for block in response.content:
            if block.type == "image" and not image:
                data = base64.b64decode(block.data)
                if (media_type := images.detect_media_type(data)) and not images.get_rejection_reason(data):
                    image = media_type, data
            content = getattr(block, "resource", block)
            texts.append(getattr(content, "text", None) or f"[{block.type} {getattr(content, 'uri', '')}]")
        text = "\n".join(texts) or json.dumps(response.structured_content)
        return ToolResult(text, f"Call {self.name}", bool(response.is_error), image, response.structured_content)
