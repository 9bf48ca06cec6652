"""Previewing the merge of a plan, without changing any branch or file."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from cleveragents.core import cache
from cleveragents.core.errors import Error, NoTargetError
from cleveragents.plans import changeset, user_worktree
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import get_index_path
from cleveragents.plans.review import PlanReview
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.merge.candidate import MergeCandidate


def preview_merge(review: PlanReview, into: str | None = None) -> dict[str, Any]:
    plan = review.plan
    if not plan.is_open:
        return {}
    overlaps = [
        {"id": other.record.id, "name": other.name, "paths": sorted(shared_paths)}
        for other, paths in _list_other_plan_paths(plan)
        if (shared_paths := review.changed_paths.intersection(paths))
    ]
    merge: dict[str, Any] = {"clean": None, "conflicts": [], "target_moved": None, "obstacle": None}
    try:
        candidate = MergeCandidate.from_plan(plan, into, None if review.is_resolving_conflict else review.tree)
        conflicts = [{"path": path, "kind": kind} for path, kind in candidate.working_merge.conflict_kinds.items()]
        merge |= {"into": candidate.target, "clean": not conflicts, "conflicts": conflicts}
        merge["target_moved"] = candidate.has_target_moved
        if candidate.checkout and not conflicts:
            candidate.require_safe_checkout(candidate.checkout)
    except Error as error:
        if into and isinstance(error, NoTargetError):
            raise
        merge["obstacle"] = error.message
    return {"merge": merge, "overlaps": overlaps}


def _list_other_plan_paths(plan: Plan) -> Iterator[tuple[Plan, Collection[str]]]:
    """Yield each open plan other than `plan`, with the paths that it changes."""
    store = PlanStore(plan.repo)
    others = store.list_plans(include_merged=False) if store.local_names != [plan.name] else []
    plans = {f"{other.name} {other.tip} {store.get_target_tip(other)}": other for other in others if other.is_open}

    def compute_paths(keys: list[str]) -> Iterator[tuple[str, list[str]]]:
        for target in {store.get_target_tip(plans[key]) for key in keys}:
            group = {key: plans[key] for key in keys if store.get_target_tip(plans[key]) == target}
            with suppress(Error):
                forks = changeset.find_fork_points([*group.values()], target)
                for (key, other), fork in zip(group.items(), forks, strict=True):
                    changes = plan.repo.objects.diff_trees(other.get_code_tree(fork.commit), other.get_code_tree())
                    yield key, [change.path for change in changes]

    cache_path = get_index_path(plan.repo, "paths")
    committed_paths = cache.load_or_compute(cache_path, plans, compute_paths, retained_keys=plans)
    for key, other in plans.items():
        if other.name != plan.name:
            with suppress(Error):  # another plan that is corrupt must not fail this preview
                is_current = key in committed_paths and not user_worktree.find_user_worktree(other)
                yield other, committed_paths[key] if is_current else PlanReview(other).changed_paths
