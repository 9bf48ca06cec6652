"""The schema of triggers."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import model_validator

from cleveragents.core.constants import HookEvent
from cleveragents.core.yaml_files import define_field
from cleveragents.definitions.schemas.base import Definition, DefinitionReference


class Trigger(Definition):
    """A git event or file change that starts a plan."""

    on: Literal[HookEvent, "change"] = define_field("The name of a git hook, or `change` for `watch`.")
    branches: list[str] = define_field("Globs that the branch must match. Default: any branch.", [])
    paths: list[str] = define_field("Globs, one of which a changed file must match. Default: any change.", [])
    action: str = define_field("The action to use.", "")
    args: dict[str, Any] = define_field("Arguments. Templates get `commit`, `range`, `files`, `branch`, `event`.", {})
    gate: bool = define_field("pre-commit, pre-push: whether git waits for the verdict.", True)
    plan_files: bool = define_field("Instead of an action, start each queued plan file in the commit.", False)

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if bool(self.action) == self.plan_files or (self.plan_files and (self.args or not self.on.startswith("post-"))):
            raise ValueError("needs an `action`, or else `plan_files: true` on a post- hook")
        if "gate" in self.model_fields_set and not self.on.startswith("pre-"):
            raise ValueError("only pre-commit and pre-push can be a gate")
        return self

    def iter_references(self) -> Iterator[DefinitionReference]:
        yield from self._build_references("action", [self.action])
