import shutil
from pathlib import Path

import pytest
from support import require_git_version, require_programs
from support.cli_driver import report_done, write_file
from support.definitions import get_verdicts, run_tool, use_action
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

from cleveragents.definitions.schemas import DEFINITION_KINDS

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / ".cleveragents.example"
SERVICE_FILES = {"api/app.py": "", "api/migrations/0001_users.sql": "create table users (id);", ".gitignore": "*.pyc\n"}


@pytest.fixture
def example_project(project):
    shutil.copytree(EXAMPLE_DIRECTORY, project.root / ".cleveragents")
    project.run_git("add", ".cleveragents")
    project.commit_files(SERVICE_FILES)
    return project


def test_examples_cover_every_kind_and_pass_doctor(example_project):
    assert {path.parent.name for path in EXAMPLE_DIRECTORY.glob("*/*.yaml")} == {
        f"{kind}s" for kind in DEFINITION_KINDS
    }
    assert "Not trusted" in example_project.run_cli("doctor").stdout
    example_project.run_cli("trust", "--yes")
    assert "Not trusted" not in example_project.run_cli("doctor").stdout
    assert ("api/migrations", "local/migrations") in [
        (node["path"], node["type"]) for node in example_project.run_json("resource", "tree")
    ]


def test_add_endpoint_action_writes_migration_and_passes_checks(example_project, model):
    example_project.run_cli("trust", "--yes")
    tool_calls = [
        call_tool("use_skill", name="changelog"),
        call_tool("new-migration", title="orders", sql="create table orders (id);"),
    ]
    turns = [
        [*tool_calls, write_file("api/app.py", "ROUTES = ['/orders']\n"), report_done()],
        call_tool("verdict", passed=True, reason="Ok"),
    ]
    plan = use_action(example_project, "add-endpoint", "backend", "--arg", "route=/orders", turns=turns, report_count=0)
    assert example_project.read_blob(plan, "api/migrations/0002_orders.sql") == b"create table orders (id);\n"
    checks = ("python3 -m compileall -q api", "local/few-tables", "local/migrations-run in api/migrations", "review")
    assert get_verdicts(plan) == dict.fromkeys(checks, True)
    assert [rule["source"] for rule in plan["invariants"]] == ["action", "project", "global"]
    assert "Unreleased" in model.requests[0].text + str(example_project.get_journal_path(plan).read_text())


def test_release_and_audit_actions_run_without_trust(example_project, model):
    assert (
        example_project.read_blob(
            example_project.run_json("plan", "use", "release", "--arg", "version=1.4.0"), "api/VERSION"
        )
        == b"1.4.0\n"
    )
    model.respond = lambda request: "No index" if "slow queries on users" in request.text else "Nothing found"
    assert example_project.run_json("plan", "use", "audit")["summary"] == "Nothing found"
    assert len(model.requests) == 3
    assert "No index" in model.requests[-1].text


def test_history_skill_runs_an_mcp_tool(example_project, monkeypatch):
    require_programs("mcp-server-git")
    require_git_version(monkeypatch, (2, 42))  # Required by the GitPython that mcp-server-git uses.
    example_project.run_cli("trust", "--yes")
    result = run_tool(example_project, "git_show", {"repo_path": ".", "revision": "main"}, "--skill", "history")
    assert "create table users" in result["output"]
