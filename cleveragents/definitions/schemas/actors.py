"""The schemas of actors and their graphs."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from cleveragents.core.yaml_files import LenientModel, define_field
from cleveragents.definitions import validators
from cleveragents.definitions.schemas.base import Definition, DefinitionReference, QueryExpression, TemplateText
from cleveragents.definitions.schemas.tools import ProgramSpec, ToolStep

ContextView = Literal["strategist", "executor", "reviewer", "full"]


class MemoryConfig(LenientModel):
    enabled: bool = define_field("Whether a chat or `actor run` retains earlier messages.", True)
    max_messages: int = define_field("The maximum number of messages to retain.", 20, ge=0)
    max_tokens: int = define_field("The maximum number of tokens to retain.", 4000, ge=0)

    def count_excess_messages(self, texts: Sequence[str]) -> int:
        """Return how many of the oldest messages in `texts` exceed the limits, at about 3 characters per token."""
        newest_texts = texts[::-1][: self.max_messages] if self.enabled else []
        return len(texts) - sum(size <= 3 * self.max_tokens for size in accumulate(map(len, newest_texts)))


class ContextConfig(LenientModel):
    include_files: list[str] = define_field("Files or globs to include in the first prompt.", [])
    include_dirs: list[str] = define_field("Directories whose files to include in the first prompt.", [])
    max_context_tokens: int = define_field("The token limit for the included files.", 8000, ge=0)


class NodeConfig(LenientModel):
    actor: str | None = define_field("agent, subgraph: the actor to run. Default for agent: the default model.", None)
    prompt: TemplateText = define_field("agent, subgraph: the task. Default: the goal. Supports `{{ nodes.ID }}`.", "")
    read_only: bool = define_field("agent, subgraph: if true, the node cannot write and may run concurrently.", False)
    tool: str | None = define_field("tool: the tool to call.", None)
    args: dict[str, Any] = define_field("tool: the arguments of the call.", {})
    condition: QueryExpression | None = define_field("conditional: JMESPath whose result is the node's output.", None)


class GraphNode(LenientModel):
    KEYS_BY_TYPE: ClassVar = {
        "agent": {"actor", "prompt", "read_only"},
        "subgraph": {"actor", "prompt", "read_only"},
        "tool": {"tool", "args"},
        "conditional": {"condition"},
    }

    id: str = define_field("The name of the node in edges and conditions.", pattern=r"^[\w-]+$")
    type: Literal["agent", "tool", "conditional", "subgraph"] = define_field("The node type.")
    config: NodeConfig = Field(default_factory=NodeConfig, description="The settings for the node type.")

    @model_validator(mode="after")
    def _validate_config(self) -> Self:
        required_key = {"tool": "tool", "subgraph": "actor"}.get(self.type)
        if required_key and not getattr(self.config, required_key):
            raise ValueError(f"a {self.type} node needs config.{required_key}")
        if unexpected_keys := self.config.model_fields_set - self.KEYS_BY_TYPE[self.type]:
            raise ValueError(f"a {self.type} node has no config.{min(unexpected_keys)}")
        return self


class GraphEdge(LenientModel):
    source: str = define_field("The id of the source node.")
    target: str = define_field("The id of the target node.")
    condition: QueryExpression | None = define_field("JMESPath over node outputs, by id, that must be true.", None)


class GraphRoute(LenientModel):
    entry_node: str = define_field("The id of the first node to run.")
    exit_nodes: list[str] = define_field("One of these nodes must be reached. Its output is the result.", [])
    nodes: list[GraphNode] = define_field("The nodes.", min_length=1, max_length=200)
    edges: list[GraphEdge] = define_field("The edges. They may not form a cycle.", [])

    @model_validator(mode="after")
    def _validate_graph(self) -> Self:
        edges = [(edge.source, edge.target) for edge in self.edges]
        validators.validate_graph([node.id for node in self.nodes], edges, self.entry_node, self.exit_nodes)
        return self


class Actor(ProgramSpec, Definition):
    """The executor of a plan's work: a model, a fixed sequence of steps, a graph, or an external agent's command."""

    MODEL_KEYS: ClassVar = {"model", "provider", "system_prompt", "temperature"}
    KEYS_BY_TYPE: ClassVar = {
        "llm": {*MODEL_KEYS, "tools", "skills", "context_view", "memory", "context"},
        "tool": {"steps", "skills"},
        "graph": {"route", "skills"},
        "external": set(ProgramSpec.__annotations__),
    }

    type: Literal["llm", "tool", "graph", "external"] = define_field("Determines which other keys apply.", "llm")
    model: str | None = define_field("llm: `provider/model`, or only the model name. Default: the default model.", None)
    provider: str | None = define_field("llm: the provider, if `model` does not include it.", None)
    system_prompt: TemplateText = define_field("llm: added to the built-in prompt. Supports `{{ argument }}`.", "")
    temperature: float | None = define_field("llm: the sampling temperature.", None, ge=0, le=2)
    tools: list[str] | None = define_field("llm: the available tools. Default: built-in file and command tools.", None)
    skills: list[str] = define_field("llm, tool, graph: skills that add tools.", [])
    context_view: ContextView | None = define_field("llm: which parts of the plan the prompt includes.", None)
    memory: MemoryConfig | None = define_field("llm: limits on the conversation history.", None)
    context: ContextConfig | None = define_field("llm: files to include in the prompt.", None)
    steps: list[ToolStep] = define_field("tool: the calls to make, in order.", [])
    route: GraphRoute | None = define_field("graph: the nodes and edges.", None)

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        required_key = {"tool": "steps", "graph": "route", "external": "command"}.get(self.type)
        if required_key and not getattr(self, required_key):
            raise ValueError(f"an actor of type {self.type} needs `{required_key}`")
        if unexpected_keys := self.model_fields_set - self.KEYS_BY_TYPE[self.type] - {"type", *Definition.model_fields}:
            raise ValueError(f"an actor of type {self.type} has no `{min(unexpected_keys)}`")
        lacks_provider = self.model and not self.provider and "/" not in self.model and "${" not in self.model
        if lacks_provider or (self.provider and not self.model):
            raise ValueError("give `model` as provider/model, or give both `provider` and `model`")
        return self

    def iter_references(self) -> Iterator[DefinitionReference]:
        nodes = self.route.nodes if self.route else []
        yield from self._build_references("skill", self.skills)
        yield from self._build_references("actor", (node.config.actor for node in nodes))
        yield from self._build_references("tool", [*(self.tools or ()), *(step.tool for step in self.steps)])
        yield from self._build_references("tool", (node.config.tool for node in nodes))
