"""The schemas of subplans, which an action defines or an agent requests."""

from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, Self

from pydantic import model_validator

from cleveragents.core.yaml_files import LenientModel, define_field
from cleveragents.definitions.schemas.base import JsonSchema, QueryExpression, Seconds

SubplanMode = Literal["dependency_ordered", "sequential", "parallel"]
SubplanMergeStrategy = Literal["git_three_way", "fail_on_conflict", "last_wins"]


class SubplanSpec(LenientModel):
    name: str = define_field("For `depends_on` and `input`. Default: partN.", "", pattern=r"^[\w-]*$", max_length=40)
    goal: str = define_field("The task to do.", "")
    actor: str | None = define_field("One of the plan's delegates. Default: the plan's own actor.", None)
    depends_on: list[str] = define_field("Subplans that must be merged first. It receives their results.", [])
    input: QueryExpression | None = define_field(
        "JMESPath over their envelopes, such as `NAME.result.output`, to pass instead.", None
    )
    input_schema: JsonSchema | None = define_field("A JSON Schema that the input must fit.", None)
    output_schema: JsonSchema | None = define_field("A JSON Schema for the `output` of its final report.", None)


class SubplanDefinition(SubplanSpec):
    """A subplan. In an action, `goal` and `args` support `{{ argument }}`."""

    action: str | None = define_field("An action to use instead of a goal. `input` must then yield arguments.", None)
    args: dict[str, Any] = define_field("The arguments for `action`.", {})
    checks: list[str] = define_field("Commands that must pass on the subplan's result.", [])

    @model_validator(mode="after")
    def _validate_task(self) -> Self:
        if bool(self.goal.strip()) == bool(self.action) or (self.args and not self.action):
            raise ValueError("a subplan needs a `goal`, or else an `action` with its `args`")
        return self


class SubplanBatch(LenientModel):
    plans: list[SubplanDefinition] = define_field("The subplans, in merge order.", min_length=1, max_length=50)
    mode: SubplanMode = define_field(
        "When subplans start: once their dependencies are merged, one at a time, or all at once.", "dependency_ordered"
    )
    merge: SubplanMergeStrategy = define_field(
        "How a conflict is resolved: by the agent, by the user, or in favor of the later subplan.", "git_three_way"
    )
    max_parallel: int = define_field("The maximum number of subplans that run concurrently.", 8, ge=1, le=16)
    retries: int = define_field("The number of retries for a subplan that fails.", 0, ge=0, le=5)
    fail_fast: bool = define_field("Whether a subplan that fails its last attempt cancels the others.", False)
    timeout: Seconds | None = define_field("The time limit for one attempt.", None)

    @model_validator(mode="after")
    def _validate_dependencies(self) -> Self:
        for number, subplan in enumerate(self.plans, 1):
            subplan.name = subplan.name or f"part{number}"
        names = [subplan.name for subplan in self.plans]
        for index, subplan in enumerate(self.plans):
            if subplan.name in names[:index]:
                raise ValueError(f"two subplans are named {subplan.name}")
            for name in subplan.depends_on:
                if name not in names:
                    raise ValueError(f"{subplan.name} depends on {name}, but there is no such subplan")
                if self.mode == "parallel" or (self.mode == "sequential" and name not in names[:index]):
                    raise ValueError(f"{subplan.name} depends on {name}, but {self.mode} mode does not run that first")
        try:
            TopologicalSorter({subplan.name: subplan.depends_on for subplan in self.plans}).prepare()
        except CycleError as error:
            raise ValueError(f"subplans depend on each other in a cycle: {' -> '.join(error.args[1])}") from None
        return self
