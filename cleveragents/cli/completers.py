"""Shell completion. Each parameter's completer is selected by its name or metavar, so commands declare none.

This module loads no plan or definition, because the libraries for those import too slowly for a key press.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
lazy from pathlib import Path

import click
from click.shell_completion import CompletionItem

from cleveragents.cli import output
from cleveragents.cli.help import KIND_DESCRIPTIONS
from cleveragents.core.constants import BRANCH_PREFIX, PLAN_NAME_PATTERN, PLANS_DIR, SHORT_ID_LENGTH, get_short_id
from cleveragents.core.errors import Error
lazy from cleveragents.core import files
lazy from cleveragents.core.config import SETTING_SPECS
lazy from cleveragents.git.process import Git

Completions = dict[str, str]  # word -> description
Completer = Callable[[str], Completions | None]  # takes a prefix; returns None to let the shell complete file names
# bash inserts completions unquoted, and they come from the repo, which is untrusted.
SHELL_SAFE_PATTERN = r"\w[\w./@+-]*"
YAML_FIELD_PATTERN = r"(?m)^(name|description): +['\"]?(\w.*?)['\"]?(?: #.*)?$"


class CompletingParamType(click.types.StringParamType):
    def __init__(self, completer: Completer) -> None:
        self.completer = completer

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        try:
            completions = self.completer(incomplete)
        except Error, OSError:  # the command reports the error when it runs
            return []
        if completions is None:
            return [CompletionItem(incomplete, type="file")]
        return [
            CompletionItem(word, help=" ".join(output.sanitize_text(description).split()))
            for word, description in completions.items()
            if word.startswith(incomplete) and re.fullmatch(SHELL_SAFE_PATTERN, word)
        ]


def attach_completers(context: click.Context) -> None:
    group = context.parent.command.name if context.parent else None
    for param in context.command.params:
        if param.type is click.STRING and (completer := _select_completer(param, group, context.command.name)):
            param.type = CompletingParamType(completer)


def _select_completer(param: click.Parameter, group: str | None, command: str | None) -> Completer | None:
    name = param.opts[0].lstrip("-").replace("_", "-")
    value_types = re.findall(r"[A-Z]+", param.metavar or name.upper())
    if "PLAN" in value_types or name == "plan":
        return partial(_complete_plans, allow_files="FILE" in value_types or command == "diff")
    if "SESSION" in value_types:
        return _complete_sessions
    if {"PATH", "FILE", "SCENARIO"}.intersection(value_types):
        return lambda prefix: None
    if {"BRANCH", "REF"}.intersection(value_types):
        return _complete_branches
    if value_types == ["KEY"] and group == "config":
        return lambda prefix: {key: spec.help for key, spec in SETTING_SPECS.items()}
    if re.fullmatch(r"\w+(\|\w+)+", param.metavar or ""):
        return lambda prefix: dict.fromkeys(str(param.metavar).split("|"), "")
    if name == "name" and command not in ("add", "create"):
        name = group or ""
    kind = "actor" if name.endswith("-actor") else name.removesuffix("s")
    return partial(_complete_definitions, kind) if kind in KIND_DESCRIPTIONS else None


def _complete_branches(_prefix: str) -> Completions:
    return dict.fromkeys(_read_git_lines("for-each-ref", "--format=%(refname:short)", "refs/heads"), "")


def _complete_plans(prefix: str, allow_files: bool) -> Completions | None:
    """Complete plans that have a branch. Merged plans can number thousands, so they are only the fallback."""
    patterns = f"refs/heads/{BRANCH_PREFIX}", f"refs/remotes/*/{BRANCH_PREFIX}*"
    refs = _read_git_lines("for-each-ref", "--format=%(refname)", *patterns)
    if completions := _match_plan_names([ref.rpartition("/")[2] for ref in refs], prefix):
        return completions
    records = _read_git_lines("ls-tree", "--full-tree", "--name-only", f"HEAD:{PLANS_DIR}")
    completions = _match_plan_names([record.rpartition(".")[0] for record in records], prefix)
    return None if allow_files and not completions else completions


def _match_plan_names(names: list[str], prefix: str) -> Completions:
    completions = {name: "" for name in names if name.startswith(prefix)}
    if not completions:
        completions = {name[-SHORT_ID_LENGTH:]: name for name in names if name[-SHORT_ID_LENGTH:].startswith(prefix)}
    return {word: name for word, name in completions.items() if re.fullmatch(PLAN_NAME_PATTERN, name or word)}


def _complete_sessions(_prefix: str) -> Completions:
    completions = {}
    for common_dir in _read_git_lines("rev-parse", "--git-common-dir"):
        for journal in sorted(Path(common_dir).glob("cleveragents/sessions/*/journal.jsonl")):
            title = ""
            with suppress(OSError, ValueError, LookupError, TypeError):
                title = json.loads(journal.with_name("summary.json").read_bytes())["summary"]["title"]
            completions[get_short_id(journal.parent.name)] = title
    return completions


def _complete_definitions(kind: str, prefix: str) -> Completions:
    """Complete the names of definitions of `kind`. Packs are omitted, because listing theirs runs their code."""
    cwd = Path.cwd()
    roots = [directory / ".cleveragents" for directory in (cwd, *cwd.parents) if (directory / ".git").exists()][:1]
    completions: Completions = {}
    for root in (*roots, files.get_user_dir(), files.TEMPLATES_DIR / "builtin"):
        for path in sorted((root / f"{kind}s").glob("[!.]*.y*ml")):
            if path.is_file():
                with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
                    fields = dict(re.findall(YAML_FIELD_PATTERN, file.read(4096)))
                    name = fields.get("name", path.stem).strip()
                    name = name if "/" in name else f"local/{name}"
                    short_name = re.sub("^(local|builtin)/", "", name)
                    word = short_name if short_name.startswith(prefix) else name
                    completions.setdefault(word, fields.get("description", ""))
    return completions


def _read_git_lines(*args: str) -> list[str]:
    return Git(Path.cwd())(*args, ok_codes=None).splitlines()
