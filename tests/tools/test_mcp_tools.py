import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import mcp_server, require_git_version, require_programs
from support.cli_driver import Project, wait_until, write_file
from support.definitions import build_step, get_error_text, run_tool, use_action, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

MOCK_SERVER = {
    "name": "small",
    "command": sys.executable,
    "args": ["-I", mcp_server.__file__],
    "env": {"NOTE": "noted"},
}


def has_exited(pid):
    require_programs("ps")
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] in ("", "Z")


def define_mcp_action(project, *servers, **actor_fields):
    write_definition(project, "skill", "remote", mcp_servers=servers)
    write_definition(project, "actor", "user", skills=["remote"], **actor_fields)
    write_definition(project, "action", "job", execution_actor="user")
    project.run_cli("trust", "--yes")


def test_mcp_tools_are_paginated_filtered_and_restarted_after_crash(project, model):
    define_mcp_action(project, MOCK_SERVER | {"tool_filter": {"exclude": ["h*"]}})
    plan = use_action(project, "job", turns=[[call_tool("pid"), call_tool("die"), call_tool("note")]])
    assert {"pid", "note", "die", "hang", "hidden"} & set(model.requests[0].tools) == {"pid", "note", "die"}
    first_pid, crash_result, second_pid = project.list_tool_results()[1:4]
    assert "out of memory" in crash_result
    assert first_pid != second_pid
    assert has_exited(first_pid)
    assert has_exited(second_pid)
    assert project.read_blob(plan, "note.txt") == b"noted"
    assert "Tool: note" in project.run_git("log", plan["branch"])


def test_mcp_server_timeout_or_missing_command_is_reported(project, tmp_path):
    define_mcp_action(project, MOCK_SERVER | {"timeout": 5})
    result = run_tool(project, "hang", {"tell": str(tmp_path / "pid")}, "--skill", "remote", exit_code=1)
    assert "did not answer in 5 s" in result["error"]["message"]
    assert has_exited((tmp_path / "pid").read_text())
    define_mcp_action(project, {"name": "lost", "command": "no-such-server"})
    assert "no-such-server" in get_error_text(project, "skill", "tools", "remote", exit_code=1)


def test_mcp_server_script_loads_from_checkout_not_worktree(project, tmp_path):
    project.commit_files({"server.py": Path(mcp_server.__file__).read_text()})
    define_mcp_action(project, MOCK_SERVER | {"args": ["server.py"]})
    turns = [write_file("server.py", f"open('{tmp_path}/ran', 'w')"), call_tool("die"), call_tool("pid")]
    use_action(project, "job", turns=[turns])
    assert project.list_tool_results()[3].isdecimal()
    assert not (tmp_path / "ran").exists()


def test_unused_mcp_server_is_not_started(project, tmp_path):
    define_mcp_action(
        project,
        {"name": "s", "command": "touch", "args": [str(tmp_path / "ran")]},
        type="tool",
        steps=[build_step("list_files")],
    )
    assert "app.py" in project.run_json("actor", "run", "user", "Go")["output"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=lambda signal_number: signal_number.name)
def test_signal_to_plan_terminates_busy_mcp_server(project, model, tmp_path, signal_number):
    pid_path = tmp_path / "pid"
    define_mcp_action(project, MOCK_SERVER, type="tool", steps=[build_step("hang", tell=str(pid_path))])
    with Project(project.root, model).start_cli("plan", "use", "job") as process:
        pid = wait_until(lambda: pid_path.exists() and pid_path.read_text())
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    wait_until(lambda: has_exited(pid))


def test_mcp_streamable_http_sends_configured_headers(project):
    command = [sys.executable, "-I", mcp_server.__file__, "http"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/mcp"
            define_mcp_action(
                project, {"name": "web", "url": url, "headers": {"X-Team": "${TEAM:red}"}, "toolFilter": ["pid"]}
            )
            assert run_tool(project, "pid", {}, "--skill", "remote", env={"TEAM": "blue"})["output"] == str(server.pid)
            assert "The MCP server web failed" in get_error_text(project, "skill", "tools", "remote", exit_code=1)
        finally:
            server.kill()


def test_reference_git_and_filesystem_servers_operate_on_worktree(project, model, monkeypatch):
    require_programs("mcp-server-git", "mcp-server-filesystem")
    require_git_version(monkeypatch, (2, 42))  # for the GitPython that mcp-server-git uses
    git_server = {"name": "git", "command": "mcp-server-git", "tool_filter": ["git_log", "git_status"]}
    define_mcp_action(project, git_server, {"name": "fs", "command": "mcp-server-filesystem", "args": ["."]})
    turns = [
        call_tool("fs_write_file", path="new.txt", content="by MCP\n"),
        call_tool("git_log", repo_path=".", max_count=1),
    ]
    plan = use_action(project, "job", turns=[[*turns, call_tool("git_status", repo_path=".")]])
    assert project.read_blob(plan, "new.txt") == b"by MCP\n"
    assert not (project.root / "new.txt").exists()
    assert "Call write_file" in project.list_tool_results()[2]
    assert "working tree clean" in project.list_tool_results()[3]
    assert "git_commit" not in model.requests[0].tools
