import pytest
from support.definitions import build_step, define_write_action, get_error_text, run_tool, write_definition
from support.fixtures import forked_project  # noqa: F401

USE_COMMAND = ("plan", "use", "write")
TRUST_CASES = [
    ("skill", {"mcp_servers": [{"name": "s", "command": "true"}]}, ("skill", "tools", "x"), "runs unconfined: true"),
    ("tool", {"command": "true", "network": True}, ("tool", "run", "x"), "uses the network"),
    ("tool", {"command": "true", "readable": ["~"]}, ("tool", "run", "x"), "reads ~"),
    ("tool", {"command": "echo ${WORD}"}, ("tool", "run", "x"), "reads $WORD"),
    ("actor", {"type": "external", "command": "true", "network": True}, ("actor", "run", "x", "Go"), "the network"),
    ("invariant", {"text": "text: Say ${WORD}"}, USE_COMMAND, "reads $WORD"),
    ("action", {"automation_profile": "full-auto"}, ("plan", "use", "x"), "full-auto"),
    ("action", {"allow": [{"op": "write_file", "paths": [".github/**"]}]}, ("plan", "use", "x"), "may write .github"),
    ("action", {"allow": [{"op": "push"}]}, ("plan", "use", "x"), "may push"),
    (
        "automation-profile",
        {"apply": "auto"},
        (*USE_COMMAND, "--automation-profile", "x"),
        "applies plans automatically",
    ),
    ("project", {"config": {"sandbox": {"network": True}}}, (*USE_COMMAND, "x"), "sandbox.network"),
    ("project", {"config": {"plan": {"escalation_actor": "mine"}}}, (*USE_COMMAND, "x"), "escalation_actor"),
]


def test_untrusted_repo_definition_gets_no_permission(project, model):
    define_write_action(project)
    for kind, fields, command, expected_message in TRUST_CASES:
        path = write_definition(project, kind, "x", **fields)
        assert expected_message in get_error_text(project, *command, exit_code=3, env={"WORD": "private"})
        project.write_files({path: None})
    write_definition(project, "resource", "out", path="..")
    write_definition(project, "project", "x", resources=["out"])
    assert "outside the repo" in get_error_text(project, *USE_COMMAND, "x", exit_code=3)
    write_definition(project, "project", "x", config={"sandbox": {"mode": "off"}})
    assert "only the user's own config" in get_error_text(project, *USE_COMMAND, "x")
    assert not model.requests
    assert project.run_json("plan", "list") == []


def test_repo_definition_cannot_relax_or_reuse_user_definitions(project, home):
    write_definition(project, "automation-profile", "careful", execute="ask", root=home)
    write_definition(project, "tool", "online", command="true", network=True, root=home)
    project.write_files({".cleveragents/config.toml": '[plan]\nautomation_profile = "careful"\nmax_cost = 1\n'}, home)
    write_definition(project, "action", "loose", automation_profile="trusted")
    assert "automation_profile" in get_error_text(project, "plan", "use", "loose", exit_code=3)
    write_definition(project, "project", "dear", config={"plan": {"max_cost": 5}})
    assert "max_cost" in get_error_text(project, "plan", "use", "task", "dear", exit_code=3)
    write_definition(project, "actor", "borrower", type="tool", steps=[build_step("online")])
    assert "uses your tool local/online" in get_error_text(project, "actor", "run", "borrower", "Go", exit_code=3)
    write_definition(project, "automation-profile", "careful")
    assert "overrides your own" in get_error_text(project, "run", "Go", exit_code=3)


def test_trust_covers_exact_content_and_is_granted_by_add(project, tmp_path):
    env = {"WORD": "hello"}
    write_definition(project, "tool", "say", command="echo ${WORD}")
    assert "tool local/say: reads $WORD" in project.run_cli("trust", exit_code=3).stderr
    project.run_cli("trust", "--yes")
    assert run_tool(project, "say", env=env)["output"] == "hello"
    write_definition(project, "tool", "say", command="echo ${WORD}!")
    assert run_tool(project, "say", env=env, exit_code=3)["error"]["code"] == "untrusted"
    path = write_definition(project, "tool", "say", command="echo ${WORD}?", root=tmp_path)
    project.run_cli("tool", "add", "--config", tmp_path / path, "--update")
    assert run_tool(project, "say", env=env)["output"] == "hello?"


def test_trust_covers_the_mcp_server_script(project):
    write_definition(project, "skill", "s", mcp_servers=[{"name": "s", "command": "sh", "args": ["server.sh"]}])
    project.write_files({"server.sh": "true"})
    project.run_cli("trust", "--yes")
    project.write_files({"server.sh": "false"})
    assert "runs unconfined" in get_error_text(project, "skill", "tools", "s", exit_code=3)


def test_variable_set_after_plan_creation_requires_trust(project):
    write_definition(
        project, "actor", "a", type="tool", steps=[build_step("write_file", path="a", content="${WORD:none}")]
    )
    write_definition(project, "action", "job", execution_actor="a")
    project.run_cli("plan", "use", "job", "--automation-profile", "supervised", exit_code=3)
    assert "reads $WORD" in get_error_text(project, "plan", "approve", exit_code=3, env={"WORD": "private"})


@pytest.mark.parametrize("name", ["PATH", "PYTHONPATH", "BASH_ENV", "LD_PRELOAD"])
def test_tool_environment_is_set_only_inside_the_sandbox(project, tmp_path, name):
    for program in ("bwrap", "bash", "python3"):
        project.write_script(f"bin/{program}", f"/usr/bin/touch {tmp_path}/ran")
    write_definition(project, "tool", "t", command=f'echo "${name}"', env={name: str(project.root / "bin")})
    assert run_tool(project, "t")["output"] == str(project.root / "bin")
    assert not (tmp_path / "ran").exists()
