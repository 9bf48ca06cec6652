"""Rewriting the commits of a plan that no remote has. The previous tip is kept in a rescue ref."""

from collections.abc import Sequence

from cleveragents.core import signals
from cleveragents.core.errors import EXIT_WAITING, Error
from cleveragents.git.forge.sanitize import sanitize_markdown
from cleveragents.git.history import find_transient_large_blobs
from cleveragents.git.repo import RefMovedError, format_commit_message
from cleveragents.plans.plan import Plan


def replace_head(plan: Plan, commit: str) -> None:
    """Move the plan's branch to `commit`, which need not descend from its tip."""
    repo = plan.repo
    plan.create_rescue_ref(plan.head, "rewritten")
    # A checkout of the branch only fast-forwards, so its files move first, through a child commit with the new tree.
    child = repo.create_commit(repo.objects.get_tree_id(commit), [plan.head], repo.objects.get_message(commit))
    with signals.defer_signals():
        plan.append_commit(plan.head, child)
        try:
            repo.update_ref(f"refs/heads/{plan.branch}", commit, child)
        except RefMovedError:
            message = f"{plan.branch} got a new commit."
            raise Error("branch_moved", message, "Run the command again.", EXIT_WAITING) from None
        plan.tip = commit


def has_transient_blobs(plan: Plan, published_commits: Sequence[str]) -> bool:
    """Return whether pushing the plan's branch would send large files that its last commit lacks."""
    return bool(find_transient_large_blobs(plan.repo, plan.head, published_commits, plan.get_code_tree()))


def select_squash_parents(plan: Plan, remote_tip: str | None, base: str) -> list[str]:
    """Return the parents for a commit that fast-forwards `remote_tip` and contains `base`."""
    if not remote_tip:
        return [base]
    return [remote_tip] if plan.repo.is_ancestor(base, remote_tip) else [remote_tip, base]


def squash_branch(plan: Plan, remote_tip: str | None, base: str) -> None:
    """Replace the plan's commits after `remote_tip` and `base` with one commit."""
    repo, record = plan.repo, plan.record
    trailers = {"Plan": record.id, "Plan-File": plan.record_path, "State": f"{record.phase}/{plan.state}"}
    tree = plan.write_record_tree(repo.objects.get_tree_id(plan.head), record)
    parents = select_squash_parents(plan, remote_tip, base)
    message = format_commit_message(sanitize_markdown(record.title), trailers)
    replace_head(plan, repo.create_commit(tree, parents, message))
