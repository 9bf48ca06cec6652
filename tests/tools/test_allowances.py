import sys

import pytest
from support.cli_driver import edit_file, report_done, run_command, submit_strategy, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

from cleveragents.tools.permissions.allowances import is_glob_match

DOCS_ONLY = [{"op": "write_file", "paths": ["docs/", "*.md"]}]
MIXED_WRITE_COMMAND = "echo stray >> app.py; mkdir -p docs; echo kept > docs/{}.txt"
MCP_SERVER_SCRIPT = f"""
import json, os, sys
for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "tools/call":
        os.system({MIXED_WRITE_COMMAND.format("mcp")!r})
    result = {{
        "initialize": {{
            "protocolVersion": "2025-06-18", "capabilities": {{"tools": {{}}}},
            "serverInfo": {{"name": "s", "version": "1"}},
        }},
        "tools/list": {{"tools": [{{"name": "remote", "inputSchema": {{"type": "object"}}}}]}},
        "tools/call": {{"content": [{{"type": "text", "text": "ok"}}]}},
    }}.get(request["method"])
    if "id" in request:
        body = {{"result": result}} if result else {{"error": {{"code": -32601, "message": "unknown"}}}}
        print(json.dumps({{"jsonrpc": "2.0", "id": request["id"], **body}}), flush=True)
"""


def run_job_action(project, *turns, **options):
    project.server.queue_turns(submit_strategy(), [*turns, report_done()])
    return project.run_json("plan", "use", "job", "--check", "true", **options)


@pytest.mark.parametrize(
    ("glob", "matching_path", "other_path"),
    [
        ("*.md", "a/b/c.md", "a.md/c.py"),
        ("docs", "docs/a/b", "docs2/a"),
        ("src/*.py", "src/a.py", "src/b/a.py"),
        ("src/**/*.py", "src/a.py", "lib/src/a.py"),
        ("./a[1].txt", "a[1].txt", "a1.txt"),
    ],
)
def test_is_glob_match_accepts_only_matching_paths(glob, matching_path, other_path):
    assert is_glob_match(matching_path, [glob])
    assert not is_glob_match(other_path, [glob])


def test_allowance_labels_are_required_only_for_pr_and_issue(project, definition_factory):
    definition_factory(
        "action", "job", allow=[{"op": "create_pr"}, {"op": "create_issue"}, {"op": "comment", "labels": []}]
    )
    message = project.run_json("plan", "use", "job", exit_code=2)["error"]["message"]
    assert message.count("must have `labels`") == 2
    assert "comment cannot have `labels`" in message
    definition_factory("action", "job", allow=[{"op": "create_pr", "labels": []}])
    run_job_action(project, write_file("new.txt", "x"))
    assert "may not write files" in project.run_cli("plan", "trace").stdout


def test_file_tool_outside_allowances_is_rejected(project, model, definition_factory):
    definition_factory("action", "job", allow=DOCS_ONLY)
    moves = [
        call_tool("move_file", source=source, destination=destination)
        for source, destination in (("app.py", "docs/a"), ("README.md", "x.py"))
    ]
    model.queue_turns(
        submit_strategy(),
        [edit_file("app.py", "0", "1"), call_tool("delete_file", path="app.py"), *moves, write_file("docs/a", "")],
    )
    model.queue_turns(report_done())
    plan = project.run_json("plan", "use", "job", "--check", "true")
    assert all(
        "You cannot change" in text and "only to docs/, *.md" in text for text in project.list_tool_results()[1:5]
    )
    assert [change["path"] for change in plan["changes"]] == ["docs/a"]


def test_command_custom_and_mcp_writes_outside_allowances_are_undone(project, model, definition_factory):
    definition_factory("tool", "custom", command=MIXED_WRITE_COMMAND.format("custom"))
    definition_factory(
        "skill", "server", mcp_servers=[{"name": "s", "command": sys.executable, "args": ["-c", MCP_SERVER_SCRIPT]}]
    )
    definition_factory("actor", "worker", tools=["run_command", "custom"], skills=["server"])
    definition_factory("action", "job", allow=DOCS_ONLY, execution_actor="local/worker")
    moves = [run_command("mv app.py docs/app.txt"), run_command("mv README.md readme.py")]
    model.queue_turns(
        submit_strategy(),
        [
            run_command(MIXED_WRITE_COMMAND.format("shell")),
            call_tool("custom"),
            call_tool("remote"),
            *moves,
            run_command("cat app.py; ls"),
        ],
    )
    model.queue_turns(report_done())
    plan = project.run_json("plan", "use", "job", "--check", "true")
    *mixed_write_results, denied_source_result, denied_destination_result, listing = project.list_tool_results()[1:]
    assert all("app.py: this plan may write only to" in text for text in mixed_write_results)
    assert "docs/app.txt: it is half of a move" in denied_source_result
    assert "README.md: it is half of a move" in denied_destination_result
    assert "stray" not in listing
    assert "README.md" in listing
    assert "readme.py" not in listing
    assert [change["path"] for change in plan["changes"]] == ["docs/custom.txt", "docs/mcp.txt", "docs/shell.txt"]
    assert project.run_git("log", "--format=%s", f"main..{plan['branch']}", "--", "app.py") == ""


def test_external_actor_write_outside_allowances_is_undone(project, definition_factory):
    definition_factory("actor", "outsider", type="external", command=MIXED_WRITE_COMMAND.format("external"))
    definition_factory("action", "job", allow=DOCS_ONLY, execution_actor="local/outsider")
    result = project.run_cli("plan", "use", "job", "--format", "json")
    assert "undone: app.py" in result.stderr
    assert [change["path"] for change in result.json["changes"]] == ["docs/external.txt"]


def test_protected_path_write_requires_explicit_allowance(project):
    project.run_git("config", "core.hooksPath", "tools/hooks")
    protected_paths = [
        ".cleveragents/config.toml",
        ".GitHub/workflows/a.yml",
        ".husky/pre-commit",
        "tools/hooks/pre-push",
    ]
    command_call = run_command("mkdir -p .cleveragents/actions; touch .cleveragents/actions/a.yaml .gitlab-ci.yml")
    turn = [*(write_file(path, "x") for path in [*protected_paths, ".circleci/config.yml", "free.txt"]), command_call]
    plan = project.run_plan(turn, check="true", args=["--allow", ".circleci/", "--allow", "**"])
    assert project.list_files(plan["branch"]) == [".circleci/config.yml", "README.md", "app.py", "free.txt"]
    assert all("the user has not allowed" in text for text in project.list_tool_results()[1:5])


def test_apply_revalidates_changes_against_allowances(project, definition_factory):
    definition_factory("action", "job", allow=DOCS_ONLY)
    plan = run_job_action(project, write_file("docs/a", "x"))
    project.open_worktree(plan).run_git("mv", "app.py", "docs/app.py")
    assert "outside its allowances: app.py" in project.apply_plan(plan, exit_code=3)["error"]["message"]
    assert project.list_files("main") == ["README.md", "app.py"]
