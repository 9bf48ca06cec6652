"""`doctor`: diagnosing problems with this machine or repo, each with its fix."""

import os
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from cleveragents.core import config, files
from cleveragents.core.config import Config
from cleveragents.core.errors import Error
from cleveragents.definitions import trust
from cleveragents.definitions.registry import DefinitionRegistry
from cleveragents.git.checkouts import list_worktrees
from cleveragents.git.process import Git
from cleveragents.git.repo import DEFAULT_IDENTITY, RESCUE_REF_PREFIX, Repo, require_recent_git
from cleveragents.plans import user_worktree
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.providers.factory import select_model
from cleveragents.sandbox.runner import choose_backend, probe_backend
from cleveragents.services.execution.actor_factory import build_provider_settings
from cleveragents.services.maintenance import audit
from cleveragents.services.maintenance.damage import find_damage
from cleveragents.services.merge.hook_sources import HOOKS, HookSources
from cleveragents.services.triggers import install

MIN_FREE_DISK_BYTES = 2**30
Status = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class DiagnosticResult:
    name: str
    status: Status
    detail: str
    fix: str = ""
    file: str | None = None
    line: int | None = None
    severity: str | None = None


def run_diagnostics(directory: Path) -> list[DiagnosticResult]:
    repo = None

    def check_repository() -> Iterator[DiagnosticResult]:
        nonlocal repo
        repo = Repo(directory)
        yield DiagnosticResult("repository", "ok", str(repo.root))
        if repo.identities[0] == DEFAULT_IDENTITY:
            fix = "Set user.name and user.email with `git config --global`."
            yield DiagnosticResult("identity", "warning", f"git has none, so commits are by {DEFAULT_IDENTITY}.", fix)

    results = _run_diagnostic("git", lambda: [DiagnosticResult("git", "ok", require_recent_git(Git(directory)))])
    results += _run_diagnostic("repository", check_repository)
    results += _run_diagnostic("config", partial(_check_config, repo))
    results += _run_diagnostic("definitions", partial(_check_definitions, repo))
    results += _run_diagnostic("sandbox", partial(_check_sandbox, repo))
    results += _run_diagnostic("keys", partial(_check_api_keys, repo))
    if repo:
        results += _run_diagnostic("hooks", partial(_check_hooks, repo))
        results += _run_diagnostic("state", partial(_check_state, repo))
    return results


def _run_diagnostic(name: str, diagnose: Callable[[], Iterable[DiagnosticResult]]) -> list[DiagnosticResult]:
    try:
        return list(diagnose())
    except Error as error:
        return [DiagnosticResult(name, "problem", error.message, error.hint)]


def _check_config(repo: Repo | None) -> Iterator[DiagnosticResult]:
    settings = Config(repo.root if repo else None)
    for key in config.SETTING_SPECS:
        settings[key]  # raises if the value is invalid
    if repo:
        trust.require_trust(repo, trust.list_config_requests(settings))
    for key in settings.ignored_keys:
        fix = f"Set it in {config.get_user_config_path()}."
        yield DiagnosticResult("config", "warning", f"{key} is ignored in {settings.repo_file}.", fix)
    yield DiagnosticResult("config", "ok", "valid")


def _check_definitions(repo: Repo | None) -> Iterator[DiagnosticResult]:
    registry, settings = DefinitionRegistry(repo), Config(repo.root if repo else None)
    errors = {error.message: error for error in audit.find_definition_errors(registry, settings)}
    yield from (DiagnosticResult("definitions", "problem", error.message, error.hint) for error in errors.values())
    entries = audit.list_custom_entries(registry)
    for finding in (finding for entry in entries for finding in audit.audit_entry(entry)):
        status: Status = "warning"
        fix = "Make sure that it is intended."
        if finding.is_credential:
            status, fix = "problem", "Write ${VARIABLE} there, and revoke it if it was committed."
        detail = f"{finding.file}:{finding.line_number}: {finding.severity}: {finding.description}"
        yield DiagnosticResult("definitions", status, detail, fix, finding.file, finding.line_number, finding.severity)
    if repo and (requests := trust.filter_untrusted(repo, trust.list_registry_requests(registry))):
        sources = ", ".join(request.source for request in requests)
        yield DiagnosticResult("definitions", "warning", f"Not trusted: {sources}", "cleveragents trust")
    yield DiagnosticResult("definitions", "ok", f"{len(entries)} read")


