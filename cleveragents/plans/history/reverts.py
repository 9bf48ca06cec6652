"""Find plans that were undone with `git revert`, which deletes the record along with the code."""

from cleveragents.core import cache
from cleveragents.core.constants import PLANS_DIR
from cleveragents.git.repo import Repo
from cleveragents.plans.record import get_index_path
from cleveragents.plans.store.plan_store import PlanStore

MAX_RECENT_COMMITS = 500  # commits back from HEAD, along first parents


def find_all_reverted(store: PlanStore) -> dict[str, str]:
    """Return the blob id by path of each record that a revert in the history of HEAD has deleted."""
    repo, head = store.repo, store.head
    if not head:
        return {}
    # Do not cache in a shallow clone: a deeper fetch adds ancestors to the commits that were searched.
    is_shallow, cache_path = (repo.common_dir / "shallow").exists(), get_index_path(repo, "reverts")
    cached = None if is_shallow else cache.load_value(cache_path)
    searched_tip, deleted = cached or (None, {})
    if searched_tip != head:
        if searched_tip and repo.is_ancestor(searched_tip, head):
            deleted |= _find_deleted_records(repo, head, f"^{searched_tip}")
        else:
            deleted = _find_deleted_records(repo, head)
        if not is_shallow:
            cache.save_value(cache_path, (head, deleted))
    return dict(deleted)


def find_recently_reverted(store: PlanStore) -> dict[str, str]:
    """Like `find_all_reverted`, but search only `MAX_RECENT_COMMITS`, so that a plan's start is not delayed."""
    head = store.head
    return _find_deleted_records(store.repo, "--ignore-missing", head, f"^{head}~{MAX_RECENT_COMMITS}") if head else {}


def _find_deleted_records(repo: Repo, *revisions: str) -> dict[str, str]:
    if not (reverts := repo.git("rev-list", "--reverse", "--grep=^This reverts commit ", *revisions, "--")):
        return {}
    arguments = ("diff-tree", "--stdin", "-r", "-z", "--no-commit-id", "--diff-filter=D", "--", PLANS_DIR)
    fields = repo.git.read_fields(*arguments, input=f"{reverts}\n".encode())
    return {path: metadata.split()[2] for metadata, path in zip(fields[::2], fields[1::2], strict=True)}
