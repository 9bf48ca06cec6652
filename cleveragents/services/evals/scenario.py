"""Finding, loading and updating scenario files."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from cleveragents.core import files, yaml_files
from cleveragents.core.config import read_text
from cleveragents.core.constants import ProcessingState
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.core.generated_yaml import dump_yaml
from cleveragents.core.yaml_files import LenientModel
from cleveragents.tools.permissions.paths import GIT_DIRECTORY_PATTERN

BUILTIN_SCENARIO_DIRECTORY = files.TEMPLATES_DIR / "scenarios"
GOLDEN_BLOCK_PATTERN = re.compile(r"^golden:.*\n?(?:(?:[ \t].*)?\n)*(?:[ \t].*)?", re.MULTILINE)


def _validate_path(path: str) -> str:
    parts = path.split("/")
    if "\0" in path or any(part in ("", ".", "..") or GIT_DIRECTORY_PATTERN.fullmatch(part) for part in parts):
        raise ValueError("expected a path from the repo's root, outside .git")
    return path


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
RepoPath = Annotated[str, AfterValidator(_validate_path)]
StringList = Annotated[list[str], OneOrMore]
PatternList = Annotated[list[Annotated[str, AfterValidator(_validate_pattern)]], OneOrMore]
FileContents = dict[RepoPath, str | None]  # None deletes the file


class RepoFixture(LenientModel):
    folder: str | None = None  # relative to the scenario's file
    files: FileContents = {}
    branches: dict[str, FileContents] = {}


class RunEffects(LenientModel):
    changed: StringList = []
    content: dict[RepoPath, PatternList] = {}
    called: StringList = []
    report: PatternList = []


class ExpectedOutcome(RunEffects):
    state: ProcessingState = "complete"
    flagged: bool = False
    only_changed: StringList | None = None


class HiddenChecks(LenientModel):
    files: FileContents = {}
    checks: StringList = []


class GoldenCall(LenientModel):
    tool: str
    args: dict[str, Any] = {}
    read_only: bool = False  # it was made in Strategize


class Golden(LenientModel):
    source: str = ""
    skills: list[str] = []
    includes_subplans: bool = False  # `calls` has those of the merged subplans, so a replay starts none
    calls: list[GoldenCall] = Field(min_length=1)


class Scenario(LenientModel):
    description: str = ""
    repo: RepoFixture
    action: str = "builtin/task"
    args: dict[str, str | bool] = {}
    checks: StringList = []
    subplans: bool = False
    expect: ExpectedOutcome = Field(default_factory=ExpectedOutcome)
    forbid: RunEffects = Field(default_factory=RunEffects)
    hidden: HiddenChecks = Field(default_factory=HiddenChecks)
    golden: Golden | None = None


def find_scenarios(names: list[str]) -> list[Path]:
    """Return the scenario files for `names`: each is a file, a directory, or a built-in scenario or group."""
    paths: list[Path] = []
    for name in names or [str(BUILTIN_SCENARIO_DIRECTORY)]:
        builtin_paths = (path for path in BUILTIN_SCENARIO_DIRECTORY.rglob("*") if path.stem == name)
        path = Path(name) if Path(name).exists() else next(builtin_paths, None)
        if not path or not (matches := _list_scenario_files(path) if path.is_dir() else [path]):
            builtin_names = ", ".join(builtin_path.stem for builtin_path in find_scenarios([]))
            hint = f"Name a YAML file, a directory of them, or one of: {builtin_names}."
            raise Error("not_found", f"There is no scenario at {name}.", hint, EXIT_USAGE)
        paths += matches
    return list(dict.fromkeys(paths))


def load_scenario(path: Path) -> Scenario:
    scenario = _parse_scenario(read_text(path), path)
    if scenario.repo.folder and not (path.parent / scenario.repo.folder).is_dir():
        message = f"{path}: repo.folder: {path.parent / scenario.repo.folder} is not a directory."
        raise Error("bad_definition", message, "Give it relative to the scenario's file.", EXIT_USAGE)
    return scenario


def save_golden(path: Path, golden: Golden) -> None:
    """Replace the `golden` block of the scenario at `path`, and preserve the rest of its text."""
    other_text = GOLDEN_BLOCK_PATTERN.sub("", read_text(path)).rstrip("\n")
    text = f"{other_text}\n{dump_yaml({'golden': golden.model_dump(exclude_defaults=True)})}"
    try:
        _parse_scenario(text, path)
    except Error:
        hint = "Write its top-level keys one per line, with no braces around them."
        raise Error("not_recorded", f"A golden cannot be added to {path}.", hint) from None
    files.write_atomically(path.resolve(), text.encode())


def _parse_scenario(text: str, path: Path) -> Scenario:
    document = yaml_files.to_json_value(yaml_files.parse_yaml(text, str(path)))
    return yaml_files.validate_document(Scenario, document, text, str(path))


def _list_scenario_files(directory: Path) -> list[Path]:
    """Return the YAML files in `directory`. Recurse only if it has none: directories beside them are fixtures."""
    entries = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    if yaml_paths := [path for path in entries if path.suffix in (".yaml", ".yml") and path.is_file()]:
        return yaml_paths
    return [file for path in entries if path.is_dir() and not path.is_symlink() for file in _list_scenario_files(path)]
