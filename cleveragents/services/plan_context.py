"""The context of a locked plan: its journal, its configuration and its workspaces."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Self

from cleveragents.agent.limits import RunLimits, SharedBudget
from cleveragents.agent.state import AgentState
from cleveragents.agent.tool_executor import get_interrupted_ref
from cleveragents.core import files, redaction, signals, tracing
from cleveragents.core.config import Config
from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand, PlanRunningError
from cleveragents.core.events import EventBus, Listener
from cleveragents.core.yaml_files import to_snake_case
from cleveragents.definitions import templates, trust
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry
from cleveragents.definitions.schemas import DEFINITION_KINDS, AutomationProfile
from cleveragents.git.fast_forward import remove_stale_locks
from cleveragents.git.pins import ObjectPins
from cleveragents.git.repo import Repo
from cleveragents.git.uncommitted import register_included_secrets
from cleveragents.plans import user_worktree
from cleveragents.plans.local import options
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import INTERRUPTED_REASON, DecisionRecord, PlanStrategy, PlanUsage
from cleveragents.plans.review import build_access_policy
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.sandbox.recovery import recover_idle_slots
from cleveragents.services.workspace_factory import WorkspaceFactory, create_plan_workspace_factory
from cleveragents.tools.permissions.approvals import ApprovalAnswer, ApprovalManager
from cleveragents.tools.permissions.screening import ALLOW_SECRET_COMMAND
from cleveragents.tools.workspace import AccessMode, Workspace

SHARED_BUDGET_VARIABLE = "CLEVERAGENTS_SHARED_BUDGET"  # set for a subplan's process


@dataclass(frozen=True)
class UserInterface:
    on_event: Listener
    # Both are None in a non-interactive run.
    confirm: Callable[[str], bool] | None = None
    choose: Callable[[str, str], ApprovalAnswer] | None = None


NON_INTERACTIVE = UserInterface(lambda event: None)


def get_recorded_settings(config: Config) -> dict[str, Any]:
    """Return the settings to store in the record. They are informational: the local config always applies."""
    keys = ("plan.max_turns", "plan.max_cost", "plan.max_time", "sandbox.mode", "sandbox.network")
    return {key: config[key] for key in keys}


def load_plan_config(plan: Plan) -> Config:
    return Config(plan.repo.root, options.load_local_state(plan, "settings"), options.load_local_state(plan, "project"))


def configure_redaction(repo: Repo, config: Config) -> None:
    """Register the repo's secrets from `.worktreeinclude`, and its false positives if its settings are trusted."""
    register_included_secrets(repo.root)
    allow_false_positives(repo, config)


def allow_false_positives(repo: Repo, config: Config) -> None:
    if not trust.filter_untrusted(repo, trust.list_config_requests(config)):
        redaction.allow_labels(config["core.allowed_secrets"])


def acquire_plan_lock(plan: Plan, timeout_seconds: float = 0.3) -> BinaryIO:
    """Lock `plan`, or raise PlanRunningError. The default timeout is enough for `plan list` to probe the lock."""
    if not (lock_file := files.acquire_lock(plan.local_dir / "lock", timeout_seconds)):
        hint = t"Watch it with {PlanCommand('trace', '--follow', plan_id=plan.short_id)}, or stop it with `plan pause`."
        raise PlanRunningError(f"Plan {plan.name} is running in another process.", hint)
    return lock_file


