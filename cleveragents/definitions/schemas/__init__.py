"""The schema of each definition kind. The reference docs and JSON Schemas are generated from these models."""

from cleveragents.definitions.schemas.actions import Action, AutomationProfile
from cleveragents.definitions.schemas.actors import Actor, ContextConfig, GraphNode, GraphRoute
from cleveragents.definitions.schemas.base import Definition
from cleveragents.definitions.schemas.projects import Invariant, Project, Resource, ResourceType
from cleveragents.definitions.schemas.tools import McpServerSpec, ProgramSpec, Skill, ToolDefinition, Validation
from cleveragents.definitions.schemas.triggers import Trigger

__all__ = [
    "DEFINITION_KINDS", "Action", "Actor", "AutomationProfile", "ContextConfig", "Definition", "GraphNode",
    "GraphRoute", "McpServerSpec", "ProgramSpec", "ToolDefinition", "Trigger", "Validation",
]  # fmt: skip

DEFINITION_KINDS: dict[str, type[Definition]] = {
    "action": Action,
    "actor": Actor,
    "skill": Skill,
    "tool": ToolDefinition,
    "validation": Validation,
    "automation-profile": AutomationProfile,
    "resource-type": ResourceType,
    "resource": Resource,
    "project": Project,
    "invariant": Invariant,
    "trigger": Trigger,
}
