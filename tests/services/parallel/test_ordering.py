import pytest

from cleveragents.definitions.schemas.subplans import SubplanDefinition
from cleveragents.services.parallel.ordering import SubplanTask, find_mergeable_task, list_ready_tasks


def create_tasks(*statuses, **dependencies):
    """Return tasks named a, b and c. `dependencies` maps a name to the names that it depends on."""
    return [
        SubplanTask(SubplanDefinition(name=name, goal="Goal", depends_on=list(dependencies.get(name, ""))), status)
        for name, status in zip("abc", statuses, strict=True)
    ]


@pytest.mark.parametrize(
    ("mode", "first_status", "dependencies", "expected_names"),
    [
        ("parallel", "waiting", {}, "abc"),
        ("sequential", "waiting", {}, "a"),
        ("sequential", "finished", {}, ""),
        ("sequential", "failed", {}, "b"),
        ("dependency_ordered", "waiting", {"a": "c"}, "bc"),
        ("dependency_ordered", "merged", {"b": "a", "c": "ab"}, "b"),
    ],
)
def test_task_is_ready_after_its_dependencies_end(mode, first_status, dependencies, expected_names):
    tasks = create_tasks(first_status, "waiting", "waiting", **dependencies)
    assert "".join(task.name for task in list_ready_tasks(tasks, mode)) == expected_names


@pytest.mark.parametrize("first_status", ["running", "blocked"])
def test_finished_task_is_not_merged_before_an_earlier_one(first_status):
    assert find_mergeable_task(create_tasks(first_status, "finished", "finished"), "parallel") is None


def test_finished_task_is_merged_before_an_earlier_one_that_depends_on_it():
    tasks = create_tasks("waiting", "failed", "finished", a="c")
    assert find_mergeable_task(tasks, "dependency_ordered") is tasks[2]


def test_retried_task_keeps_its_merge_position():
    tasks = create_tasks("waiting", "finished", "finished")
    assert find_mergeable_task(tasks, "parallel") is tasks[1]
    tasks[0].failure_count = 1
    assert find_mergeable_task(tasks, "parallel") is None