class PlanContext(ExitStack):
    """The runtime state of a plan. Use it only while the plan's lock is held."""

    def __init__(self, plan: Plan, ui: UserInterface, is_new: bool = False, is_closing: bool = False) -> None:
        super().__init__()
        self.plan, self.ui = plan, ui
        self._start_time = time.monotonic()
        if not is_new:  # `resolve_action` has done this for a new plan
            configure_redaction(plan.repo, Config(plan.repo.root) if is_closing else self.config)
        journal = self._replay_journal(is_closing)
        # A start and a rewind commit before they write to the journal, so a crash in between leaves the journal behind.
        if not is_new and len(self.agent_state.decisions.entries) < len(plan.record.decisions):
            journal.archive_file("behind")
            journal = self._replay_journal(is_closing)
        if not is_new and not is_closing:
            remedy = "Remove it from the file on the plan's branch."
            _require_no_credential(plan.record.model_dump(), plan.record_path, remedy)
        tracers = self.enter_context(tracing.trace_plan(plan.record.id, plan.name, plan.record.action))
        self.events = self.approvals.events = EventBus(
            journal.append_event, self.agent_state.apply_event, self.approvals.apply_event, ui.on_event, *tracers
        )
        self.pins = ObjectPins(plan.repo)
        self.callback(self.pins.close)
        self.callback(journal.close)
        self.callback(self.events.close)
        if not is_new and not journal.path.exists():
            self._restore_from_record()

    def __enter__(self) -> Self:
        return self

    @cached_property
    def config(self) -> Config:
        return load_plan_config(self.plan)

    def reload_config(self) -> None:
        self.__dict__.pop("config", None)

    @cached_property
    def definitions(self) -> PinnedDefinitions:
        stored_entries = options.load_local_state(self.plan, "definitions")
        pinned = {key: DefinitionEntry(*fields) for key, fields in stored_entries.items()}
        return PinnedDefinitions(DefinitionRegistry(self.plan.repo), pinned, self.plan.record.definitions)

    @property
    def profile(self) -> AutomationProfile:
        name = self.config["plan.automation_profile"]
        profile: AutomationProfile = self.definitions.get_definition("automation-profile", name)
        return profile

    def expand_variables(self, data: Any) -> Any:
        """Expand in `data` only the `${VAR}` references that the plan's own definitions contain."""
        if not templates.find_variables(data):
            return data
        try:
            return templates.expand_variables(data, variable_names=self._variable_names)
        except ValueError as error:
            raise Error("bad_definition", f"{self.plan.record.action}: {error}.", "Set it.", EXIT_USAGE) from None

    def mask_variables(self, data: Any) -> Any:
        """Replace the values of the definitions' variables in `data` with their `${VAR}` references."""
        return self.definitions.mask_variables(data)

    @cached_property
    def _variable_names(self) -> set[str]:
        values = []
        for kind, name in (key.split(" ", 1) for key in self.plan.record.definitions):
            if kind in DEFINITION_KINDS and (lazy_keys := DEFINITION_KINDS[kind].lazy_keys):
                entry = self.definitions.get_entry(kind, name)
                values += [value for key, value in entry.data.items() if to_snake_case(key) in lazy_keys]
        return templates.find_variables(values)

    @cached_property
    def limits(self) -> RunLimits:
        budget_path = os.environ.get(SHARED_BUDGET_VARIABLE)
        shared_budget = SharedBudget(Path(budget_path)) if self.plan.record.parent and budget_path else None
        return RunLimits.from_config(self.config, self.agent_state.priced_cost_usd, shared_budget)

    @cached_property
    def workspace(self) -> Workspace:
        """The workspace whose commits are added to the plan's branch."""
        plan, factory = self.plan, self.create_workspace_factory()
        access_mode = AccessMode.READ_ONLY if plan.record.read_only else AccessMode.WRITE
        workspace = self.enter_context(factory.open_workspace(plan.head, access_mode, plan.append_commit))
        workspace.decision_gate = self.profile.decisions
        return workspace

    def create_workspace_factory(self) -> WorkspaceFactory:
        """Return a factory with the plan's current settings, allowances and base."""
        return create_plan_workspace_factory(self.plan, self.config, self.definitions, self.approvals, self.pins)

    def save_record(self, subject: str, **changes: Any) -> None:
        """Commit the record under `subject`, with `changes` and the agent's current state and usage."""
        plan, state = self.plan, self.agent_state
        fields = self.mask_variables({"todos": state.todos, "answers": self.approvals.answer_log}) | {
            "decisions": self.build_decision_records(state.decisions.entries),
            "usage": PlanUsage(**state.usage),
            "steps": state.step_count,
            "turns": state.turn_count,
            "models": list(dict.fromkeys(self.mask_variables(state.models))),
            "failures": dict(state.failure_counts),
        }
        if plan.state == "processing" and changes.get("processing_state") not in (None, "processing"):
            fields["seconds"] = round(plan.record.seconds + time.monotonic() - self._start_time, 1)
        fields |= redaction.redact_data(changes)  # the in-memory record is printed too
        old_status, old_tip = (plan.record.phase, plan.state), plan.tip
        with signals.defer_signals():
            strategy = PlanStrategy(**self.mask_variables(state.strategy)) if state.strategy else None
            plan.save_record(subject, **fields, strategy=strategy)
            phase, reason = plan.record.phase, plan.record.reason
            if (phase, plan.state) != old_status:
                self.events.emit_event("state", phase=phase, state=plan.state, reason=reason, commit=plan.head)
            elif plan.tip != old_tip:
                self.events.emit_event("saved", commit=plan.head)
            if "workspace" in self.__dict__:
                if self.workspace.code_tree == plan.get_code_tree():
                    self.workspace.worktree.commit = plan.head
                else:
                    self.workspace.reset_worktree(plan.head)

    def build_decision_records(self, decisions: list[dict[str, Any]]) -> list[DecisionRecord]:
        return [DecisionRecord.model_construct(**item) for item in self.mask_variables(decisions)]

    def record_decision(self, type: str, question: str, chosen: str, **extra_fields: Any) -> None:
        """Record a decision that no model made."""
        decision = {"type": type, "question": question, "chosen": chosen, **extra_fields}
        self.events.emit_event("decision", made=decision, commit=self.plan.head)

    def record_subplan_usage(self, subplan: Plan, message: str = "") -> None:
        """Add the usage of `subplan` to this plan's usage."""
        usage = subplan.record.usage.model_dump()
        self.events.emit_event("subplan", id=subplan.record.id, plan=subplan.name, news=message, spent=usage)

    def _replay_journal(self, is_closing: bool) -> Journal:
        self.agent_state, self.approvals = AgentState(), ApprovalManager(self.ui.choose)
        journal, remedy = Journal(self.plan.local_dir), "Move that file away, and the plan resumes from its record."
        for event in journal.read_events():
            if not is_closing:
                _require_no_credential(event, str(journal.path), remedy)
            self.agent_state.apply_event(event)
            self.approvals.apply_event(event)
        return journal

    def _restore_from_record(self) -> None:
        """Start a new conversation from the record, for a plan that has no journal, such as a fetched one."""
        record = self.plan.record
        data = record.model_dump(include={"strategy", "decisions", "todos", "answers"})
        counts = record.model_dump(include={"steps", "turns", "models", "failures"})
        if record.summary:
            data["report"] = {"status": "done", "summary": record.summary, "evidence": record.evidence}
            data["report"] |= {} if record.output is None else {"output": record.output}
        self.events.emit_event("restored", data=data, usage=record.usage.model_dump(), counts=counts)


