"""Subplans of plans that workers run."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.cli_driver import run_command, wait_until, write_file
from support.definitions import write_definition
from support.goal_router import GoalRouter, get_goal
from support.model_server import call_tool

SUBPLANS = [{"name": name, "goal": name} for name in ("first", "second")]
BLOCKED = call_tool("report", status="blocked", summary="Which name?", evidence=[])


@pytest.fixture(params=["defined", "spawned"])
def start_arguments(request, project, remote, model):
    """Script a plan with two subplans, and return the command that starts it."""
    is_defined = request.param == "defined"
    write_definition(
        project, "action", "both", description="top", **({"subplans": {"plans": SUBPLANS}} if is_defined else {})
    )
    project.run_git("add", ".cleveragents")
    project.run_git("commit", "--quiet", "--message", "Define the action")
    project.run_git("push", "--quiet")
    spawn_turns = [] if is_defined else [call_tool("spawn_subplans", subplans=SUBPLANS)]
    top_turns = [*spawn_turns, run_command("cat first.txt second.txt > top.txt")]
    GoalRouter(model, top=top_turns, first=[write_file("first.txt", "1\n")], second=[write_file("second.txt", "2\n")])
    return ["plan", "use", "both", "--check", "true", *([] if is_defined else ["--subplans"])]


def read_result(project, plan):
    plan = project.run_json("plan", "status", plan["id"])
    outcomes = [(entry["name"], entry["outcome"]) for entry in plan["subplans"]]
    return plan["processing_state"], outcomes, project.run_cli("plan", "diff", plan["id"], "--format", "plain").stdout


def test_worker_with_subplans_matches_a_local_run(project, clone_factory, start_arguments):
    expected = read_result(project, project.run_json(*start_arguments))
    assert expected[:2] == ("complete", [("first", "merged"), ("second", "merged")])
    plan = project.run_json(*start_arguments, "--queue", "--publish")
    clone_factory("worker").run_cli("worker", "--once", "--publish")
    project.run_git("fetch", "--quiet")
    assert read_result(project, plan) == expected


def test_dask_with_subplans_matches_a_local_run(project, model, start_arguments, tmp_path):
    expected = read_result(project, project.run_json(*start_arguments))
    dask, scheduler_file = Path(sys.executable).with_name("dask"), tmp_path / "scheduler.json"
    options = ["--host", "127.0.0.1", "--scheduler-file", scheduler_file, "--no-dashboard"]
    options += ["--dashboard-address", "127.0.0.1:0"]
    (input_path := tmp_path / "inputs.jsonl").write_text("{}\n")
    with ExitStack() as stack:
        for arguments in (["scheduler", "--port", "0"], ["worker", "--nthreads", "1", "--no-nanny"]):
            command, environment = [dask, *arguments, *options], os.environ | model.env
            process = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL, start_new_session=True)
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        [plan] = project.run_json(*start_arguments, "--each", input_path, "--scheduler", address)
    assert read_result(project, plan) == expected


@pytest.fixture
def paused_plan(project, clone_factory, model, start_arguments, request):
    """A plan whose worker stopped while its second subplan had written a file and was blocked."""
    router = model.respond
    large_file_turns = [run_command("head -c 20000000 /dev/urandom > large.bin"), run_command("rm large.bin")]
    for goal in getattr(request, "param", ()):
        router.turns[goal][:0] = large_file_turns
    router.turns["second"].append(BLOCKED)
    plan = project.run_json(*start_arguments, "--queue", "--publish")
    assert clone_factory("worker").run_json("worker", "--once")[0]["outcome"] == "paused"
    # A subplan that restarted would write nothing, so the result shows whether its commits were kept.
    router.turns["second"], router.turns["top"] = [], router.turns["top"][-1:]
    return plan


@pytest.mark.parametrize("resumer", ["owner", "worker"])
def test_resume_open_subplan_in_another_clone_keeps_its_work(project, clone_factory, paused_plan, model, resumer):
    project.run_git("fetch", "--quiet")
    if resumer == "owner":
        project.run_cli("plan", "execute", paused_plan["id"])
    else:
        project.run_cli("plan", "execute", paused_plan["id"], "--queue", "--publish")
        assert [item["outcome"] for item in clone_factory("other").run_json("worker", "--once")] == ["complete"]
        project.run_git("fetch", "--quiet")
    assert read_result(project, paused_plan)[:2] == ("complete", [("first", "merged"), ("second", "merged")])
    assert "Did second." in [request for request in model.requests if get_goal(request) == "top"][-1].text
    assert not any("attachment is not available" in request.text for request in model.requests)
    project.run_cli("plan", "apply", paused_plan["id"])
    assert project.read_file("top.txt") == "1\n2\n"


@pytest.mark.parametrize("paused_plan", [["first"], ["second"]], indirect=True)
def test_worker_open_subplan_omits_deleted_large_file(project, remote, paused_plan):
    assert "large.bin" not in project.run_git("rev-list", "--objects", "--all", cwd=remote)
    project.run_git("fetch", "--quiet")
    project.run_cli("plan", "execute", paused_plan["id"])
    assert project.read_blob(paused_plan, "top.txt") == b"1\n2\n"


@pytest.mark.parametrize("is_subplan_fetched", [False, True])
def test_apply_fetched_plan_with_open_subplan_is_rejected(project, paused_plan, is_subplan_fetched):
    project.run_git("fetch", "--quiet", "origin", *([] if is_subplan_fetched else [paused_plan["branch"]]))
    assert (
        project.run_json("plan", "apply", paused_plan["id"], "--yes", exit_code=3)["error"]["code"] == "subplan_waiting"
    )


def test_execute_without_the_subplan_branch_fetches_it(project, paused_plan):
    project.run_git("fetch", "--quiet", "origin", paused_plan["branch"])
    project.run_cli("plan", "execute", paused_plan["id"])
    assert project.read_blob(paused_plan, "top.txt") == b"1\n2\n"
