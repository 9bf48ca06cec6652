"""Drafts: plan files that the user writes. An adopted draft becomes the plan's record and keeps its comments."""

import re
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any, Literal

from cleveragents.core import files, redaction, yaml_files
from cleveragents.core.constants import PLANS_DIR
from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand
from cleveragents.core.yaml_files import LenientModel, define_field
from cleveragents.git.repo import Repo, format_single_line
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.record import AdoptedFile
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.creation import action_resolver, branch
from cleveragents.services.creation.action_resolver import ResolvedPlan


class PlanDraft(LenientModel):
    """A plan file as the user writes it."""

    goal: str = define_field("What to do.", min_length=1)
    title: str = define_field("Defaults to the first line of the goal.", "")
    definition_of_done: str = define_field("When the work is finished.", "")
    checks: list[str] = define_field("Commands that must pass. Defaults to the `plan.checks` setting.", [])
    invariants: list[str] = define_field("Rules that must hold.", [])
    execution_actor: str | None = define_field("An actor or `provider/model`. If omitted, the default model.", None)
    processing_state: Literal["draft", "queued"] = define_field(
        "A trigger or `watch` starts only one that is queued.", "queued"
    )
    format: Literal[1] = define_field("The plan file format.", 1)


def create_draft(repo: Repo, title: str) -> Path:
    if not (title := format_single_line(title, 200)):
        raise Error("bad_goal", "The title is empty.", 'Say what to do: cleveragents plan new "TITLE"', EXIT_USAGE)
    path = repo.root / PLANS_DIR / f"{branch.slugify_title(title)}.yaml"
    if path.exists() or path.resolve() != path:
        message = f"{path} exists, or is reached through a link."
        raise Error("already_exists", message, "Choose another title.", EXIT_USAGE)
    template = Template((files.TEMPLATES_DIR / "draft.yaml").read_text())
    files.write_atomically(path, template.substitute(title=title).encode())
    return path


def parse_draft(text: str, source: str) -> PlanDraft | None:
    """Return the draft in `text`, or None if `text` is already a plan record."""
    data = yaml_files.parse_yaml(text, source)
    if isinstance(data, dict) and "id" in data:
        return None
    return yaml_files.validate_document(PlanDraft, data or {}, text, source)


def find_adopting_plan(repo: Repo, path: str, text: str) -> str | None:
    """Return the name of the open plan that adopted `path`, if any. Raise if `text` differs from what it adopted."""
    for plan in PlanStore(repo).list_open_plans():
        if (adopted := plan.record.adopted) and adopted.file == path:
            if adopted.blob != _write_blob(repo, path, text):
                message = f"{path} was changed after plan {plan.name} adopted it."
                hint = t"Send guidance with {PlanCommand('prompt', 'TEXT', plan_id=plan.short_id)}, or cancel the plan."
                raise Error("already_exists", message, hint, EXIT_USAGE)
            return plan.name
    return None


def _write_blob(repo: Repo, path: str, text: str) -> str:
    """Write `text` as the blob that `git add` would create for `path`, and return its id."""
    file = repo.root / path
    if file.is_file() and file.read_text("utf-8-sig", "replace") == text.replace("\r\n", "\n"):
        return repo.git("hash-object", "-w", "--", path)
    return repo.objects.write_object(text.encode())


def resolve_draft(repo: Repo, path: str, text: str, options: PlanOptions) -> ResolvedPlan:
    """Resolve the draft `text`. `path` is relative to the repo's root, and `options` override the draft's keys."""
    draft = parse_draft(text, path)
    assert draft
    if secrets := redaction.find_secrets(text):
        line = text.count("\n", 0, secrets[0].start) + 1
        message = f"{path}:{line} contains a credential ({secrets[0].label})."
        raise Error("credential", message, "Remove it.", EXIT_USAGE)
    actors = {"execution_actor": draft.execution_actor} if draft.execution_actor and not options.model else {}
    options = replace(options, invariants=options.invariants or draft.invariants, actors=actors | options.actors)
    options = options if options.checks else replace(options, checks=draft.checks, directory="")
    arguments = {"goal": draft.goal}
    resolved = action_resolver.resolve_action(repo, action_resolver.DEFAULT_ACTION, [], arguments, options)[0]
    fields: dict[str, Any] = {key: value for key in ("title", "definition_of_done") if (value := getattr(draft, key))}
    # Only a file in PLANS_DIR can become a record. Any other is only read.
    if re.fullmatch(rf"{re.escape(PLANS_DIR)}/[A-Za-z0-9_][\w-]*\.ya?ml", path, re.ASCII):
        fields["adopted"] = AdoptedFile(file=path, blob=_write_blob(repo, path, text))
    return replace(resolved, fields=resolved.fields | fields)
