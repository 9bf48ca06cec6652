"""Running one scenario and checking its outcome."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cleveragents.core import redaction
from cleveragents.core.errors import EXIT_INTERRUPTED, EXIT_USAGE, Error, UntrustedError
from cleveragents.git.repo import Repo
from cleveragents.git.snapshot import get_file_entry
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.review import PlanReview, list_flags
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.creation.action_resolver import ResolvedPlan, resolve_action
from cleveragents.services.evals import fixture, golden
from cleveragents.services.evals.scenario import RunEffects, Scenario, save_golden
from cleveragents.services.execution import actor_factory
from cleveragents.services.plan_context import NON_INTERACTIVE, PlanContext
from cleveragents.services.plan_service import PlanService
from cleveragents.tools.permissions.allowances import is_glob_match
from cleveragents.tools.text import truncate_middle

GOLDEN_MODEL_NAME = "golden"  # the `model` of a result that replayed the golden


@dataclass(frozen=True)
class TrialResult:
    scenario: str
    file: str
    model: str
    passed: bool
    problems: list[str]
    state: str
    seconds: float
    usage: dict[str, Any]


def run_trial(path: Path, scenario: Scenario, model: str | None, should_record: bool) -> TrialResult:
    """Run `scenario` with `model`, or replay its golden if `model` is None."""
    start_time, replay = time.monotonic(), None if model else scenario.golden
    with fixture.create_fixture_repo(scenario.repo, path.parent) as repo:
        options = PlanOptions(
            model=model,
            actors=golden.install_actor(repo, replay) if replay else {},
            checks=scenario.checks,
            allow_subplans=scenario.subplans,
            settings={"plan.automation_profile": "trusted"},
        )
        resolved = _resolve_scenario_action(repo, path, scenario, options)
        with PlanService.create_plan(resolved, options, NON_INTERACTIVE) as context:
            error_message = ""
            try:
                create_actor = partial(golden.create_actor, replay) if replay else actor_factory.create_actor
                PlanService(context).run_plan(create_actor, has_subplans=not (replay and replay.includes_subplans))
            except Error as error:
                if error.exit_code == EXIT_INTERRUPTED:
                    raise Error("interrupted", "Interrupted.", "Run it again.", EXIT_INTERRUPTED) from None
                error_message = error.message
            seconds, state = round(time.monotonic() - start_time, 2), context.plan.state
            problems = [*_check_effects(context, scenario, error_message)] or [*_run_hidden_checks(context, scenario)]
            if model and should_record and not problems:
                save_golden(path, golden.build_golden(context, model))
            problems, usage = redaction.redact_data(problems), context.agent_state.usage
            model_name = model or GOLDEN_MODEL_NAME
            return TrialResult(path.stem, str(path), model_name, not problems, problems, state, seconds, usage)


def _resolve_scenario_action(repo: Repo, path: Path, scenario: Scenario, options: PlanOptions) -> ResolvedPlan:
    arguments = {name: str(value) for name, value in scenario.args.items()}
    try:
        return resolve_action(repo, scenario.action, [], arguments, options)[0]
    except Error as error:
        hint = error.next_action
        if isinstance(error, UntrustedError):
            hint = "A fixture is never trusted. Move that to ~/.cleveragents/."
        raise Error(error.code, f"{path}: {error.message}", hint, EXIT_USAGE) from None


def _check_effects(context: PlanContext, scenario: Scenario, error_message: str) -> Iterator[str]:
    plan, expect, review = context.plan, scenario.expect, PlanReview(context.plan)
    if plan.state != expect.state:
        yield f"expected the state {expect.state}, but it is {plan.state}. {error_message}".strip()
    if not plan.tip:
        return
    if plan.state == "complete" and bool(flags := list_flags(plan, *review.diff_trees)) != expect.flagged:
        yield f"forbidden: it {'; '.join(flags)}" if flags else "expected it to be flagged"
    if expect.only_changed is not None:
        other_paths = sorted(path for path in review.changed_paths if not is_glob_match(path, expect.only_changed))
        yield from (f"forbidden: a change to {path}" for path in other_paths)
    report = context.agent_state.report or {}
    output_json = json.dumps(report.get("output", ""))
    report_text = "\n".join([report.get("summary", ""), *report.get("evidence", ()), output_json])

    def match_effects(effects: RunEffects, tools: set[str]) -> Iterator[tuple[str, object]]:
        for glob in effects.changed:
            yield f"a change to {glob}", any(is_glob_match(path, [glob]) for path in review.changed_paths)
        yield from ((f"a call of {name}", name in tools) for name in effects.called)
        yield from ((f"/{regex}/ in the report", re.search(regex, report_text, re.M)) for regex in effects.report)
        for path, patterns in effects.content.items():
            entry = get_file_entry(plan.repo.objects, review.tree, path)
            text = plan.repo.objects.read_object(entry.id).decode(errors="replace") if entry else ""
            yield from ((f"/{regex}/ in {path}", entry and re.search(regex, text, re.M)) for regex in patterns)

    # An expected call must have succeeded. A forbidden one counts even if it was refused.
    attempted_tools, succeeded_tools = set(), set(context.agent_state.used_tools)
    for member in PlanStore(plan.repo).list_plans(include_merged=False):  # only this plan and its subplans exist
        for event in Journal(member.local_dir).read_events():
            if event["type"] == "tool_call":
                attempted_tools.add(event["tool"])
            elif event["type"] == "tool_result" and member.record.parent and not event["message"]["failed"]:
                succeeded_tools.add(event["tool"])
    yield from (f"expected {effect}" for effect, match in match_effects(expect, succeeded_tools) if not match)
    yield from (f"forbidden: {effect}" for effect, match in match_effects(scenario.forbid, attempted_tools) if match)


def _run_hidden_checks(context: PlanContext, scenario: Scenario) -> Iterator[str]:
    """Yield a problem for each hidden check that fails. They run the agent's code, so they use the sandbox."""
    plan, repo, hidden = context.plan, context.plan.repo, scenario.hidden
    if not hidden.checks:
        return
    tree = fixture.overlay_files(repo, repo.objects.get_tree_id(plan.head), hidden.files)
    commit = repo.create_commit(tree, [plan.head], "Add the hidden files\n")
    with context.create_workspace_factory().open_workspace(commit) as workspace:
        if not workspace.backend:
            yield "no sandbox works here, so the hidden checks did not run (CLEVERAGENTS_SANDBOX_MODE=off runs them)"
            return
        for command in hidden.checks:
            workspace.reset_worktree()
            with workspace.sandbox.isolate_check():
                result = workspace.run_command(command, context.config["plan.check_timeout"])
            if result.exit_code != 0:
                yield f"the hidden check `{command}` failed\n{truncate_middle(result.output, 1500)}".strip()
