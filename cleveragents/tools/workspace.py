"""The workspace that tools act on: a worktree, its sandbox, and the commits of its changes."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from cleveragents.core import signals
from cleveragents.core.config import Config
from cleveragents.core.errors import PlanCommand, SetupFailedError
from cleveragents.core.event_types import EventType
from cleveragents.core.events import EventBus
from cleveragents.core.stored_values import NETWORK_TOPIC, UNCONFINED_TOPIC
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.git.forge.sanitize import disable_closing_keywords
from cleveragents.git.objects import get_code_tree
from cleveragents.git.repo import format_commit_message
from cleveragents.sandbox import git_view
from cleveragents.sandbox.layout import CommandResult
from cleveragents.sandbox.system_secrets import register_system_secrets
from cleveragents.sandbox.worktree import Worktree
from cleveragents.tools.change_tracker import ChangeTracker
from cleveragents.tools.permissions.allowances import Allowances
from cleveragents.tools.permissions.approvals import APPROVAL_HINT, ApprovalManager
from cleveragents.tools.result import ToolResult
lazy from cleveragents.sandbox import runner
lazy from cleveragents.sandbox.dependencies.provisioner import BaseCommit

MAX_OUTPUT_CHARS = 50 * 1024
MAX_EVENT_PATHS = 100


class AccessMode(Flag):
    WRITE = 0
    STRATEGIZE = auto()  # read-only until the strategy is submitted
    READ_ONLY = auto()
    DISCARD_CHANGES = auto()  # commands can write, but their changes are reverted


class WorkspaceOpener(Protocol):
    def open_workspace(self, commit: str, access_mode: AccessMode = ...) -> AbstractContextManager[Workspace]: ...


class BranchUpdater(Protocol):
    def __call__(self, old_commit: str, new_commit: str, /) -> str:
        """Append `new_commit`, and return the new tip. That differs if the branch has moved from `old_commit`."""


class SubplanRunner(Protocol):
    def __call__(self, batch: Any, decision_fields: dict[str, Any], /) -> ToolResult: ...


@dataclass(frozen=True)
class SandboxSettings:
    mode: str
    network: bool
    setup: str | None
    pass_env: list[str]
    readable: list[str]

    @staticmethod
    def from_config(config: Config, definitions: list[Any]) -> SandboxSettings:
        """Return the settings, with the directories that the programs in `definitions` need to read."""
        programs = [*definitions, *(tool for item in definitions for tool in getattr(item, "inline_tools", ()))]
        program_paths = [path for item in programs for path in getattr(item, "readable", ())]
        return SandboxSettings(
            mode=config["sandbox.mode"],
            network=config["sandbox.network"],
            setup=config["sandbox.setup"],
            pass_env=config["sandbox.pass_env"],
            readable=[*config["sandbox.readable"], *program_paths],
        )


@dataclass(frozen=True)
class CommitResult:
    commit: str | None = None
    paths: list[str] = field(default_factory=list)
    omitted: dict[str, str] = field(default_factory=dict)
    reverted: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class Workspace:
    plan_id: str
    base: str  # the commit that the plan's own changes start from
    setup_base: str  # the user's own commit, which differs if `base` has another plan's edits
    worktree: Worktree
    sandbox_settings: SandboxSettings
    allowances: Allowances
    approvals: ApprovalManager
    definitions: PinnedDefinitions
    events: EventBus
    factory: WorkspaceOpener  # for concurrent work, or work at another commit
    advance_branch: BranchUpdater
    is_on_plan_branch: bool
    access_mode: AccessMode
    resources: ExitStack  # closed with the workspace
    decision_gate: str | float = "auto"
    run_subplans: SubplanRunner | None = None  # set in Execute, if the plan may have subplans
    max_output_chars: int = MAX_OUTPUT_CHARS
    network_run_count: int = 0  # any of these commands may have installed a package
    accessed_paths: set[str] = field(default_factory=set)  # read or modified by the current call
    _code_tree_cache: tuple[str, str] = ("", "")  # a tree, and its code tree
    _is_provisioned: bool = False
    _git_view_commit: str | None = None

    @property
    def is_strategizing(self) -> bool:
        return AccessMode.STRATEGIZE in self.access_mode

    @property
    def is_read_only(self) -> bool:
        return AccessMode.READ_ONLY in self.access_mode

    @property
    def is_writable(self) -> bool:
        return not (self.is_strategizing or self.is_read_only)

    @property
    def code_tree(self) -> str:
        objects, tree = self.worktree.repo.objects, self.worktree.tree
        cached_tree, code_tree = self._code_tree_cache
        if cached_tree != tree or not objects.get_loose_size(code_tree):  # no ref protects it from `git gc`
            self._code_tree_cache = tree, get_code_tree(objects, tree)
        return self._code_tree_cache[1]

    @cached_property
    def changes(self) -> ChangeTracker:
        return ChangeTracker(
            self.worktree, lambda path: self.sandbox.is_provisioned_path(path), self._get_denial_reason
        )

    @cached_property
    def backend(self) -> str | None:
        """The sandbox backend, or None if none works on this machine."""
        return runner.choose_backend() if self.sandbox_settings.mode == "auto" else self.sandbox_settings.mode

    @cached_property
    def sandbox(self) -> runner.Sandbox:
        settings = self.sandbox_settings
        self.events.emit_event("sandbox", backend=self.backend or "off", network=settings.network)
        register_system_secrets()
        git_view.create_view(self.worktree.repo, self.worktree.layout.git_view)
        return runner.Sandbox(
            self.backend or "off",
            self.worktree.layout,
            plan_id=self.plan_id,
            network=settings.network,
            setup=settings.setup,
            pass_env=settings.pass_env,
            readable=[Path(directory).expanduser() for directory in settings.readable],
            on_note=self.events.emit_note,
            base=BaseCommit(self._list_changes_since_setup_base, self._run_setup_on_base),
        )

    def _list_changes_since_setup_base(self) -> list[str]:
        objects = self.worktree.repo.objects
        base_tree = get_code_tree(objects, objects.get_tree_id(self.setup_base))
        return [change.path for change in objects.diff_trees(base_tree, self.code_tree)]

    def _run_setup_on_base(self) -> None:
        # The plan's goal may be to fix a setup that fails on the base.
        with self.factory.open_workspace(self.setup_base) as workspace, suppress(SetupFailedError):
            workspace.prepare_sandbox()

    @contextmanager
    def use_access_mode(self, access_mode: AccessMode) -> Iterator[None]:
        previous_mode, self.access_mode = self.access_mode, access_mode
        try:
            yield
        finally:
            self.access_mode = previous_mode

    def restrict_access(self, restriction: AccessMode) -> AbstractContextManager[None]:
        return self.use_access_mode(self.access_mode | restriction)

    def authorize_command(self, request_id: str, command: str, network: bool = False) -> None:
        if not self.backend:
            setup = f" (after {self.sandbox_settings.setup})" if self.sandbox_settings.setup else ""
            question = f"No sandbox works on this machine. Run this unconfined{setup}?\n{command}"
            disable_sandbox = PlanCommand("execute", "--sandbox off")
            hint = t"{APPROVAL_HINT} To allow every command, install bubblewrap or use {disable_sandbox}."
            self.approvals.require_approval(request_id, question, UNCONFINED_TOPIC, hint)
        elif network and not self.sandbox_settings.network and self.backend != "off":
            self.approvals.require_approval(request_id, f"Let this command use the network?\n{command}", NETWORK_TOPIC)

    def prepare_sandbox(self) -> None:
        """Update the git directory that commands see, and provision the worktree's dependencies."""
        worktree, git, sandbox = self.worktree, self.worktree.get_git(), self.sandbox
        if self._git_view_commit != worktree.commit or self.backend in (None, "off"):
            git_view.set_head(worktree.repo, worktree.layout.git_view, worktree.commit, worktree.index_path)
            git_view.hide_records(worktree.repo, worktree.layout.git_view, [self.base])
            self._git_view_commit = worktree.commit
        if not self._is_provisioned:
            self.changes.is_dirty = True
            sandbox.provision_worktree(lambda: git.read_fields("ls-files", "-z"))
            self._is_provisioned = True

    def expect_changes(self, read_only: bool = False) -> None:
        """Record that a program is about to run, which could change any file."""
        self.changes.expect_command(should_commit=self.access_mode == AccessMode.WRITE and not read_only)

    def run_command(
        self,
        command: str,
        timeout: float,
        cwd: str = "",
        network: bool = False,
        env: Mapping[str, str] = {},
        read_only: bool = False,
    ) -> CommandResult:
        self.prepare_sandbox()
        writable, is_unconfined = self.is_writable and not read_only, self.backend in (None, "off")
        if writable or is_unconfined:
            self.expect_changes(read_only)
        if network or self.sandbox_settings.network or is_unconfined:
            self.network_run_count += 1
        return self.sandbox.run_command(command, cwd=cwd, timeout=timeout, writable=writable, network=network, env=env)

    def reset_worktree(self, commit: str | None = None) -> None:
        """Leave only the files of `commit` in the worktree. The default is its current commit."""
        if self.changes.is_dirty or commit not in (None, self.worktree.commit):
            self.worktree.reset_to_commit(commit or self.worktree.commit)
            self.changes.mark_clean()
            self._is_provisioned, self._git_view_commit = False, None

    def commit_changes(
        self,
        subject: str,
        trailers: Mapping[str, object],
        body: str = "",
        allow_new_files: bool = True,
        quick_scan: bool = False,
    ) -> CommitResult:
        """Commit the permitted changes. Set `quick_scan` only if a call without it will follow."""
        if not self.changes.has_pending_changes(quick_scan):
            return CommitResult()
        worktree, mask = self.worktree, self.definitions.mask_variables
        with signals.defer_signals():
            tree, omitted, reverted = self.changes.capture_tree(allow_new_files, quick_scan)
            reasons_by_type: dict[EventType, dict[str, str]] = {"left_out": omitted, "undone": reverted}
            for event_type, reasons in reasons_by_type.items():
                if reasons:
                    self.events.emit_event(event_type, paths=dict(list(reasons.items())[:MAX_EVENT_PATHS]))
            if tree == worktree.tree:
                return CommitResult(None, [], omitted, reverted)
            paths = [change.path for change in worktree.repo.objects.diff_trees(worktree.tree, tree)]
            message = disable_closing_keywords(format_commit_message(mask(subject), trailers, mask(body)))
            parent = worktree.commit
            worktree.commit = worktree.repo.create_commit(tree, [parent], message)
            if (commit := self.advance_branch(parent, worktree.commit)) != worktree.commit:
                self.reset_worktree(commit)
            tool: Any = trailers.get("Tool")
            self.events.emit_event("commit", commit=commit, subject=subject, paths=paths[:MAX_EVENT_PATHS], tool=tool)
            return CommitResult(commit, paths, omitted, reverted)

    def _get_denial_reason(self, path: str, by_command: bool) -> str | None:
        topic = self.allowances.get_approval_topic(path) if by_command else None
        if topic and topic not in self.approvals.approved_topics:
            return "the user must approve each change there, so make it with a file tool"
        return self.allowances.get_denial_reason(path)
