"""The fields of a plan in JSON output."""

from typing import Any, TypedDict


class CheckSummary(TypedDict):
    name: str
    mode: str
    passed: bool | None
    stale: bool
    fails_on_base: bool
    waived: bool
    skipped: bool
    weight: float
    message: str


class PlanSummary(TypedDict):
    id: str
    name: str
    title: str
    action: str
    automation_profile: str
    strategy_actor: str
    execution_actor: str
    estimation_actor: str | None
    invariant_actor: str | None
    review_actor: str | None
    projects: list[str]
    linked: list[str]
    parent: str | None
    subplans: list[dict[str, Any]]
    rivals: list[str]
    read_only: bool
    estimate: str | None
    invariants: list[dict[str, Any]]
    phase: str
    processing_state: str
    interrupted: bool
    reason: str
    usage: dict[str, Any]
    reverted: bool
    branch: str
    target: str | None
    base: str
    file: str
    checks: list[CheckSummary]
    confidence: float
    summary: str
    created: str


class PlanDetails(PlanSummary):
    changes: list[dict[str, Any]]
    flags: list[str]
