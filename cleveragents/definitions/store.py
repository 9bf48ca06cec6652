"""Adding, editing and removing definition files. Edits preserve comments."""

import io
from collections.abc import Callable
from difflib import SequenceMatcher
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from cleveragents.core import files, yaml_files
from cleveragents.core.errors import EXIT_FAILED, EXIT_USAGE, Error
from cleveragents.definitions.registry import (
    BUILTIN_PREFIX,
    REPO_CONFIG_DIRECTORY,
    DefinitionEntry,
    DefinitionRegistry,
    get_directory_name,
    parse_entry,
    qualify_name,
)
from cleveragents.definitions.schemas import DEFINITION_KINDS


def add_definition(
    registry: DefinitionRegistry, kind: str, text: str, source: str, in_user_scope: bool, overwrite: bool
) -> DefinitionEntry:
    """Write `text` to a definition file and return its entry. Each version of a name gets its own file."""
    scope, root = "user", files.get_user_dir()
    if registry.repo and not in_user_scope:
        scope, root = "repo", registry.repo.root / REPO_CONFIG_DIRECTORY
    new_entry = parse_entry(kind, scope, source, text)
    if new_entry.static_definition.name.startswith(BUILTIN_PREFIX):
        message = f"{source}: the {BUILTIN_PREFIX} namespace is reserved."
        raise Error("bad_definition", message, "Choose another name.", EXIT_USAGE)
    versions = [entry for entry in registry.load_scope_entries(kind, scope, root) if entry.name == new_entry.name]
    if existing := next((entry for entry in versions if entry.version == new_entry.version), None):
        if existing.text != text and not overwrite:
            message = f"The {kind} {new_entry.label} exists already, in {existing.source}."
            raise Error("already_exists", message, "Add --update to replace it, or give it a new version.", EXIT_USAGE)
        path = Path(existing.source)
    else:
        stem = (new_entry.label if versions else new_entry.name).removeprefix("local/").replace("/", ".")
        path = root / get_directory_name(kind) / f"{stem}.yaml"
        while path.exists():
            path = path.with_stem(f"{path.stem}_")
    return _write_entry(DefinitionEntry(kind, scope, str(path), text, new_entry.data), root)


def edit_definition(
    registry: DefinitionRegistry, entry: DefinitionEntry, edit: Callable[[Any], object]
) -> DefinitionEntry:
    """Call `edit` on the YAML document of `entry` and save it. A discovered resource is saved to a new file."""
    is_discovered = entry.scope == "discovered"
    if not is_discovered:
        _require_editable(entry)
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 2**30
    yaml.indent(mapping=2, sequence=4, offset=2)
    document, stream = yaml.load(entry.text), io.StringIO()
    edit(document)
    yaml.dump(document, stream)
    text = stream.getvalue()
    if is_discovered:
        return add_definition(registry, entry.kind, text, entry.source, in_user_scope=False, overwrite=False)
    edited = parse_entry(entry.kind, entry.scope, entry.source, _restore_comments(entry.text, text))
    _ = edited.static_definition  # raises if the edit made the definition invalid
    return _write_entry(edited, Path(entry.source).parent.parent)


def _restore_comments(before: str, after: str) -> str:
    """Return `after` with the comment lines of `before` that ruamel.yaml drops when they follow a removed item."""
    old, new, lines = before.splitlines(), after.splitlines(), []
    retained = {line.strip() for line in new}
    for _, start, end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        lines += new[new_start:new_end]
        lines += [line for line in old[start:end] if line.lstrip().startswith("#") and line.strip() not in retained]
    return "\n".join(lines) + "\n"


def get_key_spelling(document: Any, key: str) -> str:
    """Return the spelling of the snake_case `key` in `document`, which may be camelCase."""
    return next((str(spelling) for spelling in document if yaml_files.to_snake_case(spelling) == key), key)


def remove_definition(
    registry: DefinitionRegistry, target: DefinitionEntry, all_versions: bool, open_plans: list[str]
) -> list[DefinitionEntry]:
    _require_editable(target)
    versions = [entry for entry in registry.list_entries(target.kind) if entry.name == target.name]
    removed = versions if all_versions else [target]
    if dependents := [*list_dependents(registry, removed, has_other_version=len(removed) < len(versions)), *open_plans]:
        message = f"The {target.kind} {target.name} is in use by: {', '.join(dependents)}."
        raise Error("in_use", message, "Change or remove those first.", EXIT_FAILED)
    for entry in removed:
        Path(entry.source).unlink()
    return removed


def list_dependents(
    registry: DefinitionRegistry, dependencies: list[DefinitionEntry], has_other_version: bool
) -> list[str]:
    """Return the definitions that reference `dependencies`. With `has_other_version`, only `name@version` counts."""
    target, kind, dependents = dependencies[0], dependencies[0].kind, []
    for entry in chain.from_iterable(map(registry.list_entries, DEFINITION_KINDS)):
        try:
            references = [name for name_kind, name in entry.static_definition.iter_references() if name_kind == kind]
        except Error:  # the references of an invalid definition are unknown, so any mention counts
            references = [target.name] if target.name.rpartition("/")[2] in entry.text else []
        for name in references:
            is_target = target.name in (qualify_name(name.partition("@")[0]), f"discovered/{name}")
            is_needed = not has_other_version or ("@" in name and registry.find_entry(kind, name) in dependencies)
            if is_target and is_needed and entry not in dependencies:
                dependents.append(f"{entry.kind} {entry.label}")
    return list(dict.fromkeys(dependents))


def _require_editable(entry: DefinitionEntry) -> None:
    if entry.scope not in ("repo", "user") or not Path(entry.source).is_absolute():
        origin = "only in git history" if entry.scope == "repo" else f"from the {entry.scope} scope"
        message = f"The {entry.kind} {entry.label} is {origin}, and cannot be changed."
        raise Error("not_yours", message, "Copy it under another name, and edit the copy.", EXIT_USAGE)


def _write_entry(entry: DefinitionEntry, root: Path) -> DefinitionEntry:
    path = Path(entry.source)
    if entry.scope == "repo" and not path.resolve().is_relative_to(root.parent):
        hint = "Replace the symlink with a regular file or directory."
        raise Error("bad_definition", f"{path} resolves to a path outside the repo.", hint, EXIT_USAGE)
    uses_crlf = path.exists() and b"\r\n" in path.read_bytes()
    files.write_atomically(path.resolve(), entry.text.replace("\n", "\r\n" if uses_crlf else "\n").encode())
    return entry
