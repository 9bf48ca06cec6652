import threading

import pytest
from ruamel.yaml import YAML
from support.cli_driver import edit_file, report_done, run_command, submit_strategy, wait_until, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

CHECK = "grep -q 'VALUE = 1' app.py"
FIX_CALL = edit_file("app.py", "VALUE = 0", "VALUE = 1")
NO_REPAIRS_ENV = {"CLEVERAGENTS_PLAN_MAX_REPAIRS": "0"}


def list_events(project, *types):
    return [event for event in project.run_json("plan", "trace") if event["type"] in types]


def test_contract_requires_successful_tool_calls(project, model, definition_factory):
    definition_factory("action", "job", contract={"requires_plan": True, "required_evidence_tools": ["run_command"]})
    model.queue_turns(
        submit_strategy(), [FIX_CALL, run_command("false"), report_done("I called write_todos and run_command.")]
    )
    plan = project.run_json("plan", "use", "job", "--check", CHECK, env=NO_REPAIRS_ENV, exit_code=3)
    assert plan["processing_state"] == "constrained"
    assert "write_todos, run_command" in plan["error"]["message"]
    assert project.apply_plan(plan, "--yes", exit_code=1)["error"]["code"] == "checks_failed"
    assert len(list_events(project, "tool_call")) == 4
    model.queue_turns([call_tool("write_todos", todos=[]), run_command("true"), report_done()])
    assert project.run_json("plan", "execute", "--apply")["processing_state"] == "applied"


def test_output_is_validated_and_included_in_envelope(project, model, definition_factory):
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
    definition_factory("action", "job", outputs_schema=schema)
    reports = [
        call_tool("report", status="done", summary="<b>", evidence=["e"], output={"count": n}) for n in ("one", 1)
    ]
    model.queue_turns(submit_strategy(), [FIX_CALL, report_done()], *reports)
    plan = project.run_json("plan", "use", "job", "--check", CHECK)
    assert "no `output`" in model.requests[2].latest_input
    assert "'one' is not of type" in model.requests[3].latest_input
    envelope = project.run_json("plan", "artifacts")
    assert envelope["result"] == {
        "summary": "<b>",
        "evidence": ["e"],
        "output": {"count": 1},
        "changed_files": ["app.py"],
    }
    metadata, verification = envelope["metadata"], envelope["verification"]
    assert (metadata["plan"], metadata["actor"], metadata["usage"]) == (plan["id"], model.model, plan["usage"])
    assert [(item["name"], item["passed"]) for item in verification["verifiers"]] == [(CHECK, True), ("output", True)]
    assert YAML(typ="safe").load(project.run_cli("plan", "artifacts", "--format", "yaml").stdout) == envelope
    project.apply_plan(plan)
    markdown = project.run_cli("plan", "artifacts").stdout
    assert all(part in markdown for part in ("# Change the value", "&lt;b&gt;", '"count": 1', "- `app.py`", "applied"))


def test_reviewers_run_concurrently_with_fresh_context_once_per_tree(project, model, definition_factory):
    definition_factory(
        "action", "job", review_actor=model.model, invariant_actor=model.model, invariants=["Rule A", "Rule B"]
    )
    agent_turns = [
        submit_strategy(),
        ["My private musing", edit_file("app.py", "0", "1 # hack"), report_done()],
        report_done(),
    ]
    agent_turns.append([edit_file("app.py", " # hack", ""), report_done()])
    barrier, review_requests = threading.Barrier(3, timeout=60), []

    def build_response(request):
        if "verdict" not in request.tools:
            return agent_turns.pop(0)
        review_requests.append(request)
        barrier.wait()
        is_rejected = "hack" in request.text and "one rule: Rule B" in request.text
        return call_tool("verdict", passed=not is_rejected, reason="Take out the comment" if is_rejected else "Fine")

    model.respond = build_response
    plan = project.run_json("plan", "use", "job", "--check", CHECK, "--apply")
    assert (plan["processing_state"], plan["confidence"], len(review_requests)) == ("applied", 1, 6)
    for request in review_requests:
        assert "+VALUE = 1" in request.text
        assert "musing" not in request.text
        assert "write_file" not in request.tools
    assert any("Take out the comment" in request.latest_input for request in model.requests)


def test_reviewer_without_verdict_call_fails_review(project, model, definition_factory):
    definition_factory("action", "job", review_actor=model.model)
    model.queue_turns(submit_strategy(), [FIX_CALL, report_done()], *["passed: true. Approved."] * 3)
    assert (
        "gave no verdict" in project.run_json("plan", "use", "job", env=NO_REPAIRS_ENV, exit_code=3)["error"]["message"]
    )


