"""A worker that uses the git remote as its queue. A plan runs at least once, and its result is pushed only once."""

import random
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cleveragents.core import files
from cleveragents.core.config import Config
from cleveragents.core.constants import BRANCH_PREFIX
from cleveragents.core.errors import EXIT_INTERRUPTED, Error, RemoteError
from cleveragents.core.events import EventBus
from cleveragents.definitions import trust
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionRegistry
from cleveragents.git.forge.remote import Remote, run_remote_command
from cleveragents.git.repo import Repo
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.plan import Plan
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.merge.apply import reject_credentials
from cleveragents.services.merge.candidate import MergeCandidate
from cleveragents.services.plan_context import UserInterface, open_plan_context
from cleveragents.services.plan_service import PlanService, find_missing_attachments
from cleveragents.services.pull_requests import rewrite, subplan_branches
from cleveragents.services.pull_requests.publish import Publisher
from cleveragents.services.pull_requests.state import load_state, update_state
from cleveragents.services.workers.lease import LEASE_REF_PREFIX, Lease, read_lease_expiry
from cleveragents.services.workers.processes import LEFT_QUEUED_PREFIX

WORKFLOW_PATHS = {
    "github": ".github/workflows/cleveragents.yml",
    "gitea": ".gitea/workflows/cleveragents.yml",
    "gitlab": ".gitlab/ci/cleveragents.yml",
}
MAX_POLL_SECONDS = 15


