"""Definition lookup, in order of precedence: the repo, the user directory, the built-in definitions, packs."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any
lazy from importlib.metadata import entry_points

from cleveragents.core import cache, config, files, yaml_files
from cleveragents.core.errors import EXIT_USAGE, DefinitionNotFoundError, Error
from cleveragents.definitions import templates, validators
from cleveragents.definitions.schemas import DEFINITION_KINDS, Definition
from cleveragents.git.repo import Repo

PACK_ENTRY_POINT_GROUP = "cleveragents.packs"
BUILTIN_PREFIX = "builtin/"
BUILTIN_DIRECTORY = files.TEMPLATES_DIR / "builtin"
REPO_CONFIG_DIRECTORY = ".cleveragents"


@dataclass(frozen=True)
class DefinitionEntry:
    """The source text and parsed data of a definition, before validation."""

    kind: str
    scope: str  # repo, user, builtin, pack NAME, or discovered
    source: str  # its file, or COMMIT:FILE
    text: str
    data: dict[str, Any] = field(compare=False)

    @cached_property
    def name(self) -> str:
        return qualify_name(str(self.data.get("name") or Path(self.source).stem))

    @property
    def version(self) -> str | None:
        return str(self.data["version"]) if self.data.get("version") else None

    @property
    def label(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.text)

    @cached_property
    def variables(self) -> set[str]:
        return templates.find_variables(self.data)

    @cached_property
    def static_definition(self) -> Any:
        """The validated definition, without any value from the environment."""
        return self._build_definition({}, strict=False)

    @cached_property
    def definition(self) -> Any:
        """The validated definition, with its variables expanded. The caller must have checked trust."""
        return self._build_definition(os.environ, strict=True) if self.variables else self.static_definition

    def find_line_number(self, text: str) -> int:
        return self.text.count("\n", 0, max(0, self.text.find(text))) + 1

    def _build_definition(self, environment: Any, strict: bool) -> Definition:
        schema = DEFINITION_KINDS[self.kind]
        try:
            expanded = templates.expand_variables(self.data, environment, strict=strict)
        except templates.UnsetVariableError as error:
            message = f"{self.source}:{self.find_line_number('${' + error.name)}: {error}."
            hint = f"Set it, or give a default: ${{{error.name}:default}}."
            raise Error("bad_definition", message, hint, EXIT_USAGE) from None
        deferred = {key: item for key, item in self.data.items() if yaml_files.to_snake_case(key) in schema.lazy_keys}
        return yaml_files.validate_document(schema, expanded | deferred, self.text, self.source)


def qualify_name(name: str) -> str:
    return name if "/" in name else f"local/{name}"


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def get_directory_name(kind: str) -> str:
    return f"{kind}s"


def parse_entry(kind: str, scope: str, source: str, text: str, parse_cache: dict[str, Any] = {}) -> DefinitionEntry:
    if (data := parse_cache.get(compute_digest(text))) is None:
        if not isinstance(parsed := yaml_files.parse_yaml(text, source), dict):
            message = f"{source}:1: expected keys, starting with `name:`."
            raise Error("bad_definition", message, "Correct the file.", EXIT_USAGE)
        data = yaml_files.to_json_value(parsed)
    return DefinitionEntry(kind, scope, source, text, data)


class DefinitionRegistry:
    def __init__(self, repo: Repo | None) -> None:
        self.repo = repo
        self.load_errors: dict[Path, tuple[str, Error]] = {}  # the kind and error of each file that failed to load
        self._entries_by_directory: dict[Path, list[DefinitionEntry]] = {}
        self._name_indexes: dict[tuple[str, Path], dict[str, list[DefinitionEntry]]] = {}

    def iter_scopes(self, include_packs: bool = True) -> Iterator[tuple[str, Path]]:
        if self.repo and self.repo.root / REPO_CONFIG_DIRECTORY != files.get_user_dir().resolve():
            yield "repo", self.repo.root / REPO_CONFIG_DIRECTORY
        yield "user", files.get_user_dir()
        yield "builtin", BUILTIN_DIRECTORY
        if include_packs:
            yield from self._packs

    def list_entries(self, kind: str, include_packs: bool = True) -> list[DefinitionEntry]:
        """Return every version of each name of `kind`, from the highest-precedence scope that defines the name."""
        entries_by_name: dict[str, list[DefinitionEntry]] = {}
        for scope, root in self.iter_scopes(include_packs):
            entries_by_name = self._get_name_index(kind, scope, root) | entries_by_name
        return [entry for name in sorted(entries_by_name) for entry in _sort_by_version(entries_by_name[name])]

    def list_latest_entries(self, kind: str) -> list[DefinitionEntry]:
        """Return the latest version of each name. Raise if a file failed to load, since it could contain a rule."""
        latest_by_name = {entry.name: entry for entry in self.list_entries(kind, include_packs=False)}
        self._raise_load_error(kind)
        return list(latest_by_name.values())

    def get_entry(self, kind: str, reference: str) -> DefinitionEntry:
        if entry := self.find_entry(kind, reference):
            return entry
        self._raise_load_error(kind)
        name, _, version = reference.partition("@")
        if version and (versions := {entry.version for entry in self.list_revisions(kind, name) if entry.version}):
            hint = f"Its versions are: {', '.join(sorted(versions))}."
        elif similar := get_close_matches(qualify_name(name), [entry.name for entry in self.list_entries(kind)], n=1):
            hint = f"Did you mean {similar[0]}?"
        else:
            hint = f"Run `cleveragents {kind} list`, or add one to {REPO_CONFIG_DIRECTORY}/{get_directory_name(kind)}/."
        raise DefinitionNotFoundError(f"There is no {kind} named {reference}.", hint)

    def find_entry(self, kind: str, reference: str) -> DefinitionEntry | None:
        """Resolve `reference`: `name`, `name@1.2.0`, or `name@1` for the latest compatible version."""
        name, _, version = reference.partition("@")
        candidates = [qualify_name(name)]
        if "/" not in name and os.path.exists(BUILTIN_DIRECTORY / get_directory_name(kind) / f"{name}.yaml"):
            if kind == "automation-profile":  # a repo must not redefine `trusted` or `manual`
                candidates.clear()
            candidates.append(BUILTIN_PREFIX + name)
        for candidate in candidates:
            for scope, root in self.iter_scopes(include_packs=len(candidates) == 1):
                entries = self._get_name_index(kind, scope, root).get(candidate, [])
                if not entries:  # a broken file must not silently fall back to a lower-precedence definition
                    self._raise_load_error(kind, root / get_directory_name(kind) / candidate.rpartition("/")[2])
                if version and scope == "repo" and not any(entry.version == version for entry in entries):
                    entries = [*self.list_committed_entries(kind, candidate), *entries]
                if matches := [entry for entry in entries if _is_matching_version(entry.version, version)]:
                    return _select_latest(matches)
        return None

    def list_revisions(self, kind: str, name: str) -> list[DefinitionEntry]:
        """Return each distinct revision of `name`, from git history and the current files, oldest first."""
        names = (qualify_name(name), BUILTIN_PREFIX + name)
        current = [entry for entry in self.list_entries(kind) if entry.name in names]
        revisions = [*self.list_committed_entries(kind, names[0]), *current]
        return list({entry.digest: entry for entry in revisions}.values())

    def _get_name_index(self, kind: str, scope: str, root: Path) -> dict[str, list[DefinitionEntry]]:
        if (kind, root) not in self._name_indexes:
            index: dict[str, list[DefinitionEntry]] = {}
            for entry in self.load_scope_entries(kind, scope, root):
                index.setdefault(entry.name, []).append(entry)
            self._name_indexes[kind, root] = index
        return self._name_indexes[kind, root]

    def _raise_load_error(self, kind: str, stem_path: Path | None = None) -> None:
        """Raise the first load error of `kind`, if any. `stem_path` selects one file, by its path without suffix."""
        for path, (error_kind, error) in self.load_errors.items():
            if error_kind == kind and stem_path in (None, path.parent / path.stem):
                raise error

    def list_committed_entries(self, kind: str, name: str = "") -> list[DefinitionEntry]:
        if not self.repo:
            return []
        options = ["--reverse", "--raw", "--no-abbrev", "--no-renames", "--no-show-signature", "-m", "-z"]
        directory = f"{REPO_CONFIG_DIRECTORY}/{get_directory_name(kind)}"
        log = self.repo.git("log", *options, "--format=%H", "--", directory, ok_codes=None)
        entries_by_blob, commit = {}, ""
        for match in re.finditer(r":\d+ (\d+) \w+ (\w{40}) \w\0([^\0]+)|([0-9a-f]{40})\0", log):
            mode, blob, path, commit = *match.groups()[:3], match[4] or commit
            if mode in ("100644", "100755") and blob not in entries_by_blob and _is_yaml(path):
                content = self.repo.objects.read_object(blob)
                if len(content) <= config.MAX_CONFIG_BYTES and name.rpartition("/")[2].encode() in content:
                    with suppress(Error):
                        text = config.decode_text(content, path)
                        entries_by_blob[blob] = parse_entry(kind, "repo", f"{commit[:10]}:{path}", text)
        return [entry for entry in entries_by_blob.values() if name in (entry.name, "")]

    def load_scope_entries(self, kind: str, scope: str, root: Path) -> list[DefinitionEntry]:
        directory = root / get_directory_name(kind)
        if directory in self._entries_by_directory or not directory.is_dir():
            return self._entries_by_directory.get(directory, [])
        cache_path = files.get_state_dir() / "definitions" / files.hash_values(ascii(directory))
        parse_cache, entries = cache.load_value(cache_path) or {}, []
        for path in sorted(directory.iterdir()):
            if _is_yaml(path.name) and path.is_file():
                try:
                    entry = parse_entry(kind, scope, str(path), config.read_text(path), parse_cache)
                    if entry.name.startswith(BUILTIN_PREFIX) != (scope == "builtin"):
                        message = f"{path}:1: the {BUILTIN_PREFIX} namespace is reserved."
                        raise Error("bad_definition", message, "Rename it.", EXIT_USAGE)
                    entries.append(entry)
                except Error as error:
                    self.load_errors[path] = kind, error
        if (parsed := {entry.digest: entry.data for entry in entries}).keys() != parse_cache.keys():
            cache.save_value(cache_path, parsed)
        self._entries_by_directory[directory] = entries
        return entries

    @cached_property
    def _packs(self) -> list[tuple[str, Path]]:
        """The scope and directory of each pack. An entry point is a package, a path, or a function that returns one."""
        packs = []
        for entry_point in sorted(entry_points(group=PACK_ENTRY_POINT_GROUP), key=lambda item: item.name):
            try:
                pack = entry_point.load()
                pack = pack() if callable(pack) else pack
                package_directory = next(iter(getattr(pack, "__path__", [])), None)
                packs.append((f"pack {entry_point.name}", Path(package_directory or str(pack))))
            except Exception as error:  # importing a pack can raise any exception
                message = f"The pack {entry_point.name} cannot be loaded: {error}"
                pack_error = Error("bad_pack", message, "Reinstall or remove it.", EXIT_USAGE)
                self.load_errors[Path(entry_point.name)] = "pack", pack_error
        return packs


def _is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) and not os.path.basename(name).startswith(".")


def _is_matching_version(version: str | None, requested: str) -> bool:
    if not requested or version == requested:
        return True
    release = (version or "").partition("+")[0]
    return "-" not in release and f"{release}.".startswith(f"{requested}.")


def _sort_by_version(entries: list[DefinitionEntry]) -> list[DefinitionEntry]:
    return sorted(entries, key=lambda entry: validators.get_version_sort_key(entry.version))


def _select_latest(matches: list[DefinitionEntry]) -> DefinitionEntry:
    latest = _sort_by_version(matches)[-1]
    duplicates = [entry for entry in matches if entry.version == latest.version and os.path.isabs(entry.source)]
    if len(duplicates) > 1:
        message = f"{latest.label} is defined twice: in {duplicates[0].source} and {duplicates[1].source}."
        raise Error("bad_definition", message, "Remove one, or give it another name or version.", EXIT_USAGE)
    return latest