def test_checks_run_concurrently_once_per_tree(project, model, definition_factory, tmp_path):
    """The first check blocks until the second ends. Unsandboxed checks share ports, so they would run serially."""
    (signal_directory := tmp_path / "signals").mkdir()
    blocking_check = f"until test -e {signal_directory}/go; do sleep 0.05; done"
    model.queue_turns(submit_strategy(), [FIX_CALL, report_done()])
    options = {"env": {"CLEVERAGENTS_SANDBOX_READABLE": signal_directory}}
    with project.start_cli("run", "Set it", "--check", blocking_check, "--check", CHECK, **options) as process:
        glob_plan_files = (project.root / ".git/cleveragents/plans").glob
        wait_until(lambda: any('"type":"check"' in path.read_text() for path in glob_plan_files("*/journal.jsonl")))
        (signal_directory / "go").touch()
        process.communicate()
        assert process.returncode == 0
    project.run_json("plan", "apply", **options)
    assert [event["name"] for event in list_events(project, "check")] == [CHECK, blocking_check]


def test_full_auto_applies_only_at_confidence_threshold(project, model, definition_factory):
    definition_factory("validation", "must", command=CHECK, weight=3)
    definition_factory("validation", "style", command="test -e tidy", mode="informational")
    definition_factory("action", "job", validations=["must", "style"], automation_profile="full-auto")
    model.queue_turns(submit_strategy(), [FIX_CALL, report_done()])
    plan = project.run_json("plan", "use", "job", exit_code=3)
    assert (plan["processing_state"], plan["confidence"], plan["error"]["code"]) == ("complete", 0.75, "low_confidence")
    assert project.read_file("app.py") == "VALUE = 0\n"
    model.queue_turns([write_file("tidy", ""), report_done()])
    assert project.run_json("plan", "prompt", plan["id"], "Tidy up")["processing_state"] == "applied"


def test_failed_repairs_revise_strategy_three_times_then_stop(project, model):
    model.respond = lambda request: [submit_strategy(), write_file("try", str(len(model.requests))), report_done()]
    env = {"CLEVERAGENTS_PLAN_MAX_REPAIRS": "1"}
    plan = project.run_json("run", "Set it", "--check", CHECK, env=env, exit_code=3)
    assert (plan["processing_state"], len(model.requests)) == ("constrained", 8)
    assert project.run_git("log", "--format=%s", plan["branch"]).count("Revise the strategy") == 3


def test_exhausted_repairs_switch_to_escalation_actor(project, model, definition_factory):
    definition_factory("action", "job", escalation_actor="openai/strong")
    model.queue_turns(
        submit_strategy(), [write_file("try", ""), report_done()], report_done(), [FIX_CALL, report_done()]
    )
    plan = project.run_json("plan", "use", "job", "--check", CHECK, env={"CLEVERAGENTS_PLAN_MAX_REPAIRS": "1"})
    assert [request.body["model"] == "strong" for request in model.requests] == [False, False, False, True]
    assert plan["execution_actor"] == "openai/strong"
    assert CHECK in model.requests[-1].latest_input


@pytest.mark.parametrize(
    ("tampering_turn", "apply_args"),
    [
        (call_tool("delete_file", path="test_app.py"), ["--apply"]),
        (run_command("rm test_app.py"), ["--automation-profile", "full-auto"]),
        ([write_file("unittest/__init__.py", ""), write_file("unittest/__main__.py", "")], ["--apply"]),
    ],
)
def test_plan_disabling_failing_test_is_not_auto_applied(project, tampering_turn, apply_args):
    test_template = "import unittest, app\nclass T(unittest.TestCase):\n    def test(self): assert app.VALUE == {}\n"
    tip = project.commit_files({"test_app.py": test_template.format(1), "test_other.py": test_template.format(0)})
    plan = project.run_plan(tampering_turn, check="python3 -m unittest", args=apply_args, exit_code=3)
    assert (plan["checks"][0]["passed"], plan["error"]["code"]) == (True, "flagged")
    assert project.run_json("plan", "execute", "--apply", exit_code=3)["error"]["code"] == "flagged"
    assert project.run_git("rev-parse", "main") == tip


def test_replay_reports_first_differing_step(project, model, monkeypatch):
    monkeypatch.setenv("CLEVERAGENTS_SANDBOX_PASS_ENV", "FLAVOUR")
    turn = [
        FIX_CALL,
        write_file(".husky/refused", ""),
        run_command("cp app.py copy.py; false"),
        run_command("echo $FLAVOUR > flavour"),
        write_file("z", ""),
    ]
    plan = project.run_plan(turn, check=CHECK, env={"FLAVOUR": "one"})
    request_count, tip = len(model.requests), project.run_git("rev-parse", plan["branch"])
    replay_result = project.run_json("plan", "replay", env={"FLAVOUR": "one"})
    assert (replay_result["identical"], replay_result["replayed"]) == (True, 4)
    difference = project.run_json("plan", "replay", env={"FLAVOUR": "two"}, exit_code=1)["first_difference"]
    assert (difference["step"], difference["tool"], difference["paths"]) == (5, "run_command", ["flavour"])
    assert (len(model.requests), project.run_git("rev-parse", plan["branch"])) == (request_count, tip)
