"""Derive the outcome of each plan from its record."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from cleveragents.core import cache
from cleveragents.core.errors import Error
from cleveragents.plans.history import reverts
from cleveragents.plans.record import PlanRecord, get_index_path, read_record
from cleveragents.plans.store.merged_plans import RecordHeader
from cleveragents.plans.store.plan_store import PlanStore

UNFINISHED_STATES = ("queued", "processing", "paused")
MAX_SCANNED_BRANCHES = 100  # limits the delay before a plan starts


class PlanOutcome(NamedTuple):
    id: str
    action: str
    actor: str  # the execution actor
    models: list[str]
    title: str
    is_finished: bool
    has_succeeded: bool
    was_applied: bool
    is_reverted: bool
    cost: float | None  # None if unknown, like `seconds`
    seconds: float | None
    turn_count: int
    failure_counts: dict[str, int]


def build_outcome(record: PlanRecord) -> PlanOutcome:
    # A conflict depends on how the target has changed, not on the quality of the work.
    state = record.conflict.state_before if record.conflict else record.processing_state
    cost = record.usage.cost_usd
    return PlanOutcome(
        record.id,
        record.action.partition("@")[0],
        record.execution_actor,
        record.models,
        record.title,
        is_finished=state not in UNFINISHED_STATES,
        has_succeeded=state in ("complete", "applied") and not record.reverted,
        was_applied=state == "applied" or record.reverted,
        is_reverted=record.reverted,
        cost=cost if cost is not None and 0 <= cost < 1e12 else None,
        seconds=record.seconds if 0 < record.seconds < 1e12 else None,
        turn_count=record.turns,
        failure_counts=record.failures,
    )


def _list_branch_outcomes(store: PlanStore, names: Sequence[str]) -> list[PlanOutcome]:
    """Omit subplans, as `_list_merged_outcomes` does: the parent's record includes their usage."""
    return [build_outcome(plan.record) for plan in store.iter_plans(names) if not plan.record.parent]


def _list_merged_outcomes(store: PlanStore, headers: Iterable[RecordHeader], index_name: str) -> list[PlanOutcome]:
    names = {header.blob_id: header.name for header in headers if not header.is_subplan}

    def compute_outcomes(blob_ids: list[str]) -> Iterator[tuple[str, Any]]:
        blobs_by_name = {names[blob_id]: blob_id for blob_id in blob_ids}
        for plan in store.iter_plans(blobs_by_name):
            yield blobs_by_name[plan.name], tuple(build_outcome(plan.record))

    path = get_index_path(store.repo, index_name)
    cached = cache.load_or_compute(path, names, compute_outcomes, None if index_name == "outcomes" else names)
    return [PlanOutcome._make(cached[blob_id]) for blob_id in names if blob_id in cached]


def list_all_outcomes(store: PlanStore) -> list[PlanOutcome]:
    """Return the outcome of every plan: merged, on a local or remote branch, or deleted by `git revert`."""
    outcomes = _list_merged_outcomes(store, store.merged.headers, "outcomes")
    outcomes += _list_branch_outcomes(store, store.names_with_branch)
    return _add_reverted_outcomes(store, outcomes, reverts.find_all_reverted(store))


def _add_reverted_outcomes(store: PlanStore, outcomes: list[PlanOutcome], deleted: dict[str, str]) -> list[PlanOutcome]:
    by_id = {item.id: item for item in outcomes}
    for path, blob_id in deleted.items():
        with suppress(Error):  # for example, a draft
            record = read_record(store.repo, blob_id, path)
            is_reapplied = record.id in by_id and by_id[record.id].was_applied
            if not record.parent and not is_reapplied:
                record = record.model_copy(update={"processing_state": "cancelled", "reverted": True})
                by_id[record.id] = build_outcome(record)
    return list(by_id.values())


def list_recent_outcomes(
    store: PlanStore, action: str, actors: Sequence[str | None], max_count: int, excluded_name: str = ""
) -> list[list[PlanOutcome]]:
    """Return the latest finished plans of `action` for each actor (None for any), newest first. Parse only those."""
    merged = store.merged.headers
    action_names = {name for name in {header.action for header in merged} if _is_same_definition(name, action)}
    headers = [header for header in reversed(merged) if header.action in action_names and not header.is_subplan]
    selected = [header for actor in actors for header in _filter_by_actor(headers, actor, max_count)]
    # A separate index file loads much faster than the index of all outcomes.
    outcomes = _list_merged_outcomes(store, selected, f"recent-{zlib.crc32(ascii([action, *actors]).encode()):08x}")
    branch_names = [name for name in store.list_recent_idle_names(MAX_SCANNED_BRANCHES) if name != excluded_name]
    outcomes += _list_branch_outcomes(store, branch_names)
    outcomes = _add_reverted_outcomes(store, outcomes, reverts.find_recently_reverted(store))
    outcomes = [item for item in outcomes if item.is_finished and _is_same_definition(item.action, action)]
    outcomes.sort(key=lambda item: item.id, reverse=True)
    return [_filter_by_actor(outcomes, actor, max_count) for actor in actors]


def _filter_by_actor[T: (RecordHeader, PlanOutcome)](items: list[T], actor: str | None, max_count: int) -> list[T]:
    return list(islice((item for item in items if not actor or _is_same_definition(item.actor, actor)), max_count))


def _is_same_definition(*names: str) -> bool:
    """Compare two definition names, ignoring the version and the default namespaces."""
    left, right = (name.partition("@")[0].removeprefix("local/").removeprefix("builtin/") for name in names)
    return left == right


def sort_non_null(values: Iterable[float | None]) -> list[float]:
    return sorted(value for value in values if value is not None)


def compute_median(sorted_values: Sequence[float]) -> float:
    """Return the median without `statistics`, whose import takes longer than a whole estimate."""
    return (sorted_values[len(sorted_values) // 2] + sorted_values[(len(sorted_values) - 1) // 2]) / 2


def format_cost(cost: float) -> str:
    return f"${cost:,.{2 if cost >= 0.1 else 4}f}"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.{0 if seconds >= 10 else 1}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
