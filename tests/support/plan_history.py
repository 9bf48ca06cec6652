"""Synthetic plan records, written with `git fast-import` because running thousands of plans would take hours."""

import subprocess
import time

from cleveragents.plans.record import PlanRecord

ULID_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"


def format_plan_id(number):
    return "01K" + "0" * 16 + "T" + "".join(ULID_ALPHABET[number >> shift & 31] for shift in range(25, -1, -5))


def format_plan_name(number):
    return f"task-{number}-{format_plan_id(number)[-6:].lower()}"


def format_plan_path(number):
    return f".cleveragents/plans/{format_plan_name(number)}.yaml"


def render_record(number, base, cost=0.25, **fields):
    defaults = {
        "format": 1,
        "id": format_plan_id(number),
        "title": f"Task {number}",
        "phase": "execute",
        "processing_state": "complete",
        "goal": f"Task {number}",
        "definition_of_done": "The task is done",
        "action": "local/tidy",
        "strategy_actor": "openai/small",
        "execution_actor": "openai/small",
        "automation_profile": "trusted",
        "usage": {"input_tokens": 1000, "output_tokens": 100, "cost_usd": cost},
        "seconds": 60,
        "created": "2026-01-02T03:04:05Z",
        "target": "main",
        "base": base,
    }
    return PlanRecord.model_validate(defaults | fields).render_yaml()


def encode_commit(ref, message, files, parent=None, merge_parent=None, mark=None):
    """Return one `commit` command of a fast-import stream, as bytes."""
    lines = [
        f"commit {ref}",
        *[f"mark :{mark}"] * bool(mark),
        f"committer T <t@example.invalid> {time.time():.0f} +0000",
    ]
    lines += [f"data {len(message.encode())}", message, *[f"from {parent}"] * bool(parent)]
    lines += [f"merge {merge_parent}"] * bool(merge_parent)
    contents = (b"M 100644 inline %s\ndata %d\n%s\n" % (path.encode(), len(data), data) for path, data in files.items())
    return "\n".join([*lines, ""]).encode() + b"".join(contents)


def run_fast_import(root, commits):
    subprocess.run(["git", "fast-import", "--quiet"], cwd=root, input=b"".join(commits), check=True)


class HistoryBuilder:
    """Adds plans to a repo, numbered from 1. Each plan is a dict of fields that override the default record."""

    def __init__(self, project):
        self.project, self.base, self.count = project, project.run_git("rev-parse", "HEAD"), 0

    def add_merged_plans(self, *plans):
        self.project.commit_files(dict(map(self._render_next_plan, plans)), "Earlier plans")

    def add_plan_branches(self, *plans, ref_prefix="refs/heads", files=None):
        commits = []
        for fields in plans:
            file, text = self._render_next_plan(fields)
            ref = f"{ref_prefix}/cleveragents/{format_plan_name(self.count)}"
            commits.append(
                encode_commit(ref, "Plan\n\nState: execute/complete\n", {file: text} | (files or {}), self.base)
            )
        run_fast_import(self.project.root, commits)

    def _render_next_plan(self, fields):
        self.count += 1
        return format_plan_path(self.count), render_record(self.count, self.base, **fields)
