"""Best-of-N attempts: ranking and applying the winner."""

import pytest
from support.cli_driver import report_done, submit_strategy, wait_until, write_file
from support.definitions import get_error_text
from support.fixtures import forked_project  # noqa: F401
from support.goal_router import GoalRouter
from support.model_server import build_http_error

CHECK_ARGS = ("--check", "grep -q 1 app.py")


def configure_model_turns(model, **turns):
    def build_response(request):
        model_turns = [submit_strategy(), *turns[request.body["model"]]]
        return (
            model_turns[GoalRouter.count_turns(request)]
            if GoalRouter.count_turns(request) < len(model_turns)
            else report_done()
        )

    model.respond = build_response
    return [word for name in turns for word in ("--model", f"openai/{name}")]


def list_attempt_actors(plan):
    return [item["execution_actor"].removeprefix("openai/") for item in plan["attempts"]]


def test_attempts_are_ranked_by_verdicts_then_diff_size(project, model):
    correct_edit, no_turns = write_file("app.py", "VALUE = 1\n"), []
    model_args = configure_model_turns(
        model, idle=no_turns, long=[correct_edit, write_file("more", "a\nb\n")], short=[correct_edit]
    )
    winner = project.run_json("run", "Set it", *CHECK_ARGS, *model_args, env={"CLEVERAGENTS_PLAN_MAX_REPAIRS": "0"})
    assert (winner["execution_actor"], list_attempt_actors(winner)) == ("openai/short", ["short", "long", "idle"])
    assert list_attempt_actors(project.run_json("plan", "compare", winner["attempts"][2]["id"])) == list_attempt_actors(
        winner
    )
    table = project.run_cli("plan", "compare").stdout
    assert all(word in table for word in ("constrained", "0/1", "+3 -1", "openai/long"))
    project.apply_plan(winner["attempts"][1])
    assert project.read_file("more") == "a\nb\n"


def test_attempts_rank_empty_diff_last_and_break_ties_by_cost(project, model):
    correct_edit = write_file("app.py", "VALUE = 1\n")
    model_args = configure_model_turns(
        model, idle=[], wordy=["Let me think. " * 50, correct_edit], brief=[correct_edit]
    )
    assert list_attempt_actors(project.run_json("run", "Set it", *model_args)) == ["brief", "wordy", "idle"]


@pytest.mark.parametrize("apply_args", [["--apply"], ["--automation-profile", "full-auto"]])
def test_attempts_with_auto_apply_apply_only_winner(project, model, apply_args):
    GoalRouter(model, Set=[write_file("app.py", "VALUE = 1\n")])
    winner = project.run_json("run", "Set it", *CHECK_ARGS, "--attempts", "2", *apply_args)
    assert [item["processing_state"] for item in winner["attempts"]] == ["applied", "complete"]
    assert project.run_git("log", "--first-parent", "--format=%s").count("Merge plan") == 1


def test_run_with_all_attempts_failed_reports_cause(project, model):
    model.respond = lambda request: build_http_error(400, "Down")
    assert "Down" in get_error_text(project, "run", "Set it", "--attempts", "2", exit_code=1)


def test_compare_lists_detached_attempts(project, model):
    GoalRouter(model, Set=[write_file("app.py", "VALUE = 1\n")])
    first_attempt = project.run_json("run", "Set it", *CHECK_ARGS, "--attempts", "2", "--detach")
    list_attempts = lambda: project.run_json("plan", "compare", first_attempt["id"])["attempts"]  # noqa: E731
    wait_until(lambda: [item["processing_state"] for item in list_attempts()] == ["complete"] * 2)


def test_run_with_invalid_attempt_options_creates_no_plan(project):
    assert "At most 16 attempts" in get_error_text(
        project, "run", "Go", "--attempts", "9", *configure_model_turns(project.server, a=[], b=[])
    )
    assert "--queue" in get_error_text(project, "run", "Go", "--attempts", "2", "--queue")
    assert "nonsense" in get_error_text(project, "run", "Go", "--model", "openai/a", "--model", "nonsense")
    assert project.run_json("plan", "list") == []
