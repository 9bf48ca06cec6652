"""Large files that a plan wrote and then removed are omitted from the target's history."""

import pytest
from support.cli_driver import edit_file, run_command
from support.fixtures import forked_project  # noqa: F401


def get_history_bytes(project):
    object_ids = project.run_git("rev-list", "--objects", "--no-object-names", "main").split()
    return sum(int(project.run_git("cat-file", "-s", object_id)) for object_id in object_ids)


def count_parents(project):
    return len(project.run_git("log", "-1", "--format=%P", "main").split())


@pytest.mark.parametrize(
    ("create", "remove"),
    [
        ("head -c 20M /dev/zero > dump", "rm dump"),
        ("head -c 20M /dev/zero > dump", "echo small > dump"),
        ("for n in $(seq 30); do yes $n | head -c 100K > dump$n; done", "rm dump*"),
    ],
)
def test_apply_large_file_only_in_history_squashes(project, create, remove):
    project.run_plan(run_command(create), run_command(remove), edit_file("app.py", "0", "1"), args=["--apply"])
    assert project.read_file("app.py") == "VALUE = 1\n"
    assert get_history_bytes(project) < 100_000


def test_apply_large_file_edited_twice_merges(project):
    project.commit_files({"data.txt": "row\n" * 500_000})
    project.run_plan(run_command("echo a >> data.txt"), run_command("echo b >> data.txt"), args=["--apply"])
    assert count_parents(project) == 2
