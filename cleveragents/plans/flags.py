"""Flag changes that could make a check pass although the work is wrong. The user must review these."""

import json
import os
import re
import tomllib
from collections.abc import Iterable
from typing import Any

from cleveragents.git.objects import SUBMODULE_MODE, ObjectStore, TreeChange, TreeEntry

TEST_PATH_PATTERN = re.compile(
    r"(^|/)(tests?|specs?|__tests__|__snapshots__|testdata)/"
    r"|(^|/)(test_[^/]*|tests?\.\w+)$|[._-](test|spec)s?\.\w+$|(?-i:[a-z]Tests?\.\w+$)",
    re.IGNORECASE,
)
RUNNER_CONFIG_PATTERN = re.compile(
    r"conftest\.py|sitecustomize\.py|\.?pytest\.(ini|toml)|tox\.(ini|toml)|noxfile\.py|\.rspec|phpunit\.xml.*"
    r"|(jest|vitest|playwright|cypress|karma|ava)\.(config|conf|setup|workspace)\.\w+|\.mocharc.*|nextest\.toml"
    r"|pytest\.py|unittest\.py",  # these would shadow the runner's own module
    re.IGNORECASE,
)
RUNNER_PACKAGE_PATTERN = re.compile(r"(^|/)(pytest|unittest|sitecustomize)/__(init|main)__\.py$")
# General-purpose config files, and the sections in them that configure tests.
RUNNER_SECTIONS = {
    "pyproject.toml": ("tool.pytest", "tool.tox", "tool.coverage"),
    "package.json": ("scripts", "jest", "mocha", "ava", "vitest"),
    "cargo.toml": ("test", "lib.test", "lib.doctest", "package.autotests"),
}
SETUP_CFG_SECTION_PATTERN = re.compile(r"^\[tool:pytest\].*?(?=^\[|\Z)", re.MULTILINE | re.DOTALL)
CHECK_SCRIPT_PATTERN = re.compile(r"check|test|verif|lint|(^|/|\.)ci[/.]", re.IGNORECASE)


def compute_flags(objects: ObjectStore, changes: Iterable[TreeChange], commands: list[str]) -> list[str]:
    command_words = {os.path.basename(word) for command in commands for word in re.split(r"[\s;&|'\"()]+", command)}
    flags = []
    for path, old, new in changes:
        name = os.path.basename(path)
        verb = "changes" if old and new else "deletes" if old else "adds"
        is_runner = RUNNER_CONFIG_PATTERN.fullmatch(name) or RUNNER_PACKAGE_PATTERN.search(path)
        is_check_script = name in command_words and CHECK_SCRIPT_PATTERN.search(path)
        if is_runner or _read_runner_sections(objects, name, old) != _read_runner_sections(objects, name, new):
            flags.append(f"{verb} the test runner's config: {path}")
        elif old and TEST_PATH_PATTERN.search(path):
            flags.append(f"{verb} an existing test: {path}")
        elif old and (is_check_script or ("make" in command_words and name.lower() == "makefile")):
            flags.append(f"{verb} a script that a check runs: {path}")
    return flags


def _read_runner_sections(objects: ObjectStore, name: str, entry: TreeEntry | None) -> list[Any]:
    name = name.lower()
    if not entry or entry.mode == SUBMODULE_MODE or (name not in RUNNER_SECTIONS and name != "setup.cfg"):
        return []
    text = objects.read_object(entry.id).decode("utf-8-sig", errors="replace")
    if name == "setup.cfg":
        return [section.split() for section in SETUP_CFG_SECTION_PATTERN.findall(text)]
    try:
        document = json.loads(text) if name.endswith(".json") else tomllib.loads(text)
    except ValueError, RecursionError:
        return [text]
    sections = []
    for key_path in RUNNER_SECTIONS[name]:
        value = document
        for key in key_path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            sections.append((key_path, value))
    return sections
