"""Matching an event to triggers, and starting their plans."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from cleveragents.core import config, files
from cleveragents.core.constants import BRANCH_PREFIX
from cleveragents.core.errors import EXIT_FAILED, EXIT_USAGE, Error, strip_plan_commands
from cleveragents.definitions import templates
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry
from cleveragents.git.forge.remote import OWN_PUSH_VARIABLE
from cleveragents.plans.local import notices
from cleveragents.plans.local.options import PlanOptions
from cleveragents.services.creation import action_resolver, drafts
from cleveragents.services.creation.action_resolver import ResolvedPlan
from cleveragents.services.plan_context import NON_INTERACTIVE, UserInterface
from cleveragents.services.plan_service import PlanService
from cleveragents.services.triggers import gates, unattended
from cleveragents.services.triggers.trigger_events import TriggerEvent
from cleveragents.tools.permissions.allowances import is_glob_match
from cleveragents.tools.permissions.paths import is_record_path


def dispatch_event(event: TriggerEvent, ui: UserInterface) -> list[str]:
    """Return the names of the plans that `event` starts. A gate's failure raises; any other is posted as a notice."""
    repo, plan_names = event.repo, []
    if (event.branch or "").startswith(BRANCH_PREFIX):
        return []
    registry = DefinitionRegistry(repo)
    entries = {entry.name: entry for entry in registry.list_entries("trigger", include_packs=False)}
    for path, (_, error) in registry.load_errors.items():
        if event.name.encode() in path.read_bytes():  # the invalid file may define a gate for this event
            _report_error(event, error, is_gate=event.name.startswith("pre-"))
    for entry in (entry for entry in entries.values() if event.name in entry.text):
        is_gate = event.name.startswith("pre-") and entry.data.get("gate") is not False
        if not is_gate and OWN_PUSH_VARIABLE in os.environ:
            continue
        try:
            if entry.static_definition.on == event.name and (paths := _match_trigger_paths(entry, event)) is not None:
                PinnedDefinitions(registry).pin_entry(entry)
                if is_gate:
                    _run_gate(entry, event, paths, ui)
                else:
                    plan_names += _start_plans(entry, event, paths)
        except Error as error:
            outcome = "stopped this" if is_gate else "could not start"
            error.message = f"The trigger {entry.name} {outcome}. {error.message}"
            _report_error(event, error, is_gate)
    return plan_names


def start_draft(event: TriggerEvent, path: str, text: str) -> Iterator[str]:
    """Start the draft at `path` if its state is `queued`, once for each distinct `text`. Yield the plan's name."""
    draft = drafts.parse_draft(text, path)
    is_pending = draft and draft.processing_state == "queued" and not drafts.find_adopting_plan(event.repo, path, text)
    if is_pending and _claim_trigger_key(event, f"{path} {text}"):
        options = PlanOptions(base=event.new_commit, target=event.branch, is_queued=True)
        yield _queue_plan(drafts.resolve_draft(event.repo, path, text, options), options, path)


def _match_trigger_paths(entry: DefinitionEntry, event: TriggerEvent) -> list[str] | None:
    """Return the changed paths that match the trigger, or None if it does not apply to `event`."""
    trigger = entry.static_definition
    if trigger.branches and not any(fnmatchcase(event.branch or "", glob) for glob in trigger.branches):
        return None
    paths = [path for path in event.changed_paths if is_record_path(path) == trigger.plan_files]
    paths = [path for path in paths if not trigger.paths or is_glob_match(path, trigger.paths)]
    needs_match = event.changed_paths or trigger.paths or trigger.plan_files
    return None if needs_match and not paths else paths


def _start_plans(entry: DefinitionEntry, event: TriggerEvent, paths: list[str]) -> list[str]:
    repo, objects = event.repo, event.repo.objects
    if entry.definition.plan_files:
        plan_names: list[str] = []
        for path in paths:
            if blob := objects.get_entry(objects.get_tree_id(event.new_commit), path):
                try:
                    plan_names += start_draft(event, path, config.decode_text(objects.read_object(blob.id), path))
                except Error as error:  # one invalid file does not block the others
                    _report_error(event, error, is_gate=False)
        return plan_names
    # Staged or saved changes get a new temporary commit each time, so their tree identifies a duplicate event.
    content_id = objects.get_tree_id(event.new_commit) if event.name in ("pre-commit", "change") else event.new_commit
    if not _claim_trigger_key(event, f"{entry.name} {content_id}"):
        return []
    base = None if event.name == "change" else event.new_commit
    options = PlanOptions(base=base, target=event.branch, include_uncommitted=event.name == "change", is_queued=True)
    resolved_plans = _resolve_trigger_action(entry, event, paths, options)
    return [_queue_plan(resolved, options, entry.name) for resolved in resolved_plans if resolved.repo is repo]


def _queue_plan(resolved: ResolvedPlan, options: PlanOptions, cause: str) -> str:
    with PlanService.create_plan(resolved, options, NON_INTERACTIVE) as context:
        plan = context.plan
    unattended.spawn_triggered_plan(plan, cause)
    return plan.name


def _run_gate(entry: DefinitionEntry, event: TriggerEvent, paths: list[str], ui: UserInterface) -> None:
    resolved = _resolve_trigger_action(entry, event, paths, gates.build_plan_options(event))[0]
    if findings := gates.run_gate(entry, event, resolved, ui):
        ui.on_event({"type": "note", "text": f"The gate {entry.name} passed. {findings}"})


def _resolve_trigger_action(
    entry: DefinitionEntry, event: TriggerEvent, paths: list[str], options: PlanOptions
) -> list[ResolvedPlan]:
    try:
        values = templates.render_value(entry.definition.args, event.build_template_variables(paths))
    except ValueError as error:
        raise Error("bad_definition", f"{entry.source}: {error}", "Correct the template.", EXIT_USAGE) from None
    arguments = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in values.items()
    }
    return action_resolver.resolve_action(event.repo, entry.definition.action, [], arguments, options)


def _claim_trigger_key(event: TriggerEvent, key: str) -> bool:
    marker_path = event.repo.local_dir / "triggered" / files.hash_values(key)
    marker_path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        marker_path.touch(exist_ok=False)
        return True
    return False


def _report_error(event: TriggerEvent, error: Error, is_gate: bool) -> None:
    if not is_gate:
        notices.post_notice(event.repo, f"{error.message} {error.hint}")
        return
    hint = strip_plan_commands(error.next_action) or "Fix it and try again."  # a gate's plan has been discarded
    command = "commit" if event.name == "pre-commit" else "push"
    raise Error(error.code, error.message, f"{hint} `git {command} --no-verify` skips the gate.", EXIT_FAILED)
