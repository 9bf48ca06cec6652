"""The check model, and the local cache of the trees that each check has passed on."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from cleveragents.core import files
from cleveragents.core.yaml_files import StrictModel
from cleveragents.git.repo import Repo


class Check(StrictModel):
    kind: Literal["command", "validation", "contract", "output", "invariant", "review"] = "command"
    command: str = ""
    subject: str = ""  # the validation's name, or the invariant's text
    folder: str = ""
    when: list[str] = []  # the check runs only if the plan changes one of these paths
    mode: Literal["required", "informational"] = "required"
    weight: float = 1
    passed: bool | None = None  # on the record's `checked_tree`
    message: str = ""
    skipped: bool = False
    fails_on_base: bool = False
    waived: bool = False
    basis: str = ""  # the verdict's other input: a definition's hash, or the plan

    @property
    def name(self) -> str:
        if self.kind == "validation":
            return f"{self.subject} in {self.folder}" if self.folder else self.subject
        return self.command or ": ".join(filter(None, [self.kind, self.subject]))

    @property
    def is_program(self) -> bool:
        return self.kind in ("command", "validation")

    @property
    def is_blocking(self) -> bool:
        return self.mode == "required" and not self.waived and not self.skipped


def compute_confidence(checks: Iterable[Check]) -> float:
    """Return the weighted fraction of `checks` that passed, ignoring skipped ones, or 1 if there are none."""
    counted = [check for check in checks if not check.skipped]
    total = sum(check.weight for check in counted)
    return round(sum(check.weight for check in counted if check.passed) / total, 4) if total else 1


def has_passed(repo: Repo, check: Check, code_tree: str, plan_id: str = "") -> bool:
    """Return whether `check` passed on `code_tree` on this machine: anyone can write `passed: true` in a record.

    A pass that depended on a plan's packages or permissions counts only for that `plan_id`.
    """
    for path in {_get_marker_path(repo, check, code_tree, scope) for scope in ("", plan_id)}:
        with suppress(OSError):
            if path.read_bytes() == path.name.encode():
                return True
    return False


def cache_verdict(repo: Repo, check: Check, code_tree: str, passed: bool, plan_id: str = "") -> None:
    """Record a verdict. With `plan_id`, a pass counts for that plan only."""
    path = _get_marker_path(repo, check, code_tree, plan_id)
    if passed:
        files.write_atomically(path, path.name.encode())
    else:
        path.unlink(missing_ok=True)
        _get_marker_path(repo, check, code_tree, "").unlink(missing_ok=True)


def _get_marker_path(repo: Repo, check: Check, code_tree: str, plan_id: str) -> Path:
    """Return the path of the file that records a pass. It contains its own name, unless it is corrupt."""
    key = json.dumps([code_tree, check.kind, check.command, check.subject, check.folder, check.basis, plan_id])
    return repo.local_dir / "cache/passed" / hashlib.sha256(key.encode()).hexdigest()[:32]
