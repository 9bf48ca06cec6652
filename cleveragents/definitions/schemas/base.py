"""The fields and value types that all definition kinds share."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator

from cleveragents.core.config import parse_seconds
from cleveragents.core.yaml_files import LenientModel, define_field
from cleveragents.definitions import validators

DefinitionReference = tuple[str, str]  # kind and name
JsonSchema = Annotated[dict[str, Any], AfterValidator(validators.validate_schema)]
QueryExpression = Annotated[str, AfterValidator(validators.validate_query)]
TemplateText = Annotated[str, AfterValidator(validators.validate_template)]
Seconds = Annotated[float, BeforeValidator(parse_seconds, json_schema_input_type=float | str)]
SemanticVersion = Annotated[str, AfterValidator(validators.validate_version)]


class Definition(LenientModel):
    # These keys are copied to a plan file, so their `${VAR}`s are expanded only when the text is used.
    lazy_keys: ClassVar[tuple[str, ...]] = ()

    name: str = define_field("`namespace/name`. The default namespace is `local`.", pattern=validators.NAME_PATTERN)
    description: str = define_field("A one-line description.", "")
    version: SemanticVersion | None = define_field("A semantic version.", None)
    tags: list[str] = define_field("Tags for filtering lists.", [])

    def iter_references(self) -> Iterator[DefinitionReference]:
        """Yield the kind and name of each definition that this one references."""
        yield from ()

    def iter_permissions(self) -> Iterator[str]:
        """Yield each permission beyond a plan's default confinement. In a repo, each requires the user's trust."""
        yield from ()

    @staticmethod
    def _build_references(kind: str, names: Iterable[str | None]) -> list[DefinitionReference]:
        return [(kind, name) for name in names if name]
