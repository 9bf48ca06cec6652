"""Resource discovery, locations and dependencies."""

import posixpath
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.core.generated_yaml import dump_yaml
from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry, qualify_name
from cleveragents.git.objects import SUBMODULE_MODE
from cleveragents.git.repo import Repo

DISCOVERED_SCOPE = "discovered"
NON_PACKAGE_DIRECTORIES = {"node_modules", "vendor", "third_party", "fixtures", "testdata"}


@dataclass(frozen=True)
class ResourceLocation:
    repo_root: Path  # the root of its checkout
    path: str  # "." for the whole repo


@dataclass
class ResourceResolver:
    registry: DefinitionRegistry
    repo: Repo

    @cached_property
    def defined(self) -> dict[str, DefinitionEntry]:
        return {entry.name: entry for entry in self.registry.list_latest_entries("resource")}

    @cached_property
    def discovered(self) -> dict[str, DefinitionEntry]:
        """The submodules, and each directory below the root that contains a marker file of a resource type."""
        types = sorted(self.registry.list_latest_entries("resource-type"), key=lambda entry: entry.scope == "builtin")
        markers = [(marker, entry.name) for entry in types for marker in entry.static_definition.markers]
        type_by_filename: dict[str, str | None] = {}
        type_by_path: dict[str, str] = {}
        for row in self.repo.git.read_fields("ls-files", "--stage", "-z"):
            metadata, _, path = row.partition("\t")
            directory, _, name = path.rpartition("/")
            if name not in type_by_filename:
                type_by_filename[name] = next((kind for marker, kind in markers if fnmatchcase(name, marker)), None)
            kind = type_by_filename[name]
            if metadata.startswith(SUBMODULE_MODE):
                type_by_path[path] = "builtin/submodule"
            elif directory and kind and NON_PACKAGE_DIRECTORIES.isdisjoint(directory.split("/")):
                candidates = (kind, type_by_path.get(directory, kind))  # custom types take precedence
                type_by_path[directory] = min(candidates, key=lambda type_name: type_name.startswith("builtin/"))
        entries: dict[str, DefinitionEntry] = {}
        for path, kind in sorted(type_by_path.items()):
            name = f"{DISCOVERED_SCOPE}/" + re.sub(r"[^\w.]", "-", path).lstrip(".-")
            while name in entries:
                name += "_"
            data = {"name": name, "type": kind, "path": path}
            entries[name] = DefinitionEntry("resource", DISCOVERED_SCOPE, path, dump_yaml(data), data)
        return entries

    def list_resources(self) -> list[DefinitionEntry]:
        return [entry for _, entry in sorted((self.discovered | self.defined).items())]

    def get_resource(self, name: str) -> DefinitionEntry:
        """Return the resource `name`, whose namespace is optional. A definition file overrides a discovered one."""
        full_name, discovered_name = qualify_name(name), f"{DISCOVERED_SCOPE}/{name}"
        entry = self.defined.get(full_name) or self.defined.get(discovered_name)
        entry = entry or self.discovered.get(full_name) or self.discovered.get(discovered_name)
        return entry or self.registry.get_entry("resource", name)

    def locate_resource(self, entry: DefinitionEntry) -> ResourceLocation:
        relative_path = posixpath.normpath(entry.definition.path)
        if not relative_path.startswith(("/", "~", "../")) and relative_path != "..":
            return ResourceLocation(self.repo.root, relative_path)
        path = (self.repo.root / Path(entry.definition.path).expanduser()).resolve()
        if path.is_relative_to(self.repo.root):
            return ResourceLocation(self.repo.root, str(path.relative_to(self.repo.root)))
        if not path.exists():
            raise Error("bad_definition", f"{entry.source}: {path} does not exist.", "Correct its `path`.", EXIT_USAGE)
        other_repo = Repo(path if path.is_dir() else path.parent)
        return ResourceLocation(other_repo.root, str(path.relative_to(other_repo.root)))

    def list_dependency_closure(self, entry: DefinitionEntry) -> list[DefinitionEntry]:
        """Return `entry` and every resource that it transitively contains, references or is derived from."""
        closure = [entry]
        for member in closure:
            for name in member.static_definition.depends_on:
                if (dependency := self.get_resource(name)) not in closure:
                    closure.append(dependency)
        return closure
