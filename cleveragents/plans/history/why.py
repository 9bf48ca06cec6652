"""Explain why a line exists, from `git blame`, the commit's trailers and the plan's record."""

import ast
import os
import re
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cleveragents.core.constants import PLANS_DIR, get_short_id
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.core.redaction import redact_data
from cleveragents.git.objects import EMPTY_TREE, NULL_OBJECT_ID
from cleveragents.git.repo import Repo
from cleveragents.plans import decisions, record
from cleveragents.plans.plan import Plan, find_plan_name, get_record_path
from cleveragents.plans.store.plan_store import PlanStore

CHECK_FIELDS = ("name", "mode", "passed", "waived")
MAX_CHANGED_RECORDS = 200  # a commit that changes more is not searched for added plans


def explain_line(repo: Repo, path: str, line_number: int) -> dict[str, Any]:
    """Return the commit, plan and decisions that produced a line. `path` is relative to the repo's root."""
    blame = _blame_line(repo, path, line_number)
    result: dict[str, Any] = {"file": path, "line": line_number, "text": blame["text"], "plan": None, "goal": None}
    result |= {"step": None, "decisions": [], "model": None, "checks": [], "by": "person", "commit": None}
    if (commit := blame["commit"]) == NULL_OBJECT_ID:
        return dict(redact_data(result))
    message = repo.objects.get_message(commit)
    date = time.strftime("%Y-%m-%d", time.gmtime(int(blame["author-time"])))
    result |= {"commit": commit, "subject": blame["summary"], "author": blame["author"], "date": date}
    shallow_file = repo.common_dir / "shallow"  # git attributes all older lines to the boundary commits listed here
    if shallow_file.exists() and commit in shallow_file.read_text().split():
        return dict(redact_data(result | {"by": "unknown"}))
    trailers = _parse_trailers(message)
    if "Reverts-Plan" in trailers:
        result["by"] = "revert"
    elif plan := _find_commit_plan(repo, commit, trailers.get("Plan", "")):
        # A forge's squash commit concatenates all messages, and the last one's trailers may not apply to this line.
        is_squashed = len(re.findall(r"^ *Plan: [0-9A-Z]{26}$", message, re.MULTILINE)) != 1 or "Plan-File" in trailers
        trailers = {} if is_squashed else trailers
        step = int(trailers["Step"]) if trailers.get("Step", "").isdecimal() else None
        actor = trailers.get("Actor")
        result |= _describe_plan(plan, step) | {"tool": trailers.get("Tool"), "is_squashed": is_squashed}
        result |= {"by": "plan", "actor": actor or plan.record.execution_actor}
        if actor == "person":
            result |= {"by": "person", "model": None}
        elif actor in plan.record.models:
            result["model"] = actor
    elif "Plan" in trailers:
        result |= {"by": "plan", "plan": trailers["Plan"]}  # the commit was copied without the plan's record
    return dict(redact_data(result))


def _describe_plan(plan: Plan, step: int | None) -> dict[str, Any]:
    return {
        "plan": plan.record.id,
        "name": plan.name,
        "plan_file": plan.record_path,
        "parent": plan.record.parent,
        "goal": plan.record.goal,
        "step": step,
        "decisions": decisions.list_active_decisions(plan, step),
        "model": ", ".join(plan.record.models) or None,
        "checks": [{key: getattr(check, key) for key in CHECK_FIELDS} for check in plan.record.checks],
    }


def _blame_line(repo: Repo, path: str, line_number: int, *revisions: str) -> dict[str, str]:
    options = ("--porcelain", "--no-textconv", "-M", "-C", f"-L{line_number},{line_number}")
    git = replace(repo.git, settings=(*repo.git.settings, "core.quotePath=true"))
    result = git.run_command("blame", *options, *revisions, "--", path, ok_codes=None)
    if result.returncode:
        stderr = result.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
        hint = "Name a line of a file that git tracks, as FILE:LINE."
        hint = "Correct git's blame.ignoreRevsFile setting." if "object name" in stderr else hint
        raise Error("no_such_line", f"{path}:{line_number} cannot be traced: {stderr}", hint, EXIT_USAGE)
    header, *rows, content = result.stdout.decode(errors="replace").removesuffix("\n").split("\n")
    commit, original_line_number, *_ = header.split()
    blame = {key: value for key, _, value in (row.partition(" ") for row in rows)}
    blame |= {"commit": commit, "text": content.removeprefix("\t").rstrip("\r")}
    if commit != NULL_OBJECT_ID and (restored := _parse_trailers(repo.objects.get_message(commit)).get("Restores")):
        # A rewind only restores lines, so blame the commit that it restored.
        with suppress(Error):
            revision = repo.resolve_commit(restored) or NULL_OBJECT_ID
            original = _blame_line(repo, _unquote_path(blame["filename"]), int(original_line_number), revision)
            return original if original["text"] == blame["text"] else blame
    return blame


def _unquote_path(path: str) -> str:
    """Decode a path that git has quoted as a C string."""
    return os.fsdecode(ast.literal_eval(f"b{path}")) if path.startswith('"') else path


def _parse_trailers(message: str) -> dict[str, str]:
    """Return the last value of each trailer in any paragraph: a hook or a forge may have appended its own."""
    return dict(re.findall(r"^([A-Z][A-Za-z-]*): (.+?)\s*$", message.partition("\n")[2], re.MULTILINE))


def _find_commit_plan(repo: Repo, commit: str, plan_id: str) -> Plan | None:
    """Find the plan by the record that `commit` adds, since a squash can drop trailers, or else by `plan_id`."""
    root_plans = [plan for plan in _list_added_plans(repo, commit) if not plan.record.parent]
    if len(finished := [plan for plan in root_plans if plan.state in ("complete", "applied")]) == 1:
        return finished[0]
    if not re.fullmatch("[0-9A-Z]{26}", plan_id):
        return None
    with suppress(Error):
        return PlanStore(repo).find_plan(plan_id)
    if not (name := find_plan_name(repo, commit, plan_id)):
        return None
    # A later commit has deleted the record.
    options = ("-1", "--no-show-signature", "--format=%H", "--diff-filter=AM", "--full-history")
    return PlanStore(repo).load_plan_at(name, repo.git("log", *options, "HEAD", "--", get_record_path(name)) or commit)


def _list_added_plans(repo: Repo, commit: str) -> list[Plan]:
    objects, plans = repo.objects, []
    if len(parents := objects.get_parents(commit)) != 1:
        return []
    before, after = (objects.get_entry(objects.get_tree_id(side), PLANS_DIR) for side in (parents[0], commit))
    changes = list(objects.diff_trees(before.id if before else EMPTY_TREE, after.id)) if after else []
    for name, old, new in changes if len(changes) <= MAX_CHANGED_RECORDS else ():
        with suppress(Error):  # for example, a draft
            added = record.read_record(repo, new.id, name) if new else None
            if added and not (old and added.id.encode() in objects.read_object(old.id)):
                suffix = f"-{get_short_id(added.id)}"
                plans.append(Plan(repo, name.rpartition(".")[0].removesuffix(suffix) + suffix, added, None))
    return plans
