"""The order in which the subplans of a batch start and are merged."""

from dataclasses import dataclass
from typing import Literal

from cleveragents.definitions.schemas.subplans import SubplanDefinition, SubplanMode
from cleveragents.plans.plan import Plan

FINAL_STATUSES = ("merged", "failed", "cancelled")


@dataclass
class SubplanTask:
    definition: SubplanDefinition
    status: Literal["waiting", "running", "finished", "blocked", "merged", "failed", "cancelled"] = "waiting"
    plan: Plan | None = None
    failure_count: int = 0
    deadline: float = 0
    note: str = ""

    @property
    def name(self) -> str:
        return self.definition.name


def list_dependencies(task: SubplanTask, tasks: list[SubplanTask], mode: SubplanMode) -> list[SubplanTask]:
    names = [other.name for other in tasks]
    if mode == "sequential":
        return tasks[: names.index(task.name)]
    return [tasks[names.index(name)] for name in task.definition.depends_on]


def list_ready_tasks(tasks: list[SubplanTask], mode: SubplanMode) -> list[SubplanTask]:
    """Return the waiting tasks whose dependencies have all ended."""
    return [
        task
        for task in tasks
        if task.status == "waiting"
        and all(other.status in FINAL_STATUSES for other in list_dependencies(task, tasks, mode))
    ]


def find_mergeable_task(tasks: list[SubplanTask], mode: SubplanMode) -> SubplanTask | None:
    """Return the first started task if it has finished, so that the result does not depend on which finishes first."""
    retried_names = {task.name for task in list_ready_tasks(tasks, mode) if task.failure_count or task.plan}
    for task in tasks:
        if task.status in ("running", "finished", "blocked") or task.name in retried_names:
            return task if task.status == "finished" else None
    return None
