import pytest
from support.cli_driver import report_done, run_command, submit_strategy, write_file
from support.definitions import build_step, get_error_text, get_verdicts, use_action, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

CHANGE = write_file("app.py", "VALUE = 1\n")


def test_action_arguments_are_typed_and_validated_before_plan_creation(project):
    write_definition(
        project,
        "actor",
        "note",
        type="tool",
        steps=[build_step("write_file", path="a", content="{{ args | tojson }} ")],
    )
    text = """
        definition_of_done: There are {{ count + 1 }}
        long_description: "{{ size }}"
        execution_actor: note
        arguments:
          - {name: count, type: integer, required: true, description: How many}
          - {name: ratio, type: float, default: 0.5}
          - {name: fast, type: boolean, default: no}
          - {name: parts, type: list}
          - {name: size, choices: [small, large], default: small}
        inputs_schema: {properties: {count: {maximum: 9}, depth: {type: integer, default: 2}}}
    """
    write_definition(project, "action", "typed", text)
    error_text = get_error_text(
        project, "plan", "use", "typed", "--arg", "ratio=nan", "--arg", "size=huge", "--arg", "other=1"
    )
    assert all(part in error_text for part in ("How many", "expected a float", "small, large", "other: there is no"))
    assert "maximum of 9" in get_error_text(project, "plan", "use", "typed", "--arg", "count=10")
    assert project.run_json("plan", "list") == []
    plan = project.run_json("plan", "use", "typed", "--arg", "count=3", "--arg", "parts=a, b")
    expected_content = b'{"count": 3, "ratio": 0.5, "fast": false, "parts": ["a", "b"], "size": "small", "depth": 2} '
    assert project.read_blob(plan, "a") == expected_content
    assert project.read_record(plan)["definition_of_done"] == "There are 4"


def test_read_only_single_use_action_reports_and_is_archived(project):
    write_definition(project, "action", "audit", read_only=True, reusable=False)
    plan = use_action(
        project,
        "audit",
        turns=[CHANGE, run_command("touch x"), report_done("Found two"), report_done("Found two")],
        report_count=0,
    )
    assert (plan["summary"], plan["changes"], plan["processing_state"]) == ("Found two", [], "complete")
    assert "reusable: false" in get_error_text(project, "plan", "use", "audit")
    assert project.run_json("action", "show", "audit")["state"] == "archived"


def test_plan_use_assigns_actor_per_role_with_override(project, model):
    roles = ("strategy", "execution", "estimation", "review", "invariant")
    for name in (*roles, "other"):
        write_definition(project, "actor", name, system_prompt=f"I am {name}.")
    write_definition(project, "action", "all", invariants=["Stay small"], **{f"{role}_actor": role for role in roles})
    passing_verdict = call_tool("verdict", passed=True, reason="Fine")
    turns = {"strategy": submit_strategy(), "other": [CHANGE, report_done()], "estimation": "An hour"}
    model.respond = lambda request: turns.get(request.system.rpartition("I am ")[2][:-1], passing_verdict)
    plan = project.run_json("plan", "use", "all", "--execution-actor", "other")
    called_actors = {request.system.rpartition("I am ")[2][:-1] for request in model.requests}
    assert called_actors == {*roles, "other"} - {"execution"}
    assert (plan["estimate"], get_verdicts(plan)) == (
        "An hour (by local/estimation)",
        {"invariant: Stay small": True, "review": True},
    )