@contextmanager
def open_plan_context(
    plan: Plan, ui: UserInterface, timeout_seconds: float = 0.3, is_closing: bool = False
) -> Iterator[PlanContext]:
    """Lock an existing `plan`, recover from any crash, commit the user's manual edits, and yield its context."""
    repo = plan.repo
    with acquire_plan_lock(plan, timeout_seconds), redaction.open_scope():
        remove_stale_locks([repo.common_dir / f"refs/heads/{plan.branch}.lock"])
        (plan := PlanStore(repo).load_plan(plan.name)).fast_forward_branch()
        if plan.state == "processing":
            _recover_interrupted_changes(plan)
        if edits := user_worktree.commit_edits(plan):
            plan = PlanStore(repo).load_plan(plan.name)
        with PlanContext(plan, ui, is_closing=is_closing) as context:
            if edits:
                context.events.emit_note("Committed the edits made by hand in the plan's worktree.")
            if edits and edits.omitted:
                context.events.emit_event("left_out", paths=edits.omitted)
            if plan.state == "processing":
                context.save_record("Note the interruption", processing_state="paused", reason=INTERRUPTED_REASON)
            yield context


def _recover_interrupted_changes(plan: Plan) -> None:
    repo = plan.repo
    configure_redaction(repo, load_plan_config(plan))
    recover_idle_slots(repo)
    ref = get_interrupted_ref(plan.record.id, plan.head)
    if saved_commit := repo.list_refs(ref).get(ref):
        objects, policy = repo.objects, build_access_policy(plan)
        paths = [item.path for item in objects.diff_trees(*map(objects.get_tree_id, (plan.head, saved_commit)))]
        # Changes that are denied or need approval stay at `ref`, for the user to inspect.
        if not any(policy.get_denial_reason(path) or policy.get_approval_topic(path) for path in paths):
            plan.append_commit(plan.head, saved_commit)
            repo.update_ref(ref, None, saved_commit)


def _require_no_credential(data: Any, source: str, remedy: str) -> None:
    """Raise if `data` contains a credential, which a run would send to a model or commit."""
    if (redacted := redaction.redact_data(data)) != data:
        before, after = (set(redaction.PLACEHOLDER.findall(str(data))) for data in (data, redacted))
        label = min(after - before or after).removeprefix("[REDACTED:").removesuffix("]")
        hint = f"{remedy} If it is a false positive: {ALLOW_SECRET_COMMAND.replace('LABEL', label)}"
        raise Error("stored_credential", f"{source} contains a credential ({label}).", hint)
