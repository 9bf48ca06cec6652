"""Which files a plan may write, and for which it must ask."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache

from cleveragents.core.constants import PLANS_DIR
from cleveragents.definitions.rules import PROTECTED_PATHS, Allowance, ApprovalRules, is_explicit_glob
from cleveragents.tools.permissions.paths import ToolCallError, is_record_path

WILDCARD_PATTERNS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def is_glob_match(path: str, globs: Iterable[str]) -> bool:
    return any(_compile_glob(glob).fullmatch(path) for glob in globs)


def is_within_directory(path: str, directory: str) -> bool:
    return directory in ("", ".") or f"{path}/".startswith(f"{directory}/")


@cache
def _compile_glob(glob: str) -> re.Pattern[str]:
    """Compile `glob` relative to the repo root. `*.md` matches at any depth, and a directory matches its contents."""
    prefix = "(?:.*/)?" if glob.startswith("*") and "/" not in glob else ""
    pieces = re.split(r"(\*\*/|\*\*|\*|\?)", glob.removeprefix("./").strip("/"))
    pattern = "".join(WILDCARD_PATTERNS.get(piece) or re.escape(piece) for piece in pieces)
    suffix = "" if re.search(r"[*?][^/]*$", glob) else "(?:/.*)?"
    return re.compile(prefix + pattern + suffix, re.DOTALL)


@dataclass(frozen=True)
class Allowances:
    allow: list[Allowance] | None = None
    ask: ApprovalRules | None = None
    writable_paths: list[str] | None = None  # the project's writable resources
    read_only_paths: list[str] = field(default_factory=list)
    hooks_directory: str = ""
    is_user_call: bool = False  # the user made the call, and allowances restrict only models
    forge_allowances: list[Allowance] = field(default_factory=list)  # from the trusted action, with each `on` a number
    ancestor_allowances: list[list[Allowance]] = field(default_factory=list)  # a subplan may not exceed these
    note_paths: list[str] = field(default_factory=list)  # from propose_note, the only tool that may write notes

    def get_denial_reason(self, path: str) -> str | None:
        """Return why the plan may not write `path`, or None if it may."""
        if is_record_path(path):
            return f"{PLANS_DIR}/ holds the plans' own records"
        if self.is_user_call:
            return None
        for allow in self.ancestor_allowances:
            if reason := replace(self, allow=allow, ancestor_allowances=[]).get_denial_reason(path):
                return reason
        writes = [item for item in self.allow or () if item.op == "write_file"]
        globs = [glob for item in writes for glob in item.paths or ()]
        protected_paths = list(PROTECTED_PATHS)
        if self.hooks_directory:
            protected_paths.append(f"{self.hooks_directory.casefold()}/")
        prefix = f"{path.casefold()}/"
        for protected in [] if path in self.note_paths else protected_paths:
            # A file or link could also replace a protected directory or one of its ancestors.
            overlaps = prefix.startswith(f"{protected.rstrip('/')}/") or protected.startswith(prefix)
            if overlaps and not is_glob_match(path, (glob for glob in globs if is_explicit_glob(glob, protected))):
                return f"{protected} governs plans, CI or git hooks, and the user has not allowed changes there"
        if self.allow is not None and not any(item.paths is None for item in writes) and not is_glob_match(path, globs):
            return f"this plan may write only to {', '.join(globs)}" if globs else "this plan may not write files"
        writable_roots = [root for root in self.writable_paths or () if is_within_directory(path, root)]
        if self.writable_paths is not None and not writable_roots:
            return f"this plan's project may write only inside: {', '.join(self.writable_paths) or 'nothing'}"
        for directory in self.read_only_paths:
            if is_within_directory(path, directory) and all(len(directory) >= len(root) for root in writable_roots):
                return f"{directory} is read-only in this plan's project"
        return None

    def require_forge_allowance(self, op: str, number: int | None, labels: list[str], usage: Mapping[str, int]) -> str:
        """Return the `usage` key of the allowance that covers this write, or raise `ToolCallError`."""
        reason = f"This plan may not {op}."
        for index, item in enumerate(self.forge_allowances):
            if item.op != op:
                continue
            globs = item.labels if item.labels is not None else item.names
            unmatched = [label for label in labels if not any(fnmatchcase(label, glob) for glob in globs or ())]
            if item.on is not None and item.on != number:
                reason = f"This plan may {op} only on #{item.on}."
            elif globs is not None and unmatched:
                reason = f"The label {unmatched[0]!r} is not allowed there. These are: {', '.join(globs) or 'none'}."
            elif item.max is not None and usage.get(f"{op} {index}", 0) >= item.max:
                reason = f"This plan may {op} {item.max} times, and has."
            else:
                return f"{op} {index}"
        if self.is_user_call:
            return op
        raise ToolCallError(reason)

    def should_ask_for_tool(self, name: str) -> bool:
        globs = self.ask.tools if self.ask and not self.is_user_call else ()
        return any(fnmatchcase(name, glob.rpartition("/")[2]) for glob in globs)

    def get_approval_topic(self, path: str) -> str | None:
        """Return the topic under which the user must approve a write to `path`, or None."""
        if not self.ask or self.is_user_call:
            return None
        globs = [*self.ask.paths, "**"] if "write_file" in self.ask.ops else self.ask.paths
        return next((f"writes to {glob}" for glob in globs if is_glob_match(path.casefold(), [glob.casefold()])), None)
