"""The interface between the agent and a provider. Messages are plain JSON, so the journal stores them unchanged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, Protocol, TypedDict


class Image(TypedDict):
    media_type: str
    data: str  # base64


class ToolCall(TypedDict):
    id: str  # never empty, and unique in its conversation
    name: str
    arguments: str  # as the model generated it, so possibly invalid JSON
    cut_off: NotRequired[bool]  # the reply ended before the arguments did


class Message(TypedDict):
    role: Literal["user", "assistant", "tool"]
    text: str
    images: NotRequired[list[Image]]  # user, tool
    calls: NotRequired[list[ToolCall]]  # assistant
    native: NotRequired[Any]  # assistant: the reply in the provider's native format, to be sent back unchanged
    call_id: NotRequired[str]  # tool
    failed: NotRequired[bool]  # tool


class ToolSpec(TypedDict):
    name: str
    description: str
    parameters: dict[str, Any]  # JSON Schema


@dataclass(frozen=True)
class ModelReply:
    message: Message
    input_tokens: int  # the whole prompt, cached or not
    output_tokens: int
    cost_usd: float | None  # None for a model with no known price


class ContextOverflowError(Exception):
    """The conversation exceeds the model's context window."""

    def __init__(self, context_window: int | None = None) -> None:
        self.context_window = context_window  # in tokens, if the server reported it


class Provider(Protocol):
    """One conversation with one model. The `messages` of each call extend those of the previous call."""

    @property
    def identity(self) -> str:
        """The model, protocol and endpoint. `native` content is sent back only to the same identity."""

    @property
    def context_window(self) -> int | None:
        """The maximum number of input tokens, if known."""

    def generate_reply(
        self,
        system: str,
        tools: Sequence[ToolSpec],
        messages: Sequence[Message],
        *,
        on_text: Callable[[str], None],
        on_retry: Callable[[str, float], None],
    ) -> ModelReply:
        """Stream one reply. `on_retry` gets a reason and a delay in seconds. Raise ContextOverflowError or Error."""
