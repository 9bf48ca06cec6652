"""The schemas of actions and automation profiles."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, model_validator

from cleveragents.core.yaml_files import LenientModel, define_field
from cleveragents.definitions import validators
from cleveragents.definitions.rules import Allowance, ApprovalRules, Contract
from cleveragents.definitions.schemas.base import Definition, DefinitionReference, JsonSchema, TemplateText
from cleveragents.definitions.schemas.subplans import SubplanBatch

GateSetting = Annotated[Literal["ask", "auto"] | float, BeforeValidator(validators.validate_gate)]


class ActionArgument(LenientModel):
    name: str = define_field("The name to use in `--arg NAME=VALUE` and in templates.", pattern=r"^[A-Za-z_]\w*$")
    type: Literal["string", "integer", "float", "boolean", "list"] = define_field("The value's type.", "string")
    description: str = define_field("Help text, shown when the argument is missing.", "")
    required: bool = define_field("Whether the argument is required.", False)
    default: Any = define_field("The value to use if the argument is omitted.", None)
    choices: list[Any] = define_field("The allowed values.", [])

    @model_validator(mode="after")
    def _convert_default(self) -> Self:
        if self.default is not None and "${" not in str(self.default):
            self.default = validators.convert_argument(self.default, self.type, self.choices)
        return self


class Action(Definition):
    """A reusable task. The plan's goal is the `goal` argument if the action has one, and otherwise its description."""

    ROLES: ClassVar = ("strategy", "execution", "estimation", "review", "apply", "invariant", "escalation")
    TEXT_KEYS: ClassVar = ("description", "long_description", "definition_of_done", "invariants")
    lazy_keys = (*TEXT_KEYS, "arguments", "subplans", *(f"{role}_actor" for role in ROLES))

    long_description: TemplateText = define_field("The goal. Supports `{{ argument }}`.", "")
    definition_of_done: TemplateText = define_field("The completion criteria. Supports `{{ argument }}`.")
    arguments: list[ActionArgument] = define_field("The arguments that `--arg` accepts.", [])
    inputs_schema: JsonSchema | None = define_field("A JSON Schema for the object of all arguments.", None)
    outputs_schema: JsonSchema | None = define_field("A JSON Schema for the `output` of the final report.", None)
    invariants: list[str] = define_field("Rules that the result must satisfy.", [])
    validations: list[str] = define_field("The validations to run on the result.", [])
    contract: Contract | None = define_field("The tool calls that the agent must make.", None)
    allow: list[Allowance] | None = define_field("All allowed write operations. Default: file writes only.", None)
    ask: ApprovalRules | None = define_field("The calls and writes that need the user's approval.", None)
    automation_profile: str | None = define_field("The profile. Default: the `plan.automation_profile` setting.", None)
    read_only: bool = define_field("If true, the plan produces a report instead of a diff.", False)
    reusable: bool = define_field("If false, the action is archived after one plan has used it.", True)
    state: Literal["available", "archived"] = define_field("An archived action cannot be used.", "available")
    strategy_actor: str | None = define_field("An actor or `provider/model`. Default: the execution actor.", None)
    execution_actor: str | list[str] | None = define_field(
        "The actor for Execute. From a list, the one with the best past results. Default: the default model.", None
    )
    estimation_actor: str | None = define_field("The actor that estimates cost and time before Execute.", None)
    review_actor: str | None = define_field("The actor that reviews the diff against the definition of done.", None)
    invariant_actor: str | None = define_field("The actor that reviews the diff against each invariant.", None)
    apply_actor: str | None = define_field("The actor that resolves conflicts. Default: the execution actor.", None)
    escalation_actor: str | None = define_field("The actor that continues after the last repair round fails.", None)
    subplans: SubplanBatch | None = define_field("Plans that run first in Execute and merge into this plan.", None)
    delegates: list[str] = define_field("Other actors that subplans may use. Enables `spawn_subplans`.", [])

    @property
    def execution_candidates(self) -> list[str]:
        return [self.execution_actor] if isinstance(self.execution_actor, str) else self.execution_actor or []

    @model_validator(mode="after")
    def _validate_subplan_actors(self) -> Self:
        for subplan in self.subplans.plans if self.subplans and self.delegates else ():
            if subplan.actor and subplan.actor not in (*self.delegates, *self.execution_candidates):
                raise ValueError(f"the actor {subplan.actor} of the subplan {subplan.name} is not among the delegates")
        return self

    def iter_subplan_references(self) -> Iterator[DefinitionReference]:
        subplans = self.subplans.plans if self.subplans else []
        yield from self._build_references("actor", [*self.delegates, *(subplan.actor for subplan in subplans)])
        yield from self._build_references("action", (subplan.action for subplan in subplans))

    def iter_references(self) -> Iterator[DefinitionReference]:
        actors = [getattr(self, f"{role}_actor") for role in self.ROLES if role != "execution"]
        yield from self._build_references("actor", [*actors, *self.execution_candidates])
        yield from self.iter_subplan_references()
        yield from self._build_references("validation", self.validations)
        yield from self._build_references("automation-profile", [self.automation_profile])

    def iter_permissions(self) -> Iterator[str]:
        if self.automation_profile:
            yield from validators.iter_setting_permissions({"plan.automation_profile": self.automation_profile})
        for allowance in self.allow or ():
            yield from allowance.iter_permissions()


class AutomationProfile(Definition):
    """The setting of each gate: `ask`, `auto`, or the minimum confidence at which the plan continues without asking."""

    strategize: GateSetting = define_field("Before Strategize.", "auto")
    execute: GateSetting = define_field("Before Execute. Uses the lowest confidence of any strategy decision.", "auto")
    decisions: GateSetting = define_field("At each decision. Uses the confidence of that decision.", "auto")
    repairs: GateSetting = define_field("Before each repair round. Uses the confidence of the verdicts.", "auto")
    subplans: GateSetting = define_field("Before subplans start. Uses the confidence that the agent reports.", "auto")
    apply: GateSetting = define_field("When the plan is complete. Uses the confidence of the verdicts.", "ask")
    ask: ApprovalRules | None = define_field("The calls and writes that need the user's approval.", None)

    def iter_permissions(self) -> Iterator[str]:
        if self.apply != "ask":
            yield "applies plans automatically"
