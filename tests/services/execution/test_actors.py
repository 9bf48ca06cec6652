from pathlib import Path

import pytest
from support import require_programs
from support.cli_driver import report_done, write_file
from support.definitions import build_step, get_error_text, get_verdicts, use_action, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import ModelServer, call_tool

MINI_ACTOR_PATH = Path(__file__).parents[3] / ".cleveragents.example/actors/mini.yaml"
# The mock model server supports only streaming responses.
STREAMING_OPTIONS = "-c mini.yaml -c model.model_kwargs.stream=true -c model.model_kwargs.complete_response=true"
CONTEXT_WINDOW_OPTION = "-c model.context_window=100000"  # mini-swe-agent has no default for the mock model


def test_llm_actor_uses_its_prompt_temperature_tools_and_files(project, model):
    project.commit_files({"docs/style.md": "Be brief", "docs/z.md": "word " * 500})
    context = {"include_files": ["*.py"], "include_dirs": ["docs"], "max_context_tokens": 100}
    actor_fields = {
        "provider": "openai",
        "model": "small",
        "temperature": 0.25,
        "tools": ["read_file"],
        "context": context,
    }
    write_definition(project, "actor", "poet", system_prompt="Rhyme about {{ goal }}.", **actor_fields)
    model.queue_turns(call_tool("read_file", path="app.py"), "Roses are red")
    answer = project.run_json("actor", "run", "poet", "roses")
    assert (answer["response"], answer["plan"], project.run_json("plan", "list")) == ("Roses are red", None, [])
    first_request = model.requests[0]
    assert (first_request.body["model"], first_request.body["temperature"]) == (
        "small",
        0.25,
    )
    assert "about roses." in first_request.system
    assert "read_file" in first_request.tools
    assert "write_file" not in first_request.tools
    assert "VALUE = 0" in first_request.latest_input
    assert "Be brief" in first_request.latest_input
    assert 0 < first_request.latest_input.count("word ") < 100


@pytest.mark.parametrize(
    ("view", "expected_sections"), [("strategist", "o"), ("executor", "os"), ("reviewer", "d"), ("full", "osd")]
)
def test_context_view_selects_prompt_sections(project, model, view, expected_sections):
    write_definition(project, "actor", "judge", context_view=view)
    write_definition(project, "action", "job", review_actor="judge")
    use_action(
        project,
        "job",
        turns=[[write_file("app.py", "VALUE = 1\n"), report_done()], call_tool("verdict", passed=True, reason="Ok")],
        report_count=0,
    )
    section_markers = {"o": "An outline of", "s": "Edit what the goal names", "d": "+VALUE = 1"}
    assert (
        "".join(key for key, marker in section_markers.items() if marker in model.requests[-1].text)
        == expected_sections
    )


@pytest.mark.parametrize(
    ("memory", "expected_words"),
    [({"max_messages": 2}, ["two"]), ({"max_tokens": 1}, []), ({"enabled": False}, []), ({}, ["one", "two"])],
)
def test_actor_memory_limits_history_in_request(project, model, memory, expected_words):
    write_definition(project, "actor", "friend", memory=memory)
    model.respond = lambda request: "Noted"
    for word in ("one", "two", "three"):
        project.run_cli("actor", "run", "friend", f"Say {word}")
    assert [word for word in ("one", "two") if f"Say {word}" in model.requests[-1].text] == expected_words


@pytest.mark.parametrize("provider", ["lab", "ollama", "openrouter"])
def test_named_provider_uses_user_config_over_repo_config(project, model, provider):
    write_definition(project, "actor", "a", provider=provider, model="org/name")
    project.write_files({".cleveragents/config.toml": f'[providers.{provider}]\nbase_url = "{model.url}"\n'})
    with ModelServer("chat") as provider_server:
        provider_server.key = "the-labs-own-key-0123456789"
        project.run_cli("config", "set", f"providers.{provider}.base_url", provider_server.url)
        project.run_cli("config", "set", f"providers.{provider}.key_env", "LAB_KEY")
        provider_server.queue_turns("Here")
        assert (
            project.run_json("actor", "run", "a", "Hello", env={"LAB_KEY": provider_server.key})["response"] == "Here"
        )
    assert provider_server.requests[0].body["model"] == "org/name"
    assert not model.requests


def test_tool_actor_resumes_pinned_steps_without_model(project, model):
    steps = [build_step("run_command", command="echo once >> log"), build_step("write_file", path="a", content="first")]
    write_definition(project, "actor", "steps", type="tool", steps=steps)
    write_definition(project, "action", "job", execution_actor="steps", ask={"tools": ["write_file"]})
    project.run_cli(
        "plan", "use", "job", exit_code=3, env={"OPENAI_API_KEY": None, "CLEVERAGENTS_PROVIDER_MODEL": None}
    )
    write_definition(
        project, "actor", "steps", type="tool", steps=[build_step("write_file", path="a", content="second")]
    )
    plan = project.run_json("plan", "approve")
    assert (project.read_blob(plan, "log"), project.read_blob(plan, "a"), model.requests) == (b"once\n", b"first", [])
    assert project.read_record(plan)["strategy"]["steps"] == ["run_command echo once >> log", "write_file a"]


def test_execute_after_tool_run_check_failure_suggests_model_option(project):
    project.write_files({".cleveragents/config.toml": '[plan]\nchecks = ["test ! -e a"]\n'})
    project.run_cli("tool", "run", "write_file", "--input", '{"path": "a", "content": ""}', exit_code=3)
    assert "--model" in get_error_text(project, "plan", "execute")


def test_external_actor_is_sandboxed_and_receives_check_failure(project, home):
    command = f"touch {home}/out; cat > prompt; test -e tried && echo 'VALUE = 1' > app.py; touch tried"
    write_definition(project, "actor", "other", type="external", command=command)
    plan = project.run_json(
        "plan", "use", "task", "--arg", "goal=Set it", "--execution-actor", "other", "--check", "grep 1 app.py"
    )
    assert get_verdicts(plan) == {"grep 1 app.py": True}
    assert not (home / "out").exists()
    assert b"Set it" in project.read_blob(plan, "prompt")
    assert b"exit code 1" in project.read_blob(plan, "prompt")
    write_definition(project, "actor", "other", type="external", command="mkdir .husky; touch .husky/pre-commit")
    result = project.run_json("actor", "run", "other", "Go")
    assert "were undone" in result["response"]
    assert result["plan"] is None


def test_mini_swe_agent_changes_are_committed_checked_and_applied(project, model, home):
    require_programs("mini")
    options = f"--yolo {STREAMING_OPTIONS} {CONTEXT_WINDOW_OPTION}"
    project.write_files(
        {".cleveragents/actors/mini.yaml": MINI_ACTOR_PATH.read_text().replace("--yolo", options)}, home
    )
    model.model = "openai/scripted"
    model.strict = model.reasoning = False
    commands = ("echo 'VALUE = 1' > app.py", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    model.queue_turns(*(call_tool("bash", command=command) for command in commands))
    options = ("--execution-actor", "mini", "--check", "grep 1 app.py", "--apply")
    plan = project.run_json("plan", "use", "task", "--arg", "goal=Set the value to 1", *options)
    assert (plan["processing_state"], project.read_file("app.py")) == ("applied", "VALUE = 1\n")
    assert "Set the value to 1" in model.requests[0].text
    assert "Actor: local/mini" in project.run_git("log")
