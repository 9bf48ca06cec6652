"""The branches of unmerged subplans, which are pushed and fetched with their parent."""

from collections.abc import Iterator

from cleveragents.core.constants import BRANCH_PREFIX, SHORT_ID_LENGTH, get_short_id
from cleveragents.git.forge.remote import run_remote_command
from cleveragents.git.repo import Repo, format_commit_message
from cleveragents.plans import changeset
from cleveragents.plans.plan import Plan
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.merge.apply import reject_credentials
from cleveragents.services.merge.candidate import MergeCandidate
from cleveragents.services.plan_context import NON_INTERACTIVE, acquire_plan_lock, open_plan_context
from cleveragents.services.pull_requests import rewrite


def find_subplans(parent: Plan) -> Iterator[Plan]:
    """Yield the parent's subplans that have a local or a fetched branch."""
    store = PlanStore(parent.repo)
    short_ids = {get_short_id(entry.id) for entry in parent.record.subplans}
    for subplan in (store.load_plan(name) for name in store.names_with_branch if name[-SHORT_ID_LENGTH:] in short_ids):
        if subplan.record.parent == parent.record.id:
            yield subplan


def get_open_ids(parent: Plan) -> set[str]:
    return {entry.id for entry in parent.record.subplans if entry.outcome == "open"}


def fetch_branches(repo: Repo, remote: str) -> None:
    """Fetch every plan's branch, because the names of nested subplans are not known in advance."""
    refspec = f"+refs/heads/{BRANCH_PREFIX}*:refs/remotes/{remote}/{BRANCH_PREFIX}*"
    run_remote_command(repo, "fetch", "--quiet", "--no-tags", "--no-write-fetch-head", remote, refspec)


def create_local_branches(parent: Plan) -> None:
    """Create or fast-forward the local branch of each fetched, open subplan, at every depth."""
    if not (open_ids := get_open_ids(parent)):
        return
    for subplan in find_subplans(parent):
        if subplan.record.id in open_ids:
            if subplan.is_fetched:
                with acquire_plan_lock(subplan):
                    subplan.fast_forward_branch()
            create_local_branches(subplan)


def prepare_refspecs(parent: Plan, remote: str) -> list[str]:
    """Return the refspecs that push the parent's open subplans, and update those that `remote` has, at every depth."""
    if not parent.record.subplans:
        return []
    repo, refspecs, open_ids = parent.repo, [], get_open_ids(parent)
    remote_tips = repo.list_refs(f"refs/remotes/{remote}/{BRANCH_PREFIX}")
    for subplan in find_subplans(parent):
        remote_tip = remote_tips.get(f"refs/remotes/{remote}/{subplan.branch}")
        if subplan.tip == remote_tip or not (remote_tip or subplan.record.id in open_ids):
            continue
        with open_plan_context(subplan, NON_INTERACTIVE, is_closing=True) as context:
            if context.plan.state == "queued":  # a worker would run it without its parent
                context.save_record("Wait for the parent", processing_state="paused")
            _squash_if_needed(context.plan, parent, remote_tip)
            reject_credentials(MergeCandidate(context.plan, remote, parent.head), squash=False)
        refspecs += [f"{context.plan.head}:refs/heads/{subplan.branch}", *prepare_refspecs(context.plan, remote)]
    return refspecs


def _squash_if_needed(subplan: Plan, parent: Plan, remote_tip: str | None) -> None:
    """Squash a subplan whose history has transient large blobs, its own or those of a parent that was squashed."""
    repo = subplan.repo
    published_commits = [parent.head, remote_tip] if remote_tip else [parent.head]
    if not rewrite.has_transient_blobs(subplan, published_commits):
        return
    base = changeset.find_fork_point(subplan, parent.head).commit
    if not any(repo.is_ancestor(base, commit) for commit in published_commits):
        message = format_commit_message("Base of a subplan", {"Plan": subplan.record.id})
        base = repo.create_commit(repo.objects.get_tree_id(base), [parent.head], message)
        subplan.record = subplan.record.copy_with_changes(base=base, synced=None)
    rewrite.squash_branch(subplan, remote_tip, base)