@dataclass
class QueueWorker:
    repo: Repo
    remote: str
    lease_seconds: float
    ui: UserInterface
    should_publish: bool = False
    _skipped_tips: set[str] = field(default_factory=set)  # tips that are not for this worker, or not queued

    def process_queue(self, names: list[str], exit_when_empty: bool) -> Iterator[dict[str, str]]:
        repo = self.repo
        Remote.from_name(repo, self.remote)
        events = EventBus(self.ui.on_event)
        while True:
            try:
                queued_tips, leases = self._poll_queue(names)
                expiries = {name: read_lease_expiry(repo, leases[name]) for name in queued_tips if name in leases}
                if unleased := [name for name in queued_tips if expiries.get(name, 0) < time.time()]:
                    name = random.choice(unleased)  # so that workers rarely compete for the same plan
                    if outcome := self._claim_and_run_plan(name, queued_tips[name], leases.get(name, "")):
                        events.emit_note(f"Plan {name}: {outcome}")
                        yield {"name": name, "outcome": outcome}
                    continue
                if exit_when_empty and not queued_tips:
                    return
            except Error as error:  # a long-running worker survives an outage of the remote
                if exit_when_empty or error.exit_code == EXIT_INTERRUPTED:
                    raise
                events.emit_note(error.message)
            time.sleep(min(MAX_POLL_SECONDS, self.lease_seconds / 5))

    def _poll_queue(self, names: list[str]) -> tuple[dict[str, str], dict[str, str]]:
        """Fetch, and return the tips of the queued plans and the commits of the leases, both by plan name."""
        repo, remote = self.repo, self.remote
        branch_prefix, lease_prefix = f"refs/remotes/{remote}/{BRANCH_PREFIX}", f"refs/cleveragents/seen/{remote}/"
        refspecs = (f"+refs/heads/{BRANCH_PREFIX}*:{branch_prefix}*", f"+{LEASE_REF_PREFIX}*:{lease_prefix}*")
        run_remote_command(repo, "fetch", "--quiet", "--prune", "--no-tags", "--no-write-fetch-head", remote, *refspecs)
        store, queued_tips = PlanStore(repo), {}
        requested_names = {store.find_plan(name).name for name in names}
        for ref, tip in repo.list_refs(branch_prefix).items():
            name = ref.removeprefix(branch_prefix)
            if tip not in self._skipped_tips and (name in requested_names or not requested_names):
                with suppress(Error):
                    if store.load_plan_at(name, tip).state == "queued":
                        queued_tips[name] = tip
                if name not in queued_tips:
                    self._skipped_tips.add(tip)
        leases = {ref.removeprefix(lease_prefix): commit for ref, commit in repo.list_refs(lease_prefix).items()}
        return queued_tips, leases

    def _claim_and_run_plan(self, name: str, tip: str, old_lease: str) -> str | None:
        """Lease and run the plan `name`. Return its outcome, or None if another worker claimed it first."""
        repo, plan = self.repo, PlanStore(self.repo).load_plan_at(name, tip)
        try:
            _require_trust(plan)
            load_state(plan)  # a damaged state file must fail before the plan runs, not after
            if missing_names := find_missing_attachments(plan):
                message = f"This clone lacks its attachments: {', '.join(missing_names)}."
                raise Error("bad_attachment", message, "Run the plan in the clone that created it.")
            local_tip = repo.get_branch_tip(plan.branch)
            if local_tip and not (repo.is_ancestor(local_tip, tip) or repo.is_ancestor(tip, local_tip)):
                raise Error("branch_moved", f"{plan.branch} here has other work.", "Remove it with `gc --force`.")
        except Error as error:
            self._skipped_tips.add(tip)
            return f"{LEFT_QUEUED_PREFIX} {error.message} {error.hint}"
        lease = Lease(repo, self.remote, plan.branch, tip, self.lease_seconds, old_lease)
        if not lease.renew_lease():
            return None
        is_pushed = False
        try:
            with (
                lease.renew_in_background(on_loss=PlanInbox(plan).request_stop),
                open_plan_context(PlanStore(repo).load_plan(name), self.ui) as context,
            ):
                context.events.emit_note(f"Claimed plan {name}.")
                try:
                    PlanService(context).run_plan()
                except Error as error:  # a failure that the record stores is a result to push
                    is_unfinished = context.plan.state in ("queued", "processing")
                    if error.exit_code == EXIT_INTERRUPTED or is_unfinished or not context.plan.tip:
                        raise
                if rewrite.has_transient_blobs(context.plan, [tip]):
                    rewrite.squash_branch(context.plan, tip, base=tip)
                reject_credentials(MergeCandidate(context.plan, self.remote, tip), squash=False)
                result = context.plan.head
                subplan_refspecs = subplan_branches.prepare_refspecs(context.plan, self.remote)
            is_pushed = lease.push_result(result, subplan_refspecs)
        except Error as error:
            if error.exit_code == EXIT_INTERRUPTED or type(error) is RemoteError:
                raise
            self._skipped_tips.add(tip)
            return f"{LEFT_QUEUED_PREFIX} {error.message}"
        finally:
            if not is_pushed:
                lease.release_lease()
        if not is_pushed:
            return f"lost its lease, so nothing was pushed; the work is on {plan.branch} here"
        update_state(plan, commit=result)
        return self._open_pull_request(context.plan, bool(context.agent_state.publish_request))

    def _open_pull_request(self, plan: Plan, is_requested_by_agent: bool) -> str:
        if plan.state == "complete" and (self.should_publish or is_requested_by_agent):
            try:
                with open_plan_context(plan, self.ui) as context:
                    Publisher(context, remote=self.remote).publish_as_requested(pull_request=self.should_publish)
            except Error as error:
                return f"complete, but with no pull request: {error.message}"
        return plan.state


def _require_trust(plan: Plan) -> None:
    """Raise unless this clone has the definitions of `plan`, unmodified and trusted by the worker's user."""
    trust.require_trust(plan.repo, trust.list_config_requests(Config(plan.repo.root)))
    definitions = PinnedDefinitions(DefinitionRegistry(plan.repo), expected_digests=plan.record.definitions)
    for kind, name in (key.split(" ", 1) for key in plan.record.definitions):
        if kind not in ("resource", "automation-profile"):  # their values are in the record, or are local to the worker
            definitions.get_entry(kind, name)


def write_workflow(root: Path, forge: str) -> Path:
    """Write the CI workflow for `forge` unless it exists, and return its path."""
    if not (path := root / WORKFLOW_PATHS[forge]).exists():
        template_path = files.TEMPLATES_DIR / "ci" / ("gitlab.yml" if forge == "gitlab" else "actions.yml")
        files.write_atomically(path, template_path.read_bytes())
    return path
