"""Compute a plan's changes and merge them into its target."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from pygit2.enums import ObjectType

from cleveragents.core.errors import Error
from cleveragents.core.stored_values import SYNC_SUBJECT_TEMPLATE
from cleveragents.git.forge.remote import list_remote_names, select_upstream_name
from cleveragents.git.merge import TreeMerge, create_synthetic_commit, merge_commits, merge_trees
from cleveragents.git.objects import ObjectStore, get_code_tree
from cleveragents.plans.plan import Plan

BISECT_THRESHOLD_COMMITS = 16


@dataclass(frozen=True)
class ForkPoint:
    commit: str  # the plan's own changes are those since this commit
    is_shared: bool  # whether the target's history contains the commit


def find_fork_point(plan: Plan, target: str | None) -> ForkPoint:
    """Return where the plan's own changes start.

    That is usually the merge base with `target`. It is a later commit if the plan contains commits that `target`
    lacks and that are not the plan's: a snapshot of uncommitted work, an amended base, or the remote's target.
    """
    repo, start = plan.repo, plan.record.synced or plan.record.base
    merge_base = repo.find_merge_base(target, plan.head) if target else None
    if merge_base and not repo.is_ancestor(start, merge_base) and not repo.is_ancestor(start, plan.head):
        # The user has rebased the branch, including any snapshot commit.
        start = find_start_commit(plan) if plan.record.dirty else merge_base
    point = ForkPoint(start, is_shared=False)
    if merge_base and repo.is_ancestor(start, merge_base):
        point = ForkPoint(merge_base, is_shared=True)
    if not (remote_commits := find_remote_target_commits(plan, point.commit)):
        return point
    commit, *other_bases = repo.git("merge-base", "--independent", point.commit, *remote_commits).split()
    if other_bases and not point.is_shared:
        return point
    for other in other_bases:  # build a virtual merge base, as git does
        merged_tree = merge_commits(repo, commit, other, ("local", "remote")).tree
        commit = create_synthetic_commit(repo, merged_tree, commit, other)
    # Only the plan's own target may receive the remote's commits through a merge.
    own_tip = get_target_tip(plan)
    is_shared = point.is_shared and bool(target and own_tip and repo.is_ancestor(own_tip, target))
    return ForkPoint(commit, is_shared)


def find_remote_target_commits(plan: Plan, excluded_commit: str) -> list[str]:
    """Return the newest commits that a merge or a rebase brought into the plan from the remote's target branch.

    The result omits those in the history of `excluded_commit`.
    """
    repo, target = plan.repo, plan.record.target
    if not target or plan.record.parent or not list_remote_names(repo):
        return []
    remote_tip = repo.resolve_commit(f"refs/remotes/{select_upstream_name(repo, target)}/{target}")
    if not remote_tip or repo.is_ancestor(remote_tip, excluded_commit) or plan.find_record_entry(remote_tip):
        return []
    commits = repo.git("merge-base", "--all", remote_tip, plan.head, ok_codes=(0, 1)).split()
    if not (commits := [commit for commit in commits if not repo.is_ancestor(commit, excluded_commit)]):
        return []
    # `plan sync` removes the changes of an earlier base that the local target has dropped, but not its commits.
    subject_pattern = SYNC_SUBJECT_TEMPLATE.format(target=".*")
    syncs = repo.git("rev-list", "--merges", f"--grep=^{subject_pattern}$", plan.head, f"^{remote_tip}").split()
    bases = [plan.record.base, *(repo.objects.get_parents(sync)[-1] for sync in syncs)]
    return [commit for commit in commits if not any(repo.is_ancestor(commit, base) for base in bases)]


def find_fork_points(plans: Sequence[Plan], target: str | None) -> list[ForkPoint]:
    """Return the fork point of each plan. One git process handles all plans that have not been rebased or merged."""
    parents: dict[str, list[str]] = {}
    if plans and target:
        revisions = "".join(f"{plan.head}\n" for plan in plans) + f"^{target}\n"
        output = plans[0].repo.git("rev-list", "--parents", "--stdin", input=revisions.encode())
        parents = {commit: parent_ids for commit, *parent_ids in map(str.split, output.splitlines())}
    fork_points = []
    for plan in plans:
        commit = plan.head
        while len(parents.get(commit, ())) == 1:
            commit = parents[commit][0]
        is_linear = target and commit not in parents and commit == (plan.record.synced or plan.record.base)
        fork_points.append(ForkPoint(commit, is_shared=True) if is_linear else find_fork_point(plan, target))
    return fork_points


def find_start_commit(plan: Plan) -> str:
    """Return the parent of the plan's first commit. This is its base unless the user has rebased the branch."""
    commits = list_record_commits(plan, plan.head)
    return next((parent for commit in commits for parent in plan.repo.objects.get_parents(commit)), plan.record.base)


class _HashOnlyObjectStore(ObjectStore):
    """Computes object ids without writing the objects, so it works in a read-only repo."""

    def __init__(self, objects: ObjectStore) -> None:
        vars(self).update(vars(objects))

    def write_object(self, data: bytes, object_type: ObjectType = ObjectType.BLOB) -> str:
        return hashlib.sha1(b"%s %d\0%s" % (object_type.name.lower().encode(), len(data), data)).hexdigest()