def _check_sandbox(repo: Repo | None) -> Iterator[DiagnosticResult]:
    mode = Config(repo.root if repo else None)["sandbox.mode"]
    linux_fix = "Install bubblewrap, and allow unprivileged user namespaces."
    fix = linux_fix if sys.platform == "linux" else "Use --sandbox off."
    if mode == "off":
        fix = "cleveragents config unset sandbox.mode"
        yield DiagnosticResult("sandbox", "warning", "off: commands run unconfined.", fix)
    elif mode != "auto" and (reason := probe_backend(mode)):
        yield DiagnosticResult("sandbox", "problem", f"{mode} does not work here: {reason}", fix)
    elif backend := (choose_backend() if mode == "auto" else mode):
        yield DiagnosticResult("sandbox", "ok", backend)
    else:
        backends = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
        reason = "; ".join(f"{name}: {probe_backend(name)}" for name in backends)
        detail = f"None works here ({reason}), so each command needs your approval."
        yield DiagnosticResult("sandbox", "warning", detail, fix)


def _check_api_keys(repo: Repo | None) -> Iterator[DiagnosticResult]:
    settings = Config(repo.root if repo else None)
    model = select_model(settings["provider.model"], build_provider_settings(settings))
    yield DiagnosticResult("keys", "ok", f"set for {model} (not tried)")


def _check_hooks(repo: Repo) -> Iterator[DiagnosticResult]:
    sources = HookSources(repo)
    for path in (sources.directory / name for name in HOOKS):
        if path.exists() and not os.access(path, os.X_OK):
            detail = f"{path} is not executable, so it is skipped."
            yield DiagnosticResult("hooks", "warning", detail, f"chmod +x {path}")
    events = {entry.data.get("on") for entry in DefinitionRegistry(repo).list_entries("trigger", include_packs=False)}
    statuses = install.list_hook_statuses(repo)
    if missing_events := [hook["event"] for hook in statuses if hook["event"] in events and not hook["installed"]]:
        detail = f"Triggers need hooks that are not installed: {', '.join(missing_events)}"
        yield DiagnosticResult("hooks", "warning", detail, "cleveragents hooks install")
    active_hooks = ", ".join(name for name in HOOKS if sources.is_installed(name, []))
    yield DiagnosticResult("hooks", "ok", f"run at apply: {active_hooks}" if active_hooks else "no commit hooks")


def _check_state(repo: Repo) -> Iterator[DiagnosticResult]:
    store = PlanStore(repo)
    plans = store.list_plans(include_merged=False)
    for error in find_damage(repo, store).values():
        yield DiagnosticResult("state", "problem", error.message, error.hint)
    for plan in plans:
        if plan.state == "processing" and not plan.is_running:
            fix = f"cleveragents plan execute {plan.short_id}"
            yield DiagnosticResult("state", "warning", f"{plan.name} was interrupted.", fix)
        try:
            deque(Journal(plan.local_dir).read_events() if plan.is_open else (), maxlen=0)
        except Error as error:
            yield DiagnosticResult("state", "problem", error.message, error.hint)
    for path in list_worktrees(repo):
        if user_worktree.is_user_worktree(path) and not path.exists():
            yield DiagnosticResult("state", "warning", f"The worktree {path} was deleted by hand.", "cleveragents gc")
    if (repo.git_dir / "index.lock").exists():
        fix = f"If no git is running, remove {repo.git_dir}/index.lock."
        yield DiagnosticResult("state", "warning", "The index is locked.", fix)
    directory = next(path for path in (files.get_state_dir(), *files.get_state_dir().parents) if path.exists())
    if not os.access(directory, os.W_OK):
        fix = "Set XDG_STATE_HOME to a writable directory."
        yield DiagnosticResult("state", "problem", f"{directory} is not writable.", fix)
    elif (free_bytes := shutil.disk_usage(directory).free) < MIN_FREE_DISK_BYTES:
        detail = f"Only {free_bytes // 2**20} MiB are free in {directory}."
        yield DiagnosticResult("state", "warning", detail, "cleveragents gc")
    open_count, rescue_ref_count = sum(plan.is_open for plan in plans), len(repo.list_refs(RESCUE_REF_PREFIX))
    yield DiagnosticResult("state", "ok", f"{open_count} open plans, {rescue_ref_count} refs under {RESCUE_REF_PREFIX}")
