"""Gates whose actor is a model, and gates with subplans, driven by real `git push` and `git commit`."""

import os
import subprocess

import pytest
from support.cli_driver import submit_strategy
from support.definitions import build_step, write_definition
from support.fixtures import subprocess_project  # noqa: F401
from support.model_server import build_reply, call_tool

FINDING = "Critical: app.py:1 deletes user data.\nFix: restore the guard."


def report_finding(**arguments):
    return call_tool("report", status="done", summary=FINDING, evidence=["Read the diff"], **arguments)


def run_git(project, *args):
    environment = os.environ | project.server.env
    return subprocess.run(["git", *args], cwd=project.root, capture_output=True, text=True, env=environment)


def push_main(project):
    return run_git(project, "push", "origin", "main")


def install_gate(project, tmp_path, action, event="pre-push"):
    project.run_git("init", "--quiet", "--bare", tmp_path / "remote")
    project.run_git("remote", "add", "origin", tmp_path / "remote")
    project.run_git("push", "--quiet", "origin", "main")
    write_definition(project, "trigger", "gate", on=event, action=action)
    project.run_git("add", ".cleveragents")
    project.commit_files({"app.py": "VALUE = 1\n"})
    project.run_cli("hooks", "install")


@pytest.mark.parametrize("arguments", [{}, {"output": {"passed": "false"}}, {"output": {"passed": False}}])
def test_push_without_passing_verdict_stops_and_prints_findings(project, model, tmp_path, arguments):
    install_gate(project, tmp_path, "review-branch")
    model.queue_turns(submit_strategy(), report_finding(**arguments), report_finding(**arguments))
    result = push_main(project)
    assert result.returncode == 1
    assert FINDING in result.stderr
    assert project.run_json("plan", "list") == []


def test_push_with_passing_verdict_proceeds_and_prints_findings(project, model, tmp_path):
    install_gate(project, tmp_path, "review-branch")
    model.queue_turns(submit_strategy(), *[report_finding(output={"passed": True, "notes": ["Slow loop"]})] * 2)
    expected_diff = f"git diff {project.run_git('rev-parse', 'HEAD^')} {project.run_git('rev-parse', 'HEAD')}"
    result = push_main(project)
    assert result.returncode == 0
    assert FINDING in result.stderr
    assert "Slow loop" in result.stderr
    assert "output.passed" in model.requests[0].text
    assert expected_diff in model.requests[0].text


def test_push_with_cached_verdict_prints_findings_without_model_calls(project, model, tmp_path):
    install_gate(project, tmp_path, "review-branch")
    model.queue_turns(submit_strategy(), *[report_finding(output={"passed": True})] * 2)
    run_git(project, "push", "--dry-run", "origin", "main")
    request_count = len(model.requests)
    assert FINDING in push_main(project).stderr
    assert len(model.requests) == request_count


def test_push_with_own_outputs_schema_needs_no_verdict(project, model, tmp_path):
    write_definition(project, "action", "score", outputs_schema={"type": "object", "required": ["score"]})
    install_gate(project, tmp_path, "score")
    model.queue_turns(submit_strategy(), *[report_finding(output={"score": 3})] * 2)
    result = push_main(project)
    assert result.returncode == 0
    assert FINDING in result.stderr


@pytest.mark.parametrize(
    ("turn", "exit_code"), [(build_reply(FINDING), 1), (report_finding(output={"passed": True}), 0)]
)
def test_push_with_graph_that_exits_at_a_model_needs_a_verdict(project, model, tmp_path, turn, exit_code):
    route = {"nodes": [{"id": "review", "type": "agent"}], "entry_node": "review"}
    write_definition(project, "actor", "graph", type="graph", route=route)
    write_definition(project, "action", "review", execution_actor="graph")
    install_gate(project, tmp_path, "review")
    model.queue_turns(turn)
    result = push_main(project)
    assert result.returncode == exit_code
    assert FINDING in result.stderr


def test_push_with_command_actor_needs_no_verdict(project, tmp_path):
    write_definition(project, "actor", "linter", type="external", command="echo clean")
    write_definition(project, "action", "lint", execution_actor="linter")
    project.run_cli("trust", "--yes")
    install_gate(project, tmp_path, "lint")
    result = push_main(project)
    assert result.returncode == 0, result.stderr


def define_nested_subplans(project):
    """Define the read-only action `outer`, whose grandchild fails if app.py contains BAD."""
    write_definition(project, "actor", "idle", type="tool", steps=[build_step("list_files")])
    write_definition(project, "action", "leaf", execution_actor="idle", read_only=True)
    jobs = [{"action": "leaf"}, {"action": "leaf", "checks": ["! grep BAD app.py"]}]
    write_definition(project, "action", "inner", execution_actor="idle", read_only=True, subplans={"plans": jobs})
    write_definition(
        project, "action", "outer", execution_actor="idle", read_only=True, subplans={"plans": [{"action": "inner"}]}
    )


@pytest.mark.parametrize(("content", "exit_code"), [("good\n", 0), ("BAD\n", 1)])
def test_commit_gate_with_subplans_matches_local_run_without_state(project, tmp_path, content, exit_code):
    define_nested_subplans(project)
    install_gate(project, tmp_path, "outer", "pre-commit")
    project.write_files({"app.py": content})
    result = run_git(project, "commit", "--all", "--message", "Change")
    assert result.returncode == exit_code, result.stderr
    assert project.run_git("for-each-ref", "refs/heads/cleveragents", "refs/cleveragents") == ""
    assert list(project.root.glob(".git/cleveragents/plans/*")) == []
    project.run_git("commit", "--all", "--allow-empty", "--no-verify", "--message", "Change")
    assert project.run_cli("plan", "use", "outer", exit_code=None).exit_code == exit_code
