"""Controlling a plan from another process, and running many plans concurrently."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from support.cli_driver import edit_file, report_done, run_command, submit_strategy, wait_until, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import stall_response
from support.stateless_model import create_stateless_responder

FIX_CALL = edit_file("app.py", "0", "1")


def get_plan_state(project):
    return project.run_json("plan", "list")[0]["processing_state"]


def test_detached_plan_can_be_followed_paused_resumed_and_cancelled(project, model):
    model.queue_turns(submit_strategy(), FIX_CALL, stall_response(), write_file("new.txt", "new\n"), stall_response())
    plan = project.run_json("run", "Set the value", "--detach")
    wait_until(lambda: len(model.requests) == 3)
    assert get_plan_state(project) == "processing"
    for command in (("execute",), ("apply",), ("sync",), ("resume", "--detach")):
        assert project.run_json("plan", *command, exit_code=1)["error"]["code"] == "plan_running"
    assert project.run_json("gc", "--force")["kept"] == [{"name": plan["name"], "why": "it is running"}]
    assert project.run_json("uninstall", "--yes", exit_code=1)["error"]["code"] == "plan_running"

    with project.start_cli("plan", "trace", "--follow", "--format", "json") as follower:
        wait_until(lambda: b"edit_file" in follower.read_stdout())
        paused_plan = project.run_json("plan", "pause")
        events = [json.loads(line) for line in follower.communicate()[0].splitlines()]
    assert (paused_plan["processing_state"], paused_plan["interrupted"], events[-1]["state"]) == (
        "paused",
        False,
        "paused",
    )

    project.run_json("plan", "resume", "--detach")
    wait_until(lambda: len(model.requests) == 5)
    assert project.run_json("plan", "cancel")["processing_state"] == "cancelled"
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "new.txt"]


def test_run_detached_with_apply_applies_plan(project, model):
    model.queue_turns(submit_strategy(), FIX_CALL, report_done())
    project.run_json("run", "Set the value", "--detach", "--apply", "--check", "true")
    project.run_cli("plan", "trace", "--follow")
    assert (get_plan_state(project), project.read_file("app.py")) == ("applied", "VALUE = 1\n")


def test_concurrent_execute_commands_run_plan_once(project, model):
    model.respond = create_stateless_responder(lambda number: [run_command("echo once >> log.txt"), FIX_CALL])
    plan = project.run_json("run", "Task 1", "--max-turns", 1, exit_code=3)
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda _: project.run_json("plan", "execute", "--max-turns", 9, exit_code=None), range(4))
        )
    assert {result["error"]["code"] for result in results if "error" in result} <= {"plan_running"}
    assert (get_plan_state(project), project.read_blob(plan, "log.txt"), len(model.requests)) == (
        "complete",
        b"once\n",
        5,
    )


def test_apply_includes_user_commit_made_during_run(project, model):
    def commit_as_user(request):
        user_worktree = project.open_worktree(project.run_json("plan", "list")[0])
        user_worktree.commit_files({"hand.txt": "by hand\n"})
        user_worktree.write_files({"README.md": "not committed\n"})
        return write_file("agent.txt", "agent\n")

    project.apply_plan(project.run_plan(FIX_CALL, commit_as_user, check="test -e hand.txt"))
    assert project.list_files("HEAD") == ["README.md", "agent.txt", "app.py", "hand.txt"]
    assert project.read_file("README.md") == "not committed\n"


def test_step_conflicting_with_user_edit_is_saved_to_rescue_ref(project, model):
    def edit_as_user(request):
        project.open_worktree(project.run_json("plan", "list")[0]).write_files({"app.py": "mine\n"})
        return FIX_CALL

    model.queue_turns(submit_strategy(), edit_as_user)
    stopped_plan = project.run_json("run", "Set the value", exit_code=3)
    (ref,) = project.list_rescue_refs()
    assert ref in stopped_plan["error"]["message"]
    assert project.run_git("show", f"{ref}:app.py") == "VALUE = 1"
    assert project.open_worktree(stopped_plan).read_file("app.py") == "mine\n"


def run_concurrently(project, commands):
    with ExitStack() as stack:
        processes = [stack.enter_context(project.start_cli(*command, "--format", "json")) for command in commands]
        outputs = [process.communicate() for process in processes]
        assert [process.returncode for process in processes] == [0] * len(commands), outputs
    return [json.loads(stdout) for stdout, _ in outputs]


def test_run_and_apply_32_concurrent_plans_keeps_user_commits(project, model, home):
    numbers = range(32)
    project.commit_files({"shared.txt": "".join(f"slot {n}.\n\n" for n in numbers)})
    respond_with_steps = create_stateless_responder(
        lambda n: [edit_file("shared.txt", f"slot {n}.", f"plan {n}."), run_command(f"echo {n} > file{n}.txt")]
    )
    start_barrier, finished = threading.Barrier(len(numbers), timeout=240), threading.Event()

    def build_response(request):
        if len(request.messages) == 1:
            start_barrier.wait()
        return respond_with_steps(request)

    def commit_until_finished():
        commits = []
        while not finished.wait(0.05):
            commits.append(project.commit_files({"user.txt": f"{len(commits)}\n"}))
        return commits

    model.respond = build_response
    with ThreadPoolExecutor() as pool:
        commits_future = pool.submit(commit_until_finished)
        try:
            plans = run_concurrently(
                project, [("run", f"Task {n}", "--check", f"test -e file{n}.txt") for n in numbers]
            )
        finally:
            finished.set()
    project.write_files({"README.md": "mine\n"})
    applied_plans = run_concurrently(project, [("plan", "apply", plan["id"]) for plan in plans])

    assert {plan["processing_state"] for plan in applied_plans} == {"applied"}
    assert project.read_file("shared.txt") == "".join(f"plan {n}.\n\n" for n in numbers)
    assert [project.read_file(f"file{n}.txt") for n in numbers] == [f"{n}\n" for n in numbers]
    assert set() < set(commits_future.result()) <= set(project.run_git("rev-list", "HEAD").split())
    assert project.list_dirty_paths() == [" M README.md"]
    for slot in home.glob(".local/state/*/repos/*/pool/*/"):
        os.utime(slot, (0, 0))
    model.respond = None
    project.run_plan(write_file("last.txt", "last"))
    assert len(list(home.glob(".local/state/*/repos/*/pool/*/"))) <= 4
    project.run_fsck()


def test_signal_during_finalizer_raises_interrupted():
    script = """
import signal, time
from cleveragents.core import signals
class SignalingFinalizer:
    def __del__(self):
        signal.raise_signal(signals.PAUSE_SIGNAL)
signals.install_handlers()
try:
    SignalingFinalizer()
    time.sleep(60)
except signals.SignalInterrupt:
    print("stopped")
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "stopped\n"
