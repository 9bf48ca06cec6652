"""The result of a tool call."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolResult:
    text: str
    commit_subject: str = ""  # for the commit, if the call changed files
    is_error: bool = False
    image: tuple[str, bytes] | None = None  # media type and content
    value: Any = None  # the output as JSON, if it has such a form
    data: dict[str, Any] = field(default_factory=dict)  # for the harness, which never reads the text

    @property
    def output(self) -> Any:
        return self.text if self.value is None else self.value
