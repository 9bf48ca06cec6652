"""SIGKILL at each write of a command. User changes survive, and resuming matches an uninterrupted run."""

import itertools
import shutil
import signal
from functools import partial

import pytest
from support.cli_driver import edit_file, run_command, write_file
from support.forked import ForkedProject, kill_at_write
from support.model_server import call_tool
from support.stateless_model import create_stateless_responder

PART_COUNT = 4  # Each test covers every fourth write, so that the parts can run in parallel.
every_part = pytest.mark.parametrize("part", range(PART_COUNT), ids="part{}".format)
LIST_CONTENT = "a\nb\nc\nd\ne\nf\ng\n"
STEPS = [
    edit_file("list.txt", "g", "agent"),
    run_command("echo once >> log.txt"),
    call_tool("move_file", source="app.py", destination="src/app.py"),
    write_file("app.py/README", "It has moved.\n"),
]
RUN_ARGUMENTS = ("run", "Task 1", "--check", "grep -q agent list.txt")


@pytest.fixture
def project(project, model):
    project = ForkedProject(project.root, project.server)
    model.respond = create_stateless_responder(lambda write_number: STEPS)
    project.commit_files({"list.txt": LIST_CONTENT, "log.txt": "", "notes.txt": "notes\n"})
    project.write_files({"notes.txt": "staged\n"})
    project.run_git("add", "notes.txt")
    project.write_files({"notes.txt": "unstaged\n", "loose.txt": "untracked\n"})
    return project


@pytest.fixture
def sweep(project, tmp_path, part):
    def iter_killed_copies(*command, min_writes, setup=lambda copy: None):
        """Yield, for each write in this part, a copy of the project in which `command` was killed at that write."""
        for write_number in itertools.count(part + 1, PART_COUNT):
            copy = project.copy_to(tmp_path / str(write_number))
            setup(copy)
            result = copy.run_cli(*command, exit_code=None, prepare=partial(kill_at_write, write_number))
            if result.exit_code != -signal.SIGKILL:
                break
            print("Killed at write", write_number)
            yield copy
            copy.run_fsck()
            shutil.rmtree(copy.root)
        print("Points in this part:", (write_number - 1) // PART_COUNT)
        assert write_number > min_writes

    return iter_killed_copies


def snapshot_code(project):
    """Return the state of HEAD, the index and the files, excluding plan records."""
    files = {
        path: content
        for path, content in project.snapshot_checkout()[0].items()
        if not path.startswith(".cleveragents/")
    }
    return project.read_code_tree(), project.list_dirty_paths(), project.run_git("diff", "--cached"), files


def list_committed_tools(project, plan):
    return project.run_git("log", "--format=%(trailers:key=Tool,valueonly)", plan["branch"]).split()


@every_part
def test_run_killed_at_any_write_resumes_to_same_result(project, tmp_path, sweep):
    reference = project.copy_to(tmp_path / "unbroken")
    expected, snapshot_before = reference.run_json(*RUN_ARGUMENTS), project.snapshot_checkout()
    for copy in sweep(*RUN_ARGUMENTS, min_writes=100):
        assert copy.snapshot_checkout() == snapshot_before
        if plans := copy.run_json("plan", "list"):
            assert plans[0]["interrupted"] or plans[0]["processing_state"] == "complete"
        plan = copy.run_json(*(("plan", "execute") if plans else RUN_ARGUMENTS))
        assert (plan["processing_state"], plan["checks"][0]["passed"]) == ("complete", True)
        assert copy.read_code_tree(plan["branch"]) == reference.read_code_tree(expected["branch"])
        assert list_committed_tools(copy, plan) == list_committed_tools(reference, expected)
        assert copy.snapshot_checkout() == snapshot_before


@every_part
@pytest.mark.parametrize("apply_mode", ["merge", "carry"])
def test_apply_killed_at_any_write_is_atomic(project, tmp_path, sweep, apply_mode):
    if apply_mode == "carry":
        project.write_files({"list.txt": LIST_CONTENT.replace("a", "staged")})
        project.run_git("add", "list.txt")
        project.write_files({"list.txt": LIST_CONTENT.replace("a", "staged").replace("d", "unstaged")})
    plan = project.run_json(*RUN_ARGUMENTS[:2], *(["--dirty"] if apply_mode == "carry" else RUN_ARGUMENTS[2:]))
    project.write_files({"README.md": "The target has moved.\n"})
    project.run_git("commit", "-m", "Move on", "README.md")
    reference = project.copy_to(tmp_path / "unbroken")
    reference.apply_plan(plan)
    expected_by_state = {"complete": snapshot_code(project), "applied": snapshot_code(reference)}
    for copy in sweep("plan", "apply", min_writes=50):
        state = copy.run_json("plan", "list")[0]["processing_state"]
        assert snapshot_code(copy) == expected_by_state[state]
        assert copy.apply_plan(plan)["processing_state"] == "applied"
        assert snapshot_code(copy) == expected_by_state["applied"]
        assert copy.run_git("rev-parse", "HEAD^") == project.run_git("rev-parse", "HEAD")


@pytest.fixture
def conflicting_plan(project):
    plan = project.run_json(*RUN_ARGUMENTS[:2])
    project.write_files({"list.txt": LIST_CONTENT.replace("g", "user"), "README.md": "The target has moved.\n"})
    project.run_git("commit", "-m", "Move on", "list.txt", "README.md")
    return plan


def open_user_worktree(project):
    (row,) = project.run_git("worktree", "list", "--porcelain").split("\nworktree ")[1:]
    return project.with_root(row.split("\n")[0])


@every_part
def test_apply_killed_during_conflict_keeps_checkout_and_branch(project, sweep, conflicting_plan):
    snapshot_before = project.snapshot_checkout()
    for copy in sweep("plan", "apply", min_writes=40):
        assert copy.apply_plan(conflicting_plan, exit_code=3)["error"]["code"] == "conflict"
        assert copy.snapshot_checkout() == snapshot_before
        assert copy.read_code_tree(conflicting_plan["branch"]) == project.read_code_tree(conflicting_plan["branch"])
        assert "<<<<<<< main" in open_user_worktree(copy).read_file("list.txt")


@every_part
@pytest.mark.parametrize("command", ["sync", "cancel"])
def test_sync_or_cancel_killed_at_any_write_keeps_resolution(project, sweep, conflicting_plan, command):
    """`sync` commits the user's resolution and `cancel` rescues it. Neither may lose it or the target's changes."""

    def resolve_conflict(copy):
        copy.apply_plan(conflicting_plan, exit_code=3)
        open_user_worktree(copy).write_files({"list.txt": "by hand\n"})

    for copy in sweep("plan", command, min_writes=20, setup=resolve_conflict):
        if "error" in (result := copy.run_json("plan", "sync", conflicting_plan["id"], exit_code=None)):
            assert command == "cancel"
            assert result["error"]["code"] in ("conflict", "plan_closed")
            assert "by hand" in [copy.run_git("show", f"{ref}:list.txt") for ref in copy.list_rescue_refs()]
        else:
            assert copy.read_blob(conflicting_plan, "list.txt") == b"by hand\n"
            assert copy.read_blob(conflicting_plan, "README.md") == b"The target has moved.\n"
            assert open_user_worktree(copy).list_dirty_paths() == []
