"""The definitions that one plan uses. Each is checked for trust on first use and then pinned to that content."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.definitions import trust
from cleveragents.definitions.registry import BUILTIN_PREFIX, DefinitionEntry, DefinitionRegistry, qualify_name

MIN_MASKED_CHARS = 6


@dataclass
class PinnedDefinitions:
    registry: DefinitionRegistry
    pinned: dict[str, DefinitionEntry] = field(default_factory=dict)  # by "kind name"
    expected_digests: dict[str, str] = field(default_factory=dict)  # from the record of a fetched plan
    needs_trust: bool = True  # false if the caller neither runs the definitions nor shows their variables

    def get_entry(self, kind: str, reference: str) -> DefinitionEntry:
        for key in (f"{kind} {qualify_name(reference)}", f"{kind} {BUILTIN_PREFIX}{reference}"):
            if key in self.pinned:
                return self._recheck_trust(self.pinned[key])
        entry = self.registry.get_entry(kind, reference)
        key = f"{kind} {self.qualify_reference(entry, reference)}"
        expected_digest = self.expected_digests.get(key, entry.digest)
        # Built-in definitions are exempt, so that a plan can resume after an upgrade.
        if expected_digest != entry.digest and entry.scope != "builtin":
            revisions = {revision.digest: revision for revision in self.registry.list_revisions(kind, entry.name)}
            if expected_digest not in revisions:
                hint = "Check out a commit that has the original definition, or start a new plan."
                raise Error("definition_changed", f"The {key} has changed since the plan began.", hint, EXIT_USAGE)
            entry = revisions[expected_digest]
        return self.pin_entry(entry, key)

    def pin_entry(self, entry: DefinitionEntry, key: str = "") -> DefinitionEntry:
        self._require_trust(entry)
        self.pinned[key or f"{entry.kind} {entry.name}"] = entry
        return entry

    def get_definition(self, kind: str, reference: str) -> Any:
        return self.get_entry(kind, reference).definition

    def mask_variables(self, data: Any) -> Any:
        """Return `data` with the value of each pinned `${VAR}` replaced by its reference, so it can be committed."""
        if isinstance(data, dict):
            return {key: self.mask_variables(item) for key, item in data.items()}
        if isinstance(data, list):
            return [self.mask_variables(item) for item in data]
        if isinstance(data, str):
            for name in {name for entry in list(self.pinned.values()) for name in entry.variables}:
                if len(value := os.environ.get(name, "")) >= MIN_MASKED_CHARS:
                    data = data.replace(value, f"${{{name}}}")
        return data

    def _recheck_trust(self, entry: DefinitionEntry) -> DefinitionEntry:
        """Check trust again: since `entry` was pinned, a variable may have been set or a server script changed."""
        repo, source = self.registry.repo, Path(entry.source)
        is_outside_repo = repo and source.is_absolute() and not source.is_relative_to(repo.root)
        if (entry.variables or entry.kind == "skill") and not is_outside_repo:
            self._require_trust(entry)
        return entry

    def _require_trust(self, entry: DefinitionEntry) -> None:
        if self.registry.repo and self.needs_trust:
            trust.require_trust(self.registry.repo, [trust.create_entry_request(self.registry, entry)])

    @staticmethod
    def qualify_reference(entry: DefinitionEntry, reference: str) -> str:
        """Return the full name of `entry`, with the `@version` of `reference` if it has one."""
        return f"{entry.name}@{reference.partition('@')[2]}" if "@" in reference else entry.name

    @property
    def digests(self) -> dict[str, str]:
        return {key: entry.digest for key, entry in sorted(self.pinned.items())}

    def to_json(self) -> dict[str, Any]:
        return {key: [item.kind, item.scope, item.source, item.text, item.data] for key, item in self.pinned.items()}
