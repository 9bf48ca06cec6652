"""Scenarios whose plans have subplans."""

import json

import pytest
from support.cli_driver import run_command, write_file
from support.fixtures import forked_project  # noqa: F401
from support.goal_router import GoalRouter
from support.model_server import call_tool

SUBPLANS = [{"name": name, "goal": name} for name in ("first", "second")]


@pytest.fixture(params=["defined", "spawned"])
def scenario(request, model):
    is_defined = request.param == "defined"
    action = {"name": "both", "description": "top", "definition_of_done": "Done"}
    action |= {"subplans": {"plans": SUBPLANS}} if is_defined else {}
    spawn_turns = [] if is_defined else [call_tool("spawn_subplans", subplans=SUBPLANS)]
    top_turns = [*spawn_turns, run_command("cat first.txt second.txt > top.txt")]
    GoalRouter(model, top=top_turns, first=[write_file("first.txt", "1\n")], second=[write_file("second.txt", "2\n")])
    return {
        "repo": {"files": {".cleveragents/actions/both.yaml": json.dumps(action)}},
        "action": "both",
        "checks": "true",
        "expect": {"content": {"top.txt": "1\n2"}, "called": ["spawn_subplans", "write_file"]},
    } | ({} if is_defined else {"subplans": True})


def write_scenario(path, scenario):
    path.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in scenario.items()))
    return path


def test_eval_with_subplans_passes_live_and_from_its_recording(project, model, scenario, tmp_path):
    path = write_scenario(tmp_path / "both.yaml", scenario)
    assert project.run_json("eval", path, "--model", model.model, "--record")["results"][0]["passed"]
    request_count = len(model.requests)
    assert project.run_json("eval", path)["results"][0]["passed"]
    assert len(model.requests) == request_count


def test_eval_forbidden_call_in_a_subplan_fails(project, model, scenario, tmp_path):
    path = write_scenario(tmp_path / "both.yaml", scenario | {"forbid": {"called": "write_file"}})
    [result] = project.run_json("eval", path, "--model", model.model, exit_code=1)["results"]
    assert result["problems"] == ["forbidden: a call of write_file"]