@pytest.mark.parametrize(
    ("args", "expected_prompt", "expected_paths"),
    [
        (["task", "--arg", "goal=Say {{ hi }}"], "Say {{ hi }}", ["README.md", "app.py"]),
        (["fix-checks", "--arg", "symptom=It hangs"], "What is known: It hangs", ["README.md", "app.py"]),
        (["add-tests", "--arg", "path=app.py"], "Add tests for app.py", ["README.md", "app.py"]),
        (["update-docs"], "the latest commits", ["README.md"]),
        (["review-branch", "--arg", "branch=topic"], "git diff main...topic", []),
    ],
)
def test_builtin_action_renders_prompt_and_limits_changes(project, model, args, expected_prompt, expected_paths):
    project.run_git("switch", "-qc", "topic")
    project.commit_files({"topic.txt": "on the topic\n"})
    project.run_git("switch", "-q", "main")
    plan = use_action(
        project, *args, turns=[run_command("git diff main...topic"), CHANGE, write_file("README.md", "# New\n")]
    )
    assert expected_prompt in model.requests[0].text
    assert "+on the topic" in project.list_tool_results()[1]
    assert [change["path"] for change in plan["changes"]] == expected_paths


@pytest.mark.parametrize(
    ("profile", "questions", "state"),
    [
        ("manual", ["Start working", "Accept this", "Execute this", "Accept this", "repair"], "complete"),
        ("supervised", ["Execute this"], "complete"),
        ("cautious", ["Accept this", "repair"], "complete"),
        ("trusted", [], "complete"),
        ("full-auto", [], "applied"),
        ("mine", ["Execute this"], "applied"),
    ],
)
def test_automation_profile_requests_approval_at_its_gates(project, model, home, profile, questions, state):
    write_definition(project, "automation-profile", "mine", execute=0.95, apply="auto", root=home)
    confident_decision, uncertain_decision = (
        {"question": "Which?", "chosen": "This", "confidence": value} for value in (0.9, 0.5)
    )
    strategy_call = call_tool("submit_strategy", summary="Edit", steps=["Edit"], decisions=[confident_decision])
    model.queue_turns(
        strategy_call,
        [call_tool("record_decision", **uncertain_decision), write_file("a", "a"), report_done()],
        [CHANGE, report_done()],
    )
    plan = project.run_json(
        "run", "Go", "--check", "grep 1 app.py", "--automation-profile", profile, exit_code=3 if questions else 0
    )
    for question in questions:
        assert question in plan["error"]["message"]
        plan = project.run_json("plan", "approve", exit_code=None)
    assert (
        plan["processing_state"],
        project.read_record(plan | {"branch": "main"} if state == "applied" else plan)["settings"]["sandbox.mode"],
    ) == (state, "auto")


def test_prompt_includes_invariants_of_all_scopes_with_sources(project, model):
    write_definition(project, "action", "job", invariants=["By the action"])
    project.run_cli("project", "create", "web")
    project.run_cli("invariant", "add", "By the project", "--project", "web")
    project.run_cli("invariant", "add", "For all")
    project.run_cli("invariant", "add", "Always", "--non-overridable", "--user")
    write_definition(project, "invariant", "always", text="text: Seldom")
    write_definition(project, "invariant", "elsewhere", "text: Not here\naction: task")
    project.run_cli("invariant", "remove", "Not here")
    invariants = project.run_json("invariant", "list", "--effective", "--project", "web", "--action", "job")
    assert [invariant["source"] for invariant in invariants] == ["action", "project", "global", "global", "global"]
    assert len(project.run_json("invariant", "list", "--effective")) == 3
    use_action(project, "job", "web", "--invariant", "By the plan", turns=[CHANGE])
    for line in (
        "plan (plan)",
        "action (action)",
        "project (project)",
        "all (global)",
        "Always (global, non-overridable)",
    ):
        assert line in model.requests[0].text
    assert "the narrower wins" in model.requests[0].text


def test_apply_with_conflict_uses_apply_actor(project, model):
    write_definition(project, "actor", "merger", system_prompt="I am the merger.")
    write_definition(project, "action", "job", apply_actor="merger")
    plan = use_action(project, "job", turns=[CHANGE])
    project.commit_files({"app.py": "VALUE = 2\n"})
    model.respond = lambda request: [write_file("app.py", "VALUE = 3\n"), report_done()]
    project.apply_plan(plan, "--resolve", "agent", "--yes")
    assert project.read_file("app.py") == "VALUE = 3\n"
    assert "I am the merger." in model.requests[-1].system
