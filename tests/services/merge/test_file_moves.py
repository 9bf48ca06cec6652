"""A file move is committed or undone as a unit: the deletion of the source and the creation of the destination."""

import pytest
from support.cli_driver import edit_file, run_command
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

LARGE_CONTENT = bytes(51 * 2**20)
MANY_FILES = {f"data/{number}": f"{number}\n" for number in range(5001)}
EDIT = edit_file("app.py", "0", "1")


def move_file(source, destination):
    return call_tool("move_file", source=source, destination=destination)


def commit_many_files(project):
    project.write_files(MANY_FILES)
    project.run_git("add", "data")
    project.run_git("commit", "--quiet", "--message", "Add the data")


@pytest.mark.parametrize("move", [run_command("mv big.bin moved.bin"), move_file("big.bin", "moved.bin")])
def test_move_file_over_size_limit_is_applied(project, move):
    project.commit_files({"big.bin": LARGE_CONTENT})
    project.run_plan(move, args=["--apply"])
    assert project.list_files("main") == ["README.md", "app.py", "moved.bin"]


@pytest.mark.parametrize("move", [run_command("mv data moved"), move_file("data", "moved")])
def test_move_directory_over_count_limit_is_applied(project, move):
    commit_many_files(project)
    project.run_plan(move, args=["--apply"])
    assert set(project.list_files("main")) == {"README.md", "app.py", *(f"moved/{number}" for number in range(5001))}


@pytest.mark.parametrize(
    "move",
    [
        move_file("docs/notes.txt", "notes.log"),
        move_file("docs", "build/docs"),
        run_command("mv docs/notes.txt notes.log"),
        run_command("mv docs/notes.txt docs/notes.log; echo more >> docs/notes.log"),
        run_command("mv docs/notes.txt history.log; echo more >> history.log"),
        run_command("mkdir -p .github/workflows; echo edited > .github/workflows/test.yml; rm docs/notes.txt"),
        run_command("mkdir build; sleep 0.1; mv docs build/"),
        run_command("git init -q inner; mv docs/notes.txt inner/"),
        run_command("mkdir parts; seq 5001 | (cd parts; xargs touch); rm docs/notes.txt"),
        run_command("mv docs/notes.txt padded; truncate -s 51M padded"),
    ],
)
def test_move_destination_cannot_be_committed_is_undone(project, move):
    project.commit_files({".gitignore": "*.log\nbuild/\n", "docs/notes.txt": "Notes\n"})
    project.run_plan(move, run_command("cat docs/notes.txt"), EDIT, args=["--apply"])
    assert "half of a move" in project.list_tool_results()[1]
    assert project.list_tool_results()[2].startswith("Notes\n")
    assert project.read_file("docs/notes.txt") == "Notes\n"


def test_delete_file_with_older_ignored_copy_is_committed(project):
    project.commit_files({".gitignore": "build/\n", "old.py": "OLD = 1\n"})
    project.run_plan(
        run_command("mkdir build; cp old.py build/; sleep 0.1"), run_command("rm old.py"), args=["--apply"]
    )
    assert "old.py" not in project.list_files("main")


def test_check_renames_a_file_keeps_the_source(project):
    project.run_plan(EDIT, check="mv README.md README.rst", args=["--apply"])
    assert project.list_files("main") == ["README.md", "app.py"]


def test_apply_oversized_manual_move_is_flagged_and_keeps_the_source(project):
    plan = project.run_plan(EDIT)
    project.open_worktree(plan).write_files({"README.md": None, "readme.bin": LARGE_CONTENT})
    assert "readme.bin" in project.apply_plan(plan, exit_code=3)["error"]["message"]
    project.apply_plan(plan, "--yes")
    assert project.list_files("main") == ["README.md", "app.py"]


def test_move_with_same_named_ignored_artifact_is_committed(project):
    project.commit_files({".gitignore": "dist/\n", "src/a/index.js": "export {};\n"})
    project.run_plan(
        run_command("mv src/a/index.js src/a.js && mkdir dist && echo bundle > dist/index.js"), args=["--apply"]
    )
    assert project.list_files("main") == [".gitignore", "README.md", "app.py", "src/a.js"]


def test_apply_manual_move_to_ignored_path_is_flagged_until_staged(project):
    project.commit_files({".gitignore": "*.log\n"})
    plan = project.run_plan(EDIT)
    worktree = project.open_worktree(plan)
    (worktree.root / "README.md").rename(worktree.root / "readme.log")
    assert "readme.log" in project.apply_plan(plan, exit_code=3)["error"]["message"]
    worktree.run_git("add", "--force", "README.md", "readme.log")
    project.apply_plan(plan)
    assert project.list_files("main") == [".gitignore", "app.py", "readme.log"]
