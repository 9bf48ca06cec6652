"""Recovery from killed git processes, full disks, lost connections and corrupt files."""

import os
import signal
import subprocess
from functools import partial

import pytest
from support import require_programs, skip_unavailable
from support.cli_driver import CLI_COMMAND, edit_file, report_done, run_command, submit_strategy, wait_until, write_file
from support.fixtures import forked_project  # noqa: F401
from support.forked import limit_file_size
from support.model_server import break_stream, build_http_error
from support.stateless_model import create_stateless_responder

EDIT = edit_file("app.py", "0", "1")
FILE_NAMES = ["a.txt", "b.trap", "c.txt"]


def install_kill_filter(project, tmp_path, pids):
    """Install a smudge filter that kills `pids` once, after git writes a.txt and before it writes c.txt.

    In `pids`, `$gits` expands to the git processes and `$top` to the process that started them.
    """
    require_programs("ps")
    (tmp_path / "armed").touch()
    script = f"""
        if rm {tmp_path}/armed 2>/dev/null; then
            top=$PPID
            while [ "$(ps -o comm= -p $top)" = git ]; do gits="$top $gits"; top=$(ps -o ppid= -p $top | tr -d ' '); done
            kill -9 {pids}
        fi
        cat"""
    project.run_git("config", "filter.trap.smudge", project.write_script(tmp_path / "trap", script))
    project.write_files({".git/info/attributes": "*.trap filter=trap\n"})


@pytest.fixture
def plan(project):
    project.commit_files(dict.fromkeys(FILE_NAMES, "old\n"))
    plan = project.run_plan([write_file(name, "new\n") for name in [*FILE_NAMES, "a/added.txt"]])
    project.write_files({"README.md": "staged\n"})
    project.run_git("add", "README.md")
    project.write_files({"app.py": "unstaged\n"})
    return plan


@pytest.mark.parametrize("pids", ["$gits", "$top $gits", "$top"])
def test_apply_killed_during_checkout_recovers_consistent_state(project, plan, tmp_path, pids):
    install_kill_filter(project, tmp_path, pids)
    snapshot_before, dirty_paths = project.snapshot_checkout(), project.list_dirty_paths()
    project.run_cli("plan", "apply", exit_code=-signal.SIGKILL if "top" in pids else 3)
    if pids == "$gits":
        assert project.snapshot_checkout() == snapshot_before
        assert not list(project.root.glob(".git/*.lock"))
    elif pids == "$top $gits":
        assert (project.read_file("a.txt"), project.read_file("c.txt")) == ("new\n", "old\n")
        assert "was undone" in project.run_cli("plan", "list").stderr
        assert project.snapshot_checkout() == snapshot_before
    project.apply_plan(plan)
    assert ({project.read_file(name) for name in FILE_NAMES}, project.list_dirty_paths()) == ({"new\n"}, dirty_paths)
    project.run_fsck()


def test_recovery_in_moved_repo_keeps_edits_made_after_crash(project, plan, tmp_path):
    install_kill_filter(project, tmp_path, "$top $gits")
    project.run_cli("plan", "apply", exit_code=-signal.SIGKILL)
    project.write_files({"a.txt": "mine\n", "c.txt": "ol"})
    moved_project = project.move_to(tmp_path / "moved")
    moved_project.run_cli("plan", "list")
    assert [moved_project.read_file(name) for name in FILE_NAMES] == ["mine\n", "old\n", "ol"]
    assert not (moved_project.root / "a").exists()


def test_partial_worktree_is_not_treated_as_user_edits(project, plan, tmp_path):
    install_kill_filter(project, tmp_path, "$top $gits")
    project.run_cli("plan", "path", exit_code=-signal.SIGKILL)
    assert project.apply_plan(plan)["changes"] == plan["changes"]
    assert project.open_worktree(plan).read_file("c.txt") == "new\n"


def test_apply_with_failing_filter_leaves_checkout_unchanged(project, plan):
    project.write_files({".git/info/attributes": "*.trap filter=picky\n"})
    for key, value in {"smudge": "grep -v new || { echo No. >&2; exit 1; }", "clean": "cat", "required": 1}.items():
        project.run_git("config", f"filter.picky.{key}", value)
    snapshot_before = project.snapshot_checkout()
    assert "No." in project.apply_plan(plan, exit_code=3)["error"]["message"]
    assert project.snapshot_checkout() == snapshot_before


def test_apply_with_truncated_write_restores_file(project):
    project.commit_files({"large.txt": "old\n"})
    plan = project.run_plan([EDIT, run_command("yes | head -c 300000 > large.txt")])
    snapshot_before = project.snapshot_checkout()
    project.apply_plan(plan, exit_code=3, prepare=partial(limit_file_size, 2**17))
    assert project.snapshot_checkout() == snapshot_before
    assert project.apply_plan(plan)["processing_state"] == "applied"