def compute_code_tree_id(plan: Plan, tree: str) -> str:
    """Return the id of the code tree of `tree`, for comparison only: the object may not exist in the repo."""
    return get_code_tree(_HashOnlyObjectStore(plan.repo.objects), tree)


def get_target_tip(plan: Plan) -> str | None:
    return plan.repo.get_branch_tip(plan.record.target) if plan.record.target else None


def merge_plan_into(
    plan: Plan, commit: str, label: str, tree: str | None = None, fork_point: ForkPoint | None = None
) -> TreeMerge:
    """Merge the plan's changes since `fork_point` into `commit`, without its record. `tree` overrides the tip's."""
    repo, objects, labels = plan.repo, plan.repo.objects, (label, plan.branch)
    fork_point = fork_point or find_fork_point(plan, commit)
    base = objects.get_tree_id(fork_point.commit)
    # Make the record identical on all sides. If it were deleted, git could detect a rename to another plan's record.
    base_record = {plan.record_path: objects.get_entry(base, plan.record_path)}
    ours = objects.edit_tree(objects.get_tree_id(commit), base_record)
    theirs = objects.edit_tree(tree or objects.get_tree_id(plan.head), base_record)
    if fork_point.commit == commit or not fork_point.is_shared:
        return merge_trees(repo, base, ours, theirs, labels)
    our_commit = create_synthetic_commit(repo, ours, commit)
    return merge_commits(repo, our_commit, create_synthetic_commit(repo, theirs, plan.head), labels)


def find_applied_trees(plan: Plan, containing_commit: str) -> tuple[str, str]:
    """Return the code trees before and after an applied plan, from the history of `containing_commit`."""
    repo, objects = plan.repo, plan.repo.objects
    commits = list_record_commits(plan, containing_commit)
    commits = [commit for commit in commits if f"\nReverts-Plan: {plan.record.id}" not in objects.get_message(commit)]
    if not commits or not all(objects.get_parents(commit) for commit in commits):
        message = f"The commit that applied {plan.name} is not in this history."
        raise Error("no_history", message, "In a shallow clone, run `git fetch --unshallow`.")
    first, parents = commits[0], objects.get_parents(commits[0])
    if _is_indirect_merge(plan, first):
        return find_applied_trees(plan, parents[-1])
    ranges = [(objects.get_parents(commit)[0], commit) for commit in commits if not _is_indirect_merge(plan, commit)]
    if plan.name not in objects.get_message(first) and plan.get_code_tree(parents[0]) == plan.get_code_tree(first):
        # Rebased or fast-forwarded: the plan's commits are consecutive, and the first contains only the record.
        later_ranges = [(start, end) for start, end in ranges if plan.name in objects.get_message(end)]
        last = next(commit for commit in reversed(commits) if plan.name not in objects.get_message(commit))
        if plan.tip:
            ranges = [_find_own_commit_range(plan, find_start_commit(plan), plan.tip)]
        else:
            ranges = [_find_own_commit_range(plan, parents[0], last), *later_ranges]
    before, after = map(plan.get_code_tree, ranges[0])
    for start, end in ranges[1:]:
        after = merge_trees(repo, plan.get_code_tree(start), after, plan.get_code_tree(end)).tree
    return before, after


def list_record_commits(plan: Plan, tip: str) -> list[str]:
    """Return the commits in the first-parent history of `tip` that changed the plan's record, oldest first."""
    rev_list = ("rev-list", "--ignore-missing", "--first-parent", "--reverse", tip, f"^{plan.record.base}", "--")
    history = plan.repo.git(*rev_list).split()
    if len(history) <= BISECT_THRESHOLD_COMMITS:
        commits = plan.repo.git(*rev_list, plan.record_path).split()
    else:
        # git would diff the whole plans directory at each commit. Bisection is valid: a record never changes back.
        get_entry = cache(lambda index: plan.find_record_entry(history[index]) if index >= 0 else None)

        def bisect_changes(low: int, high: int) -> list[str]:
            if get_entry(low) == get_entry(high):
                return []
            if high == low + 1:
                return [history[high]]
            middle = min((low + high) // 2, 2 * low + 3)  # most plans are merged soon after their base
            return bisect_changes(low, middle) + bisect_changes(middle, high)

        commits = bisect_changes(-1, len(history) - 1)
    return [commit for commit in commits if not plan.record.adopted or plan.find_record_entry(commit)]


def _is_indirect_merge(plan: Plan, commit: str) -> bool:
    """Return whether `commit` merges a branch that already contains the plan, and so unrelated work too."""
    repo, parents = plan.repo, plan.repo.objects.get_parents(commit)
    if len(parents) < 2 or plan.name in repo.objects.get_message(commit):
        return False
    return bool(plan.find_record_entry(parents[-1])) and not (plan.tip and repo.is_ancestor(parents[-1], plan.tip))


def _find_own_commit_range(plan: Plan, start: str, end: str) -> tuple[str, str]:
    """Return the part of the range `start..end` that excludes the commits merged in from the target."""
    merges = plan.repo.git("rev-list", "--first-parent", "--merges", end, f"^{start}").split()
    merged = (plan.repo.objects.get_parents(merge)[-1] for merge in merges)
    return next((commit for commit in merged if not plan.find_record_entry(commit)), start), end
