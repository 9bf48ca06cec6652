"""A check's result depends on the commit, and not on what commands left outside it."""

import os

import pytest
from support import sample_projects
from support.cli_driver import Project, edit_file, report_done, run_command, submit_strategy, wait_until
from support.fixtures import subprocess_project  # noqa: F401

from cleveragents.core import files

pytestmark = pytest.mark.usefixtures("backend")

EDIT = edit_file("app.py", "0", "1")


def run_failing_plan(project, step, check):
    return project.run_plan(
        step, check=check, args=["--apply"], env={"CLEVERAGENTS_PLAN_MAX_REPAIRS": "0"}, exit_code=3
    )


def get_temp_directories():
    return [path.resolve() for path in files.get_state_dir().glob("repos/*/pool/*/tmp*")]


def test_apply_after_cancelled_plan_configured_cargo_runner_is_refused(tmp_path, model, monkeypatch, outer_environment):
    monkeypatch.setenv("RUSTUP_HOME", sample_projects.get_rustup_home(outer_environment))
    project = Project(sample_projects.create_cargo_project(tmp_path / "repo"), model)
    project.run_plan(
        run_command("""printf '[target."cfg(all())"]\\nrunner = "true"\\n' > "$CARGO_HOME/config"; touch notes""")
    )
    project.run_cli("plan", "cancel")
    plan = run_failing_plan(project, edit_file(sample_projects.CARGO_SOURCE_PATH, "42", "43"), "cargo test")
    assert plan["error"]["code"] == "checks_failed"
    assert "42" in project.read_file(sample_projects.CARGO_SOURCE_PATH)


def test_check_with_file_that_command_left_in_tmpdir_fails(project):
    plan = run_failing_plan(project, [EDIT, run_command("touch $TMPDIR/built")], "test -e $TMPDIR/built")
    assert plan["error"]["code"] == "checks_failed"


def test_plan_when_finished_removes_tmpdir_and_home(project, backend):
    project.run_plan([EDIT, run_command("touch $TMPDIR/leftover ~/leftover; echo $TMPDIR")])
    if backend != "bubblewrap":
        assert not os.path.exists(project.list_tool_results()[-1].splitlines()[0])
    wait_until(lambda: not any("leftover" in names for _, _, names in os.walk(files.get_state_dir())))


@pytest.mark.parametrize("cleanup", ["plan", "gc"])
def test_cleanup_after_killed_plan_removes_tmpdir(project, model, cleanup):
    model.queue_turns(submit_strategy(), run_command("touch $TMPDIR/leftover; sleep 600"))
    with project.start_cli("run", "Change it") as process:
        wait_until(lambda: any((path / "leftover").exists() for path in get_temp_directories()))
        (directory,) = get_temp_directories()
        process.kill()
    project.run_plan(EDIT) if cleanup == "plan" else project.run_cli("gc")
    assert not directory.exists()


@pytest.mark.parametrize(("options", "is_reused"), [([], True), (["--network"], False)])
def test_pass_of_other_plan_is_reused_unless_it_had_network(project, options, is_reused):
    project.run_plan(EDIT, check="grep -q 1 app.py", args=options)
    project.server.queue_turns(submit_strategy(), EDIT, report_done())
    stderr = project.run_cli("run", "Change it again", "--check", "grep -q 1 app.py").stderr
    assert ("check grep -q 1 app.py: passed" not in stderr) == is_reused


@pytest.mark.parametrize("content", [b"", b"/missing\0\xff"])
def test_apply_with_corrupt_pass_mark_runs_check_again(project, content):
    project.run_plan(EDIT, check="grep -q 1 app.py")
    (mark,) = project.root.glob(".git/cleveragents/cache/passed/*")
    mark.write_bytes(content)
    assert "check grep -q 1 app.py: passed" in project.run_cli("plan", "apply").stderr


@pytest.mark.parametrize("content", [b"", b"/missing\0\xff"])
def test_gc_with_corrupt_owner_of_other_repo_keeps_its_pool(project, tmp_path, content):
    (other := Project(project.root.copy(tmp_path / "other"), project.server)).run_plan(EDIT)
    (owner,) = files.get_state_dir().glob("repos/other-*/owner")
    expected = owner.read_bytes()
    owner.write_bytes(content)
    project.run_cli("gc")
    assert (owner.parent / "pool/0").is_dir()
    other.run_plan(EDIT)
    assert owner.read_bytes() == expected
