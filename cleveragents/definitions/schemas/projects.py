"""The schemas of resources, projects and invariants."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from cleveragents.core.yaml_files import LenientModel, define_field
from cleveragents.definitions import validators
from cleveragents.definitions.schemas.base import Definition, DefinitionReference

Settings = Annotated[dict[str, Any], AfterValidator(validators.validate_settings)]


def _allow_name_shorthand(model: type[LenientModel]) -> BeforeValidator:
    return BeforeValidator(lambda item: {"name": item} if isinstance(item, str) else item, model | str)


class ResourceType(Definition):
    """A type of directory, identified by the files that it contains."""

    markers: list[str] = define_field("File names or globs. Each subdirectory that contains one is discovered.", [])


class ValidationLink(LenientModel):
    name: str = define_field("The name of the validation.")
    project: str | None = define_field("If set, the validation runs only for plans on this project.", None)


class Resource(Definition):
    """A repo, directory or file."""

    type: str = define_field("The resource type.", "folder")
    path: str = define_field("The path, relative to the repo root. It may point to another repo.")
    contains: list[str] = define_field("Resources that it contains, in addition to those below its path.", [])
    references_: list[str] = define_field("Resources that it uses.", [], alias="references")
    derived_from: list[str] = define_field("Resources that it is generated from.", [])
    validations: list[Annotated[ValidationLink, _allow_name_shorthand(ValidationLink)]] = define_field(
        "Validations to run in its directory when a plan changes the resource or one of its dependencies.", []
    )
    tools: list[str] = define_field("Tools that are available only to plans on this resource.", [])

    @property
    def depends_on(self) -> list[str]:
        return [*self.contains, *self.references_, *self.derived_from]

    def iter_references(self) -> Iterator[DefinitionReference]:
        yield "resource-type", self.type
        yield from self._build_references("resource", self.depends_on)
        yield from self._build_references("validation", (item.name for item in self.validations))
        yield from self._build_references("project", (item.project for item in self.validations))
        yield from self._build_references("tool", self.tools)

    def iter_permissions(self) -> Iterator[str]:
        if self.path.startswith(("/", "~")) or ".." in self.path.split("/"):
            yield f"accesses a path outside the repo: {self.path}"


class ResourceLink(LenientModel):
    name: str = define_field("The name of the resource.")
    read_only: bool = define_field("If true, plans may not change the resource.", False)


class Project(Definition):
    """The resources that a plan works on, with their rules."""

    lazy_keys = ("invariants",)

    resources: list[Annotated[ResourceLink, _allow_name_shorthand(ResourceLink)]] = define_field(
        "The resources that a plan may write to. Default: the whole repo.", []
    )
    invariants: list[str] = define_field("Rules that the result of each plan must satisfy.", [])
    validations: list[str] = define_field("The validations to run for each plan.", [])
    config: Settings = define_field("Settings for the project's plans, as in config.toml.", {})

    def iter_references(self) -> Iterator[DefinitionReference]:
        yield from self._build_references("resource", (link.name for link in self.resources))
        yield from self._build_references("validation", self.validations)

    def iter_permissions(self) -> Iterator[str]:
        yield from validators.iter_setting_permissions(self.config)


class Invariant(Definition):
    """A rule in natural language. It is global unless it names a project or an action."""

    lazy_keys = ("text",)

    text: str = define_field("The rule.", min_length=1)
    project: str | None = define_field("The project that the rule applies to.", None)
    action: str | None = define_field("The action that the rule applies to.", None)
    non_overridable: bool = define_field("If true, the rule is global and no narrower rule can override it.", False)

    @model_validator(mode="after")
    def _validate_scope(self) -> Self:
        if sum(map(bool, (self.project, self.action, self.non_overridable))) > 1:
            raise ValueError("give at most one of project, action and non_overridable")
        return self

    def iter_references(self) -> Iterator[DefinitionReference]:
        yield from self._build_references("project", [self.project])
        yield from self._build_references("action", [self.action])