@pytest.mark.parametrize("max_file_bytes", [300, 1500, 4000, 6000, 8000])
def test_run_over_file_size_limit_is_resumable(project, model, max_file_bytes):
    model.respond = create_stateless_responder(
        lambda number: [EDIT, write_file("long.txt", "line\n" * 500), run_command("echo once >> log.txt")]
    )
    assert (
        "too large"
        in project.run_cli("run", "Task 1", exit_code=1, prepare=partial(limit_file_size, max_file_bytes)).stderr
    )
    plan = project.run_json(*(("plan", "execute") if project.run_json("plan", "list") else ("run", "Task 1")))
    assert [project.read_blob(plan, path) for path in ("app.py", "log.txt")] == [b"VALUE = 1\n", b"once\n"]
    project.run_fsck()


# Runs in a private mount namespace. Mounts a small tmpfs at $1, runs the command in a copy of the repo there with
# $2 KiB free, and copies the resulting repo to $1-after.
FULL_DISK_SCRIPT = """
    disk=$1 free=$2 && shift 2
    mount -t tmpfs -o size=4m small "$disk" && cp -a . "$disk/repo" && cd "$disk/repo" || exit 99
    head -c "${free}K" /dev/zero > ../reserved; cat /dev/zero > ../filler 2> /dev/null; rm ../reserved
    XDG_STATE_HOME=$disk/state "$@"
    code=$?
    cp -a . "$disk-after"
    exit $code
"""


def run_on_full_disk(project, mount_point, free_kib, *args):
    """Run the CLI with `free_kib` of disk space, assert that it fails cleanly, and return a copy of the repo."""
    require_programs("unshare")
    mount_point.mkdir()
    command = ["unshare", "-rm", "sh", "-c", FULL_DISK_SCRIPT, "sh", mount_point, str(free_kib), *CLI_COMMAND, *args]
    process = subprocess.run(
        command, cwd=project.root, env=os.environ | project.server.env, capture_output=True, text=True
    )
    if not (repo_copy := mount_point.with_name(f"{mount_point.name}-after")).exists():
        skip_unavailable(f"a tmpfs cannot be mounted here: {process.stderr}")
    assert process.returncode in (1, 3), process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    assert "space" in process.stderr or "disk has free space" in process.stderr, process.stderr
    return project.with_root(repo_copy)


@pytest.mark.parametrize("free_kib", [0, 40, 120, 200])
def test_run_on_full_disk_is_resumable(project, model, tmp_path, free_kib):
    model.respond = create_stateless_responder(lambda number: [EDIT, write_file("long.txt", "line\n" * 20_000)])
    recovered = run_on_full_disk(project, tmp_path / "disk", free_kib, "run", "Task 1")
    assert recovered.snapshot_checkout() == project.snapshot_checkout()
    plan = recovered.run_json(*(("plan", "execute") if recovered.run_json("plan", "list") else ("run", "Task 1")))
    assert [recovered.read_blob(plan, path) for path in ("app.py", "long.txt")] == [b"VALUE = 1\n", b"line\n" * 20_000]
    recovered.run_fsck()


@pytest.mark.parametrize("free_kib", [0, 30, 80, 200])
def test_apply_on_full_disk_rolls_back_and_can_be_retried(project, tmp_path, free_kib):
    project.commit_files({"large.txt": "old\n"})
    plan = project.run_plan([EDIT, run_command("seq 100000 > large.txt")])
    project.write_files({"README.md": "mine\n"})
    recovered = run_on_full_disk(project, tmp_path / "disk", free_kib, "plan", "apply")
    recovered.run_cli("plan", "list")
    assert recovered.snapshot_checkout() == project.snapshot_checkout()
    recovered.apply_plan(plan)
    assert recovered.read_code_tree() == recovered.read_code_tree(plan["branch"])
    assert recovered.list_dirty_paths() == [" M README.md"]
    recovered.run_fsck()


def test_run_retries_broken_stream_and_resumes_after_error(project, model):
    model.queue_turns(submit_strategy(), break_stream(), EDIT, build_http_error(400, "The gateway is gone."))
    assert project.run_json("run", "Set the value", "--check", "true", exit_code=1)["processing_state"] == "errored"
    model.queue_turns(report_done())
    plan = project.run_json("plan", "execute")
    assert (project.read_blob(plan, "app.py"), len(project.list_tool_results())) == (b"VALUE = 1\n", 2)


@pytest.fixture
def paused_plan(project, model):
    model.queue_turns(submit_strategy(), EDIT)
    return project.run_json("run", "Set the value", "--check", "true", "--max-turns", 2, exit_code=3)


