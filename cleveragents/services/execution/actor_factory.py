"""Creating actors from their names and definitions."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import cast

from cleveragents.agent.context import Actor, AgentContext
from cleveragents.agent.conversation import ActorPersona, Conversation
from cleveragents.agent.loop import ModelAgent
from cleveragents.agent.prompts import TaskSpec
from cleveragents.agent.tool_executor import ToolExecutor
from cleveragents.core import redaction
from cleveragents.core.config import Config
from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand
from cleveragents.definitions import schemas, templates
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.plans.plan import Plan
from cleveragents.providers.factory import (
    NamedProvider,
    ProviderSettings,
    create_provider,
    find_api_key,
    get_provider_names,
    select_model,
)
from cleveragents.providers.protocol import Provider
from cleveragents.services.plan_context import PlanContext, load_plan_config
from cleveragents.tools import tool_registry
from cleveragents.tools.builtin import reporting
from cleveragents.tools.tool import Tool
from cleveragents.tools.tool_registry import ResolvedTool, get_tool_registry
from cleveragents.tools.workspace import Workspace
lazy from cleveragents.agent.actors.graph import GraphActor
lazy from cleveragents.agent.actors.scripted import ExternalActor, FixedStepsActor

USER_ACTOR = "person"  # the actor of a tool call that the user typed


def build_provider_settings(config: Config) -> ProviderSettings:
    named_providers = {}
    for name, values in config.providers.items():
        if not values["base_url"]:
            hint = f"Set providers.{name}.base_url."
            raise Error("bad_config", f"providers.{name} has no base_url.", hint, EXIT_USAGE)
        named_providers[name] = NamedProvider(**values)
    settings = {key: value for key, value in config.get_section("provider").items() if key != "model"}
    return ProviderSettings(**settings, named_providers=named_providers)


def is_model_name(name: str, config: Config) -> bool:
    return "/" in name and name.partition("/")[0] in get_provider_names(build_provider_settings(config))


def get_actor_definition(name: str, definitions: PinnedDefinitions, config: Config) -> schemas.Actor:
    """Return the definition of the actor `name`, or a default definition if `name` is a model."""
    if is_model_name(name, config):
        return schemas.Actor.model_construct(name="model", model=name)
    return cast(schemas.Actor, definitions.get_definition("actor", name))


def resolve_model(definition: schemas.Actor, config: Config) -> str:
    """Return the model of `definition`. Raise if it has neither an API key nor a server."""
    name, provider = definition.model, definition.provider
    if name and provider and not name.startswith(f"{provider.lower()}/"):
        name = f"{provider.lower()}/{name}"
    return select_model(name or config["provider.model"], build_provider_settings(config))


def register_api_key(plan: Plan) -> None:
    """Load the plan's API key so that it is redacted. A key from a command is unknown until that command has run."""
    with suppress(Error):
        config, name = load_plan_config(plan), plan.record.execution_actor
        select_model(name if is_model_name(name, config) else config["provider.model"], build_provider_settings(config))


def create_actor(
    plan_context: PlanContext, name: str | None, agent_context: AgentContext, view: str = "executor"
) -> Actor:
    """Create the actor or model `name`. None selects the default model."""
    config, task, workspace = plan_context.config, agent_context.task, agent_context.workspace
    if name == USER_ACTOR:
        hint = t"Give it one with {PlanCommand('execute', '--model P/M')}, or cancel it and run the tool again."
        raise Error("no_actor", "This plan was a single tool call, and has no actor to resume it.", hint, EXIT_USAGE)
    if name:
        name = str(plan_context.expand_variables(name))
    else:
        name = select_model(config["provider.model"], build_provider_settings(config))
    definition, record = get_actor_definition(name, plan_context.definitions, config), plan_context.plan.record
    if definition.type != "llm":
        tool_keys = {tool_registry.get_tool_key(tool) for kind, tool in definition.iter_references() if kind == "tool"}
        if withheld := tool_keys.intersection(record.withheld_tools):
            message = f"{name} calls {min(withheld)}, which is bound to a resource that this plan is not on."
            raise Error("withheld_tool", message, "Start the plan on a project that links that resource.", EXIT_USAGE)
        return _create_scripted_actor(plan_context, ToolExecutor(agent_context, name), definition)
    if task.prompt_name == "verdict":
        harness_tools = [reporting.VERDICT_TOOL]
    else:
        harness_tools = [tool for tool in reporting.TOOLS if not task.prompt_name or tool.name != "submit_strategy"]
    persona = build_persona(name, definition, config, task, view)
    provider_factory = create_provider_factory(definition, config)
    offers = list_tool_offers(definition, workspace, harness_tools, record.tools)
    if workspace.is_read_only:  # the tool list is fixed for a conversation, so Strategize keeps the writing tools
        offers = [offer for offer in offers if not offer.tool.can_write]
    tools = tool_registry.index_tools_by_name(offer for offer in offers if offer.key not in record.withheld_tools)
    return ModelAgent(Conversation(provider_factory, ToolExecutor(agent_context, name, tools), config, persona))


def _create_scripted_actor(context: PlanContext, tool_executor: ToolExecutor, definition: schemas.Actor) -> Actor:
    if definition.type == "graph":
        return GraphActor(tool_executor, definition, partial(create_actor, context))
    return (FixedStepsActor if definition.type == "tool" else ExternalActor)(tool_executor, definition)


def build_persona(name: str, definition: schemas.Actor, config: Config, task: TaskSpec, view: str) -> ActorPersona:
    try:
        instructions = templates.render_text(definition.system_prompt, {"goal": task.goal, **task.arguments})
    except ValueError as error:
        message = f"The system_prompt of {name}: {error}"
        raise Error("bad_definition", message, "Correct the template.", EXIT_USAGE) from None
    persona_name = "" if is_model_name(name, config) else name
    return ActorPersona(persona_name, instructions.strip(), definition.context_view or view, definition.context)


def create_provider_factory(definition: schemas.Actor, config: Config) -> Callable[[], Provider]:
    with suppress(Error):  # the API key must be registered before a resumed call's output is stored
        resolve_model(definition, config)

    def build_provider() -> Provider:
        model, settings = resolve_model(definition, config), build_provider_settings(config)
        if key := find_api_key(model.partition("/")[0], settings):
            redaction.register_secret("API_KEY", key)
        return create_provider(model, settings, definition.temperature)

    return build_provider


def list_tool_offers(
    definition: schemas.Actor, workspace: Workspace, harness_tools: Iterable[Tool], resource_tools: Iterable[str] = ()
) -> list[ResolvedTool]:
    """Return a model's tools: those of `definition`, `harness_tools`, those of its skills, and `resource_tools`."""
    registry = get_tool_registry(workspace)
    if definition.tools is None:
        offers = [ResolvedTool(tool, tool.name, "") for tool in tool_registry.DEFAULT_TOOLS]
    else:
        offers = [registry.resolve_tool(reference, definition.skills) for reference in definition.tools]
    offers += [ResolvedTool(tool, tool.name, "") for tool in harness_tools]
    forge_skills = ["builtin/forge"] if workspace.allowances.forge_allowances else []
    offers += registry.list_skill_tools([*definition.skills, *forge_skills])
    return offers + [registry.resolve_tool(reference, definition.skills) for reference in resource_tools]
