"""The agent of a chat session: a plan's agent with a chat prompt, read-only tools and a message history."""

from dataclasses import dataclass, field

from cleveragents.agent import prompts
from cleveragents.agent.context import AgentContext
from cleveragents.agent.conversation import Conversation
from cleveragents.agent.tool_executor import ToolExecutor
from cleveragents.core import redaction
from cleveragents.core.config import Config
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.definitions import schemas, trust
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionRegistry
from cleveragents.definitions.schemas.actors import MemoryConfig
from cleveragents.git.repo import Repo
from cleveragents.plans.local.options import PlanOptions
from cleveragents.providers.protocol import Message, ToolCall
from cleveragents.services.chat.changes import REQUEST_CHANGE
from cleveragents.services.chat.store import ChatSession
from cleveragents.services.chat.transcript import TranscriptMessage
from cleveragents.services.creation.pinning import assign_actors
from cleveragents.services.execution import actor_factory
from cleveragents.services.plan_context import configure_redaction
from cleveragents.tools import tool_registry
from cleveragents.tools.builtin import history
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.tool import Tool, ToolArguments


@dataclass(frozen=True)
class ChatActor:
    name: str
    definition: schemas.Actor
    definitions: PinnedDefinitions
    config: Config


def resolve_chat_actor(repo: Repo, actor_name: str | None, model: str | None = None) -> ChatActor:
    """Resolve `actor_name`, which may be a model's name, or `model`. With neither, use the default model."""
    config, definitions = Config(repo.root), PinnedDefinitions(DefinitionRegistry(repo))
    trust.require_trust(repo, trust.list_config_requests(config))
    configure_redaction(repo, config)
    roles = {"strategy_actor": None, "execution_actor": actor_name}
    name = assign_actors(definitions, config, roles, PlanOptions(model=model))["execution_actor"]
    assert name
    definition = actor_factory.get_actor_definition(name, definitions, config)
    if definition.type != "llm":
        message = f"{name} is an actor of type {definition.type}, and only one of type llm can chat."
        hint = f"Give it one prompt with `cleveragents actor run {name} PROMPT`."
        raise Error("bad_actor", message, hint, EXIT_USAGE)
    return ChatActor(name, definition, definitions, config)


def configure_session(
    chat: ChatSession, model: str | None = None, actor: str | None = None, checks: list[str] = []
) -> None:
    """Validate each non-empty argument, and replace the session's setting with it."""
    PlanOptions(checks=checks).build_checks()
    chat.update_settings(resolve_chat_actor(chat.repo, actor, model).name if model or actor else None, checks)


@dataclass
class ReadOnlyToolExecutor(ToolExecutor):
    write_tool_names: set[str] = field(default_factory=set)  # not offered, but a model may know them from its training

    def _validate_call(self, call: ToolCall, tool: Tool | None, request_id: str) -> tuple[Tool, ToolArguments]:
        if not tool and call["name"] in self.write_tool_names:
            raise ToolCallError(prompts.render_prompt("chat_refusal", tool=call["name"]))
        return super()._validate_call(call, tool, request_id)


@dataclass
class ChatConversation(Conversation):
    _restored_messages: list[Message] = field(default_factory=list)

    def render_task_status(self, full_goal: bool = False) -> str:
        """Render the current goal. Only a summary needs it: otherwise the user's message follows the first prompt."""
        return prompts.render_prompt("chat_standing", text=self.context.task.goal)

    def cancel_pending_calls(self) -> None:
        """Record the pending calls of a stopped reply as interrupted, so that they do not run unexpectedly."""
        while calls := self.state.pending_calls:
            self.state.started_calls[calls[0]["id"]] = self.context.workspace.code_tree
            self.tool_executor.execute_call(calls[0], REQUEST_CHANGE)  # any non-composite tool works here

    def restart_if_stale(self, messages: list[TranscriptMessage], memory: MemoryConfig | None) -> bool:
        """Restart the conversation from the text of `messages` if it cannot be resumed. Return whether it restarted."""
        start_event, previous = self.state.conversation_event, self.state.messages[1:]
        is_too_long = memory and memory.count_excess_messages([message["text"] for message in previous])
        is_same_persona = start_event and start_event["persona"] == self.persona.name
        if is_same_persona and not is_too_long and redaction.redact_data(previous) == previous:
            return False
        restored = [Message(role=item["role"], text=item["text"]) for item in messages if item["text"].strip()]
        excess_count = memory.count_excess_messages([message["text"] for message in restored]) if memory else 0
        self._restored_messages = restored[excess_count:]
        self.state.conversation_event = None
        return True

    @property
    def _system_prompt(self) -> str:
        return redaction.redact_text(prompts.render_prompt("chat", instructions=self.persona.instructions))

    def _start_conversation(
        self, messages: list[Message], instruction_directories: set[str], context_window: int | None
    ) -> None:
        restored, self._restored_messages = self._restored_messages, []
        super()._start_conversation([*messages, *restored], instruction_directories, context_window)


def create_conversation(actor: ChatActor, context: AgentContext) -> ChatConversation:
    name, definition, config = actor.name, actor.definition, actor.config
    harness_tools = [*history.TOOLS, REQUEST_CHANGE] if definition.tools is None else [REQUEST_CHANGE]
    offers = actor_factory.list_tool_offers(definition, context.workspace, harness_tools)
    read_only_tools = tool_registry.index_tools_by_name(offer for offer in offers if not offer.tool.can_write)
    executor = ReadOnlyToolExecutor(context, name, read_only_tools)
    all_tools = (*tool_registry.DEFAULT_TOOLS, *(offer.tool for offer in offers))
    executor.write_tool_names = {tool.name for tool in all_tools if tool.can_write}
    persona = actor_factory.build_persona(name, definition, config, context.task, "strategist")
    return ChatConversation(actor_factory.create_provider_factory(definition, config), executor, config, persona)
