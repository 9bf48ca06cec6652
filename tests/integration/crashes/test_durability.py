"""Git objects stay reachable while in use, and are flushed to disk before the target ref is updated."""

import re
import subprocess
from contextlib import contextmanager

import pytest
from support import require_programs
from support.cli_driver import CLI_COMMAND, edit_file, report_done, run_command, submit_strategy, wait_until, write_file
from support.fixtures import forked_project  # noqa: F401

EDIT = edit_file("app.py", "0", "1")
UNCONFINED = {"CLEVERAGENTS_SANDBOX_MODE": "off"}  # the commands below signal through a file outside the worktree


def create_pause_command(directory):
    return f"touch {directory}/paused; while test -e {directory}/paused; do sleep 0.05; done"


@contextmanager
def prune_at_pause(project, directory, *arguments):
    """Run a command, and `git gc --prune=now` while it is paused."""
    with project.start_cli(*arguments, env=UNCONFINED) as process:
        wait_until((directory / "paused").exists)
        project.run_git("gc", "--quiet", "--prune=now")
        (directory / "paused").unlink()
        output = process.communicate()
        assert process.returncode == 0, output
        yield


@pytest.mark.parametrize("step", ["check", "hook"])
@pytest.mark.parametrize("options", [[], ["--dirty"]])
def test_apply_during_prune_merges_complete_objects(project, tmp_path, step, options):
    project.commit_files({"lib/a.txt": "a\n", "lib/b.txt": "b\n"})
    project.write_files({"README.md": "# Uncommitted\n"})
    pause = create_pause_command(tmp_path)
    check = f"if grep -q moved lib/b.txt; then {pause}; fi" if step == "check" else "true"
    plan = project.run_plan(write_file("lib/a.txt", "plan\n"), check=check, args=options)
    project.commit_files({"lib/b.txt": "moved\n"})
    if step == "hook":
        project.write_script(".git/hooks/commit-msg", pause)
    with prune_at_pause(project, tmp_path, "plan", "apply"):
        assert project.get_status(plan)["processing_state"] == "applied"
    assert project.run_git("show", "main:lib/a.txt") == "plan"
    assert project.run_git("for-each-ref", "refs/cleveragents/pins") == ""
    project.run_fsck()


def test_run_during_prune_sends_diff_to_model(project, tmp_path):
    project.run_plan(write_file("earlier.txt", "text\n"), args=["--apply"])
    project.server.queue_turns(
        submit_strategy(), EDIT, run_command(create_pause_command(tmp_path)), report_done(), report_done()
    )
    with prune_at_pause(project, tmp_path, "run", "Change the value"):
        assert "+VALUE = 1" in project.server.requests[-1].messages[-1]["text"]


def test_apply_killed_leaves_no_pin_after_the_next_command(project, tmp_path):
    project.run_plan(EDIT)
    project.write_script(".git/hooks/commit-msg", create_pause_command(tmp_path))
    with project.start_cli("plan", "apply", env=UNCONFINED):
        wait_until((tmp_path / "paused").exists)
    assert project.run_git("for-each-ref", "refs/cleveragents/pins") != ""
    wait_until(
        lambda: project.run_json("plan", "list") and not project.run_git("for-each-ref", "refs/cleveragents/pins")
    )


def trace_flushes(project, tmp_path, ref, *arguments):
    """Return the ids of the objects that a command flushes before its last update of `ref`."""
    require_programs("strace")
    log = tmp_path / "strace.log"
    tracer = ["strace", "-f", "-y", "-o", log, "-e", "trace=fsync,/rename"]
    environment = [f"{name}={value}" for name, value in project.server.env.items()]
    subprocess.run([*tracer, "env", *environment, *CLI_COMMAND, *arguments], cwd=project.root, check=True)
    before_update = re.split(rf'{ref}[\w-]*\.lock"(?!.*{ref}[\w-]*\.lock")', log.read_text(), flags=re.DOTALL)[0]
    return {"".join(parts) for parts in re.findall(r"fsync\(\d+<.*/objects/(\w\w)/(\w{38})>", before_update)}


def list_new_objects(project, new, old):
    return set(project.run_git("rev-list", "--objects", "--no-object-names", new, f"^{old}").split())


@pytest.mark.parametrize("is_checked_out", [True, False])
def test_apply_by_default_flushes_objects_before_ref_update(project, tmp_path, is_checked_out):
    plan = project.run_plan(EDIT)
    if not is_checked_out:
        project.run_git("switch", "--quiet", "--create", "other")
    flushed_ids = trace_flushes(project, tmp_path, "refs/heads/main", "plan", "apply")
    assert flushed_ids >= list_new_objects(project, "main", plan["base"])


@pytest.mark.parametrize(("setting", "should_flush"), [("all", True), ("pack,loose-object", True), ("none", False)])
def test_run_edits_obey_core_fsync(project, tmp_path, setting, should_flush):
    project.run_git("config", "core.fsync", setting)
    project.server.queue_turns(submit_strategy(), EDIT, report_done(), report_done())
    flushed_ids = trace_flushes(project, tmp_path, "refs/heads/cleveragents/", "run", "Change the value")
    new_ids = list_new_objects(project, project.run_json("plan", "status")["branch"], "main")
    assert new_ids & flushed_ids == (new_ids if should_flush else set())
