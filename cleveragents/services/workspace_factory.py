"""Opening workspaces, for plans, replays and chat sessions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from cleveragents.core.config import Config
from cleveragents.core.constants import BRANCH_PREFIX
from cleveragents.definitions import trust
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.rules import Allowance
from cleveragents.git.pins import ObjectPins
from cleveragents.git.repo import Repo
from cleveragents.plans import changeset
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import PlanRecord
from cleveragents.plans.review import build_access_policy
from cleveragents.sandbox.worktree import open_worktree
from cleveragents.tools.permissions.allowances import Allowances
from cleveragents.tools.permissions.approvals import ApprovalManager
from cleveragents.tools.workspace import AccessMode, BranchUpdater, SandboxSettings, Workspace

PROGRAM_KINDS = ("actor", "tool", "validation", "skill")


@dataclass(frozen=True)
class WorkspaceFactory:
    repo: Repo
    owner_id: str  # the id of the plan or the chat session
    base: str
    setup_base: str
    sandbox_settings: SandboxSettings
    allowances: Allowances
    approvals: ApprovalManager  # the workspaces share its event bus
    definitions: PinnedDefinitions
    pin_commit: Callable[[str], None]  # protects a commit that is on no branch from `git gc`

    @contextmanager
    def open_workspace(
        self, commit: str, access_mode: AccessMode = AccessMode.WRITE, advance_branch: BranchUpdater | None = None
    ) -> Iterator[Workspace]:
        """Check out `commit`. Without `advance_branch`, the workspace's commits are not added to any branch."""
        self.pin_commit(commit)
        with closing(open_worktree(self.repo, commit)) as worktree, ExitStack() as resources:
            yield Workspace(
                self.owner_id,
                self.base,
                self.setup_base,
                worktree,
                self.sandbox_settings,
                self.allowances,
                self.approvals,
                self.definitions,
                self.approvals.events,
                factory=self,
                advance_branch=advance_branch or self._pin_new_commit,
                is_on_plan_branch=advance_branch is not None,
                access_mode=access_mode,
                resources=resources,
            )

    def _pin_new_commit(self, _parent: str, commit: str) -> str:
        self.pin_commit(commit)
        return commit


def create_plan_workspace_factory(
    plan: Plan, config: Config, definitions: PinnedDefinitions, approvals: ApprovalManager, pins: ObjectPins
) -> WorkspaceFactory:
    repo, record, base = plan.repo, plan.record, plan.record.base
    trust.require_trust(repo, trust.list_config_requests(config))
    references = (key.split(" ", 1) for key in record.definitions)
    programs = [definitions.get_definition(kind, name) for kind, name in references if kind in PROGRAM_KINDS]
    if plan.tip and repo.objects.get_parents(plan.tip) != [base]:
        base = changeset.find_fork_point(plan, changeset.get_target_tip(plan)).commit
    setup_base = base
    if config["sandbox.setup"] and (record.target or "").startswith(BRANCH_PREFIX):
        setup_base = repo.find_merge_base("HEAD", base) or base

    def pin_commit(commit: str) -> None:
        if commit != plan.tip:
            pins.pin_objects(commit)

    settings = SandboxSettings.from_config(config, programs)
    allowances = replace(build_access_policy(plan), forge_allowances=_list_forge_allowances(record, definitions))
    return WorkspaceFactory(repo, record.id, base, setup_base, settings, allowances, approvals, definitions, pin_commit)


def _list_forge_allowances(record: PlanRecord, definitions: PinnedDefinitions) -> list[Allowance]:
    """Return the forge allowances of the trusted action. They use the user's token, so `record` cannot grant them."""
    if all(item.op == "write_file" for item in record.allow or ()):
        return []

    def resolve_issue_number(reference: int | str | None) -> int | None:
        if reference is None:
            return None
        value = str(record.arguments.get(str(reference).strip("{} "), reference)).lstrip("#")
        return int(value) if value.isdecimal() else 0  # no issue has the number 0

    allow = definitions.get_entry("action", record.action).static_definition.allow or ()
    return [item.model_copy(update={"on": resolve_issue_number(item.on)}) for item in allow if item.op != "write_file"]
