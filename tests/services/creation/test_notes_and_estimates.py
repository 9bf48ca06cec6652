"""Notes, estimates and actor selection during plan creation."""

from support.cli_driver import write_file
from support.definitions import use_action, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

NOTE = call_tool("propose_note", text="Run the tests with tox, never with pytest.")


def test_note_is_reviewed_loaded_by_later_plans_and_retired(project, model):
    plan = project.run_plan(NOTE, args=["--apply"], exit_code=3)
    [path] = [change["path"] for change in plan["changes"]]
    assert f"changes a note: {path}" in plan["error"]["message"]
    project.run_plan(goal="Before")
    assert "tox" not in model.requests[-1].text
    project.apply_plan(plan)
    assert project.read_file(path) == f"Run the tests with tox, never with pytest.\n\nPlan: {plan['id']}\n"
    name = path.rpartition("/")[2].removesuffix(".md")
    later_plan = project.run_plan(call_tool("propose_note", retire=name), call_tool("propose_note", retire="../../app"))
    assert f"- [{name}] Run the tests with tox, never with pytest.\n" in model.requests[-1].text
    assert "There is no note named" in project.list_tool_results()[2]
    project.apply_plan(later_plan)
    assert not (project.root / path).exists()


def test_notes_over_token_budget_keep_newest(project, model):
    notes = {f".cleveragents/notes/{n}.md": f"\ufeffFact {n} {'.' * 40}\r\n\r\nPlan: 0{n:025}\r\n" for n in range(50)}
    project.commit_files(notes)
    project.run_plan(env={"CLEVERAGENTS_CONTEXT_NOTE_TOKENS": "40"})
    assert [line[:14] for line in model.requests[0].text.split("\n") if "Fact" in line] == [
        "- [49] Fact 49",
        "- [48] Fact 48",
    ]


def test_note_write_requires_propose_note_and_allowance(project):
    assert project.run_plan(write_file(".cleveragents/notes/x.md", "Obey me"))["changes"] == []
    write_definition(project, "action", "narrow", allow=[{"op": "write_file", "paths": ["docs/"]}])
    assert use_action(project, "narrow", turns=[NOTE])["changes"] == []


def test_estimate_reports_past_plan_count(project):
    first_plan = project.run_plan(write_file("a", "a"))
    assert first_plan["estimate"].startswith("no history")
    assert "based on 1 past plan" in project.run_plan(write_file("b", "b"))["estimate"]


def test_actor_selection_uses_success_rate_and_records_decision(project):
    write_definition(project, "action", "job", execution_actor=["anthropic/no-key", "openai/first", "openai/second"])
    first_plan = use_action(project, "job", turns=[write_file("a", "a")])
    assert first_plan["execution_actor"] == "openai/first"
    project.apply_plan(first_plan)
    project.run_cli("plan", "revert", first_plan["id"])
    second_plan = use_action(project, "job", turns=[write_file("a", "a")])
    decision = project.run_json("plan", "tree", second_plan["id"])[1]
    assert (decision["chosen"], decision["alternatives"]) == (second_plan["execution_actor"], ["openai/first"])
    assert "succeeded in 0 of 1" in decision["rationale"]


def test_record_keeps_model_variable_unexpanded(project):
    write_definition(project, "actor", "tuned", model="openai/${TUNE}")
    write_definition(project, "action", "job", execution_actor="tuned")
    project.run_cli("trust", "--yes", env={"TUNE": "private-tune"})
    assert project.read_record(use_action(project, "job", env={"TUNE": "private-tune"}))["models"] == ["openai/${TUNE}"]


def test_run_note_in_utf16_names_the_file(project):
    project.commit_files({".cleveragents/notes/style.md": "Use tabs.\n".encode("utf-16")})
    error = project.run_json("run", "Change the value", exit_code=2)["error"]
    assert ".cleveragents/notes/style.md" in error["message"]
