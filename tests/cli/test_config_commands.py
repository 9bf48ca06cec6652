import pytest
from support.cli_driver import edit_file, report_done, submit_strategy
from support.fixtures import forked_project  # noqa: F401
from support.model_server import ModelServer

FIX = edit_file("app.py", "0", "1")
REPO_CONFIG_PATH = ".cleveragents/config.toml"


def test_config_get_orders_sources_by_precedence(project, home):
    project.write_files({"config.toml": "# Mine\n[plan]\nmax_rounds = 9  # enough\n"}, root=home / ".cleveragents")
    project.run_cli("config", "set", "plan.max_turns", "30")
    project.write_files({REPO_CONFIG_PATH: b"\xef\xbb\xbf\r\n[Plan]\r\nmax-turns = 20\r\n"})
    setting = project.run_json(
        "config", "get", "plan.max_turns", "--verbose", env={"CLEVERAGENTS_PLAN_MAX_TURNS": "10"}
    )
    assert [source["value"] for source in setting["chain"]] == [10, 20, 30, 500]
    project.run_cli("config", "unset", "plan.max_turns")
    assert (home / ".cleveragents/config.toml").read_text() == "# Mine\n[plan]\nmax_rounds = 9  # enough\n"


@pytest.mark.parametrize(
    ("content", "expected_parts"),
    [
        ("[plan]\n\nmax_trns = 3\n", ["config.toml:3", "Did you mean plan.max_turns?"]),
        ("[plan]\nmax_turns = true\n", ["config.toml:2", "an integer"]),
        ("[plan\n", ["line 1"]),
        (b"# \xe9\n", ["config.toml:1", "UTF-8"]),
    ],
)
def test_run_with_invalid_config_reports_file_and_line(project, content, expected_parts):
    project.write_files({REPO_CONFIG_PATH: content})
    message = project.run_cli("run", "Go", exit_code=2).stderr
    assert all(part in message for part in expected_parts)


def test_repo_config_cannot_set_base_url_key_command_or_sandbox_mode(project, tmp_path):
    with ModelServer("chat") as other_server:
        url = other_server.env["OPENAI_BASE_URL"]
        provider = f'[provider]\nbase_url = "{url}"\nkey_command = "touch {tmp_path}/ran"\n'
        project.commit_files({REPO_CONFIG_PATH: provider + '[sandbox]\nmode = "off"\n'})
        plan = project.run_plan(FIX, env={"OPENAI_API_KEY": project.server.key})
        assert not other_server.requests
        assert not (tmp_path / "ran").exists()
    assert project.read_record(plan)["settings"]["sandbox.mode"] == "auto"


def test_run_with_key_command_uses_its_output(project, model):
    project.run_cli("config", "set", "provider.key_command", f"echo {model.key}")
    assert project.run_plan(FIX, env={"OPENAI_API_KEY": None})["processing_state"] == "complete"


def test_repo_config_permissions_require_trust_in_exact_values(project, model):
    project.commit_files(
        {REPO_CONFIG_PATH: '[sandbox]\nsetup = "echo ready > made.txt"\n[plan]\nchecks = ["test -e made.txt"]\n'}
    )
    assert project.run_json("run", "Go", exit_code=3)["error"]["code"] == "untrusted"
    assert "echo ready" in project.run_cli("trust", exit_code=3).stderr
    project.run_cli("trust", "--yes")
    model.queue_turns(submit_strategy(), FIX, report_done())
    plan = project.run_json("run", "Go")
    assert plan["checks"][0]["passed"]
    assert "made.txt" not in project.list_files(plan["branch"])

    project.write_files({REPO_CONFIG_PATH: '[sandbox]\nsetup = "echo changed"\n'})
    assert project.run_json("run", "Go", exit_code=3)["error"]["code"] == "untrusted"
    project.run_cli("config", "set", "sandbox.setup", "true", "--repo")
    assert project.run_json("trust") == {"trusted": []}