def test_execute_with_truncated_last_journal_line_resumes(project, model, paused_plan):
    with project.get_journal_path(paused_plan).open("ab") as journal:
        journal.write(b'{"type":"reply","mess')
    model.queue_turns(report_done())
    assert project.run_json("plan", "execute")["processing_state"] == "complete"
    assert len(project.list_tool_results()) == 2
    assert project.run_json("plan", "trace")[-1]["state"] == "complete"


CORRUPTIONS = {
    "changed": lambda lines: [line.replace(b"Set the", b"Sat the") for line in lines],
    "lost": lambda lines: lines[:2] + lines[3:],
    "repeated": lambda lines: lines + lines[-1:],
    "zeroed": lambda lines: [b"\0" * 40 + b"\n", *lines[1:]],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_journal_fails_closed_without_affecting_other_plans(project, model, paused_plan, corruption):
    other_plan = project.run_plan(write_file("other.txt", ""))
    journal, request_count = project.get_journal_path(paused_plan), len(model.requests)
    journal.write_bytes(
        corrupt_data := b"".join(CORRUPTIONS[corruption](journal.read_bytes().splitlines(keepends=True)))
    )
    error = project.run_json("plan", "execute", paused_plan["id"], exit_code=1)["error"]
    assert error["code"] == "bad_journal"
    assert str(journal) in error["message"]
    assert (len(model.requests), journal.read_bytes()) == (request_count, corrupt_data)
    assert len(project.run_json("plan", "list")) == 2
    project.apply_plan(other_plan)

    journal.unlink()
    model.queue_turns(report_done())
    assert project.read_blob(project.run_json("plan", "execute"), "app.py") == b"VALUE = 1\n"


@pytest.mark.parametrize(
    ("record", "error_code"),
    [("format: 2\nnovel: true\n", "newer_format"), ("{[", None), ("- 1\n", None), (None, "bad_plan")],
)
def test_invalid_plan_file_fails_closed_without_affecting_other_plans(project, paused_plan, record, error_code):
    other_plan = project.run_plan(write_file("other.txt", ""))
    project.run_git("switch", paused_plan["branch"])
    tip = project.commit_files({paused_plan["file"]: record})
    project.run_git("switch", "main")
    for command in ("execute", "apply", "cancel"):
        error = project.run_json("plan", command, paused_plan["id"], exit_code=None)["error"]
        assert error_code in (None, error["code"])
        assert paused_plan["name"] in error["message"]
    list_result = project.run_cli("plan", "list", "--format", "json")
    assert [plan["id"] for plan in list_result.json] == [other_plan["id"]]
    assert paused_plan["name"] in list_result.stderr
    project.apply_plan(other_plan)
    project.run_json("gc", "--force", "--older-than", 0)
    assert project.run_git("rev-parse", paused_plan["branch"]) == tip
    assert project.get_journal_path(paused_plan).exists()


def test_execute_with_stale_branch_lock_removes_it(project, model, paused_plan):
    (lock := project.root / f".git/refs/heads/{paused_plan['branch']}.lock").touch()
    os.utime(lock, (1, 1))
    model.queue_turns(report_done())
    assert project.run_json("plan", "execute")["processing_state"] == "complete"


def test_apply_with_locked_target_names_lock_and_changes_nothing(project, plan):
    (lock := project.root / ".git/refs/heads/main.lock").touch()
    os.utime(lock, (1, 1))
    snapshot_before = project.snapshot_checkout()
    assert "main.lock" in project.apply_plan(plan, exit_code=3)["error"]["message"]
    assert project.snapshot_checkout() == snapshot_before
    assert lock.exists()


@pytest.mark.parametrize("next_operation", ["another plan", "gc", "move"])
def test_changes_of_killed_command_survive_worktree_reuse(project, model, home, tmp_path, next_operation):
    model.queue_turns(submit_strategy(), run_command("echo once >> log.txt; sleep 600"))
    with project.start_cli("run", "Write a log"):
        wait_until(lambda: any(path.read_text() for path in home.glob(".local/state/*/repos/*/pool/*/tree/log.txt")))
    (plan,) = project.run_json("plan", "list")
    if next_operation == "another plan":
        assert [change["path"] for change in project.run_plan(EDIT)["changes"]] == ["app.py"]
    elif next_operation == "gc":
        project.run_json("gc")
    else:
        project = project.move_to(tmp_path / "moved")
    model.queue_turns(report_done(), report_done())
    assert project.read_blob(project.run_json("plan", "execute", plan["id"]), "log.txt") == b"once\n"
    assert project.list_rescue_refs() == []
