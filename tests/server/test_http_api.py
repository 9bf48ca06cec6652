import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx2
import pytest
from support import require_programs, skip_unavailable
from support.api_server import run_server
from support.canaries import PRIVATE_KEY, SECRET_FRAGMENTS, TOKEN
from support.cli_driver import report_done, run_command, submit_strategy, wait_until, write_file
from support.definitions import define_write_action, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

CHANGE = write_file("app.py", "VALUE = 1\n")


def get_status_and_error_code(response):
    return response.status_code, response.json()["error"]["code"]


def test_plan_endpoints_create_inspect_and_apply_plan(project, model, server):
    before = project.snapshot_checkout()
    model.queue_turns(submit_strategy(), CHANGE, write_file("new.txt", "new\n"), report_done())
    plan = server.wait_until_stopped(server.post("/plans", 201, goal="Change the value", checks=["grep -q 1 app.py"]))
    path = f"/plans/{plan['id']}"
    assert (plan["processing_state"], plan["needs"], plan["checks"][0]["passed"]) == ("complete", "review", True)
    assert project.snapshot_checkout() == before

    cli_status = project.get_status(plan)
    assert all(plan[key] == cli_status[key] for key in plan.keys() & cli_status.keys())
    assert "usage" in cli_status
    assert [item["id"] for item in server.get("/plans", state="complete")] == [plan["id"]]
    assert server.get("/plans", state="paused") == []
    assert server.get(f"{path}/diff") == project.run_json("plan", "diff")["diff"]
    assert "app.py" not in server.get(f"{path}/diff", path="new.txt")
    first_commit, _ = (item for item in server.get(f"{path}/commits") if item["changes_code"])
    assert "+VALUE = 1" in (patch := server.get(f"{path}/diff", commit=first_commit["commit"]))
    assert "new.txt" not in patch
    assert server.get(f"{path}/diff", 404, commit=plan["base"])["error"]["code"] == "no_such_commit"
    assert server.get(f"/runs/{plan['id']}/trace") == project.run_json("plan", "trace")
    assert server.get(f"{path}/merge")["clean"]

    assert server.post(f"{path}/apply", revision=plan["revision"])["processing_state"] == "applied"
    assert project.read_file("app.py") == "VALUE = 1\n"
    project.run_git("branch", "-D", plan["branch"])
    assert "+VALUE = 1" in server.get(f"{path}/diff")
    assert server.get(path)["needs"] is None
    assert first_commit["subject"] in [item["subject"] for item in server.get(f"{path}/commits")]


def test_create_plan_with_action_passes_arguments(project, server):
    define_write_action(project)
    plan = server.wait_until_stopped(server.post("/plans", 201, action="write", arguments={"path": "asked.txt"}))
    assert [change["path"] for change in plan["changes"]] == ["asked.txt"]


def test_event_stream_resumes_from_last_event_id(model, server, turn_gate):
    model.queue_turns(submit_strategy(), turn_gate(CHANGE), report_done(), report_done())
    plan = server.post("/plans", 201, goal="Change the value")
    path, initial_events = f"/runs/{plan['id']}/events", []
    with closing(server.stream_events(path)) as stream:
        while not initial_events or initial_events[-1]["data"]["type"] != "tool_result":
            initial_events.append(next(stream))
    assert server.get(f"/plans/{plan['id']}")["processing_state"] == "processing"
    turn_gate.release()
    *remaining_events, end_event = server.stream_events(path, **{"Last-Event-ID": initial_events[-1]["id"]})
    assert end_event["event"] == "end"
    assert [event["data"] for event in initial_events + remaining_events] == server.get(f"/runs/{plan['id']}/trace")
    assert [event["data"] for event in remaining_events] == server.get(
        f"/runs/{plan['id']}/trace", after=initial_events[-1]["id"]
    )


def test_event_stream_with_corrupt_journal_ends_with_error(project, server):
    plan = project.run_plan(CHANGE)
    project.get_journal_path(plan).write_bytes(
        project.get_journal_path(plan).read_bytes().replace(b"VALUE", b"value", 1)
    )
    assert list(server.stream_events(f"/runs/{plan['id']}/events"))[-1]["data"]["code"] == "bad_journal"
    assert server.get(f"/runs/{plan['id']}/trace", 409)["error"]["code"] == "bad_journal"


def test_inbox_stream_reports_git_changes_and_killed_plan(project, model, server, turn_gate):
    def wait_for_plan_row(**expected_fields):
        return next(row for event in stream for row in event["data"]["plans"] if expected_fields.items() <= row.items())

    plan = project.run_plan(CHANGE)
    with closing(server.stream_events("/events")) as stream:
        assert wait_for_plan_row(needs="review")["id"] == plan["id"]
        project.run_git("merge", "--quiet", plan["branch"])
        wait_for_plan_row(processing_state="applied")
        model.queue_turns(turn_gate(submit_strategy()))
        with project.start_cli("run", "Another"):
            other_plan = wait_for_plan_row(processing_state="processing")
        wait_for_plan_row(interrupted=True, needs="resume")
        project.run_git("branch", "-D", f"cleveragents/{other_plan['name']}")
        assert next(stream)["data"]["gone"] == [other_plan["id"]]


def test_apply_with_stale_revision_is_rejected(project, server):
    plan = project.run_plan(CHANGE)
    path, before = f"/plans/{plan['id']}", project.snapshot_checkout()
    user_worktree = project.open_worktree(plan)
    for change in (user_worktree.commit_files, user_worktree.write_files):
        reviewed_revision = server.get(path)["revision"]
        change({"extra.py": change.__name__})
        assert server.post(f"{path}/apply", 409, revision=reviewed_revision)["error"]["code"] == "plan_changed"
    assert project.snapshot_checkout() == before
    user_worktree.write_files({"extra.py": "read"})
    server.post(f"{path}/apply", revision=server.get(f"{path}/changes")["revision"], squash=True)
    assert project.read_file("extra.py") == "read"
    assert not project.run_git("rev-list", "--merges", "HEAD")


def test_apply_flagged_plan_requires_confirmation(project, server):
    project.commit_files({"test_app.py": "assert False\n"})
    plan = project.run_plan(write_file("test_app.py", "assert True\n"))
    error = server.post(f"/plans/{plan['id']}/apply", 409)["error"]
    assert error["code"] == "flagged"
    assert f"plan apply {plan['id'][-6:].lower()}" in error["hint"]
    assert server.post(f"/plans/{plan['id']}/apply", yes=True)["processing_state"] == "applied"


def test_server_responds_while_apply_runs_checks(project, tmp_path):
    release_path = tmp_path / "gate"
    release_path.touch()
    check = f"until test -e {release_path}; do sleep 0.05; done"
    plan = project.run_plan(CHANGE, check=check, args=["--sandbox", "off"])
    release_path.unlink()
    project.commit_files({"other.py": ""})
    with run_server(project) as server, ThreadPoolExecutor(1) as pool:
        apply_future = pool.submit(server.post, f"/plans/{plan['id']}/apply")
        try:
            wait_until(
                lambda: [event["type"] for event in server.get(f"/runs/{plan['id']}/trace")].count("checking") == 2
            )
            assert server.post(f"/plans/{plan['id']}/apply", 409)["error"]["code"] == "plan_running"
        finally:
            release_path.touch()
        assert apply_future.result()["processing_state"] == "applied"


def test_approve_and_deny_answer_only_current_request(project, model, server):
    write_definition(project, "action", "job", ask={"tools": ["run_command"]})
    model.queue_turns(
        submit_strategy(), run_command("touch one"), run_command("touch two"), report_done(), report_done()
    )
    plan = server.wait_until_stopped(server.post("/plans", 201, action="job"))
    path, first_question = f"/plans/{plan['id']}", plan["question"]
    assert server.get("/plans")[0]["needs"] == plan["needs"] == "approval"
    assert "touch one" in first_question["text"]
    assert server.wait_until_stopped(server.post(f"{path}/resume"))["question"] == first_question
    plan = server.wait_until_stopped(server.post(f"{path}/approve", request=first_question["request"]))
    assert server.post(f"{path}/approve", 409, request=first_question["request"])["error"]["code"] == "plan_changed"
    plan = server.wait_until_stopped(
        server.post(f"{path}/deny", request=plan["question"]["request"], reason="One is enough")
    )
    assert [change["path"] for change in plan["changes"]] == ["one"]
    assert "One is enough" in project.list_tool_results()[2]
    assert server.post(f"{path}/approve", 409)["error"]["code"] == "nothing_to_answer"


def test_pause_resume_and_cancel_update_plan_state(model, server, turn_gate):
    model.queue_turns(turn_gate(submit_strategy()), turn_gate(submit_strategy()))
    path = f"/plans/{server.post('/plans', 201, goal='Wait')['id']}"
    wait_until(lambda: model.requests)
    assert server.post(f"{path}/pause")["needs"] == "resume"
    assert server.post(f"{path}/resume")["processing_state"] == "processing"
    wait_until(lambda: len(model.requests) == 2)
    plan = server.post(f"{path}/cancel", reason="Not needed")
    assert (plan["processing_state"], plan["reason"]) == ("cancelled", "Not needed")
    assert server.post(f"{path}/prompt", 409, text="More")["error"]["code"] == "plan_closed"


def test_correct_decision_after_preview_replaces_changes(project, model, server):
    plan = project.run_plan(call_tool("record_decision", question="Which value?", chosen="One"), CHANGE)
    path = f"/plans/{plan['id']}"
    decision = server.get(f"{path}/decisions")[-1]
    assert [item["decision"] for item in server.get(f"{path}/commits") if item["changes_code"]] == [decision["id"]]
    assert server.get(f"/decisions/{decision['id']}/preview")["files"] == ["app.py"]
    assert server.get(path)["tip"] == project.run_git("rev-parse", plan["branch"])
    model.queue_turns(write_file("two.py", ""), report_done(), report_done())
    plan = server.wait_until_stopped(server.post(f"/decisions/{decision['id']}/correct", guidance="Make it two"))
    assert [change["path"] for change in plan["changes"]] == ["two.py"]
    assert decision | {"superseded": True} in server.get(f"{path}/decisions", superseded=True)
    assert server.post("/decisions/1/correct", 404, guidance="Which plan?")["error"]["code"] == "no_such_decision"


def test_create_plan_can_only_narrow_user_settings(project, server, home):
    define_write_action(project)
    write_definition(project, "action", "careful", automation_profile="supervised", execution_actor="write")
    write_definition(project, "automation-profile", "db", root=home, ask={"paths": ["db/"]})
    write_definition(project, "action", "db", root=home, automation_profile="db", execution_actor="write")
    project.write_files({".cleveragents/config.toml": "[plan]\nchecks = ['test -e app.py']\n"})
    for unknown_fields in ({"sandbox": "off"}, {"network": True}, {"allow": ["*"]}, {"settings": {}}):
        assert server.post("/plans", 400, action="write", **unknown_fields)["error"]["code"] == "bad_usage"
    for action, wider_options in (
        ("write", {"max_cost": 11}),
        ("write", {"max_turns": 501}),
        ("write", {"max_time": 7201}),
        ("write", {"automation_profile": "full-auto"}),
        ("careful", {"automation_profile": "trusted"}),
        ("db", {"automation_profile": "manual"}),
    ):
        assert server.post("/plans", 403, action=action, **wider_options)["error"]["code"] == "not_permitted"
    assert server.get("/plans") == []
    narrower_options = {"max_cost": 1, "automation_profile": "supervised", "checks": ["true"]}
    plan = server.wait_until_stopped(server.post("/plans", 201, action="write", **narrower_options))
    assert plan["needs"] == "approval"
    assert project.read_record(plan)["settings"]["plan.max_cost"] == 1
    assert [check["name"] for check in plan["checks"]] == ["test -e app.py", "true"]


def test_serve_options_widen_plan_settings(project):
    define_write_action(project)
    with run_server(project, "--sandbox", "off", "--max-cost", "50") as server:
        plan = server.wait_until_stopped(server.post("/plans", 201, action="write", max_cost=20, apply=True))
    settings = project.read_record(plan)["settings"]
    assert (settings["sandbox.mode"], settings["plan.max_cost"], plan["processing_state"]) == ("off", 20, "applied")


def test_every_route_is_documented_and_requires_token(server):
    schema = server.get("/openapi.json")
    assert {"/plans", "/plans/{id}/diff", "/runs/{id}/trace", "/runs/{id}/events"} <= schema["paths"].keys()
    assert schema["openapi"].startswith("3.1")
    assert "itemSchema" not in str(schema)
    assert server.http.get("/docs").status_code == 404
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    with httpx2.Client(base_url=server.url, trust_env=False) as anonymous_client:
        for path, methods in schema["paths"].items():
            for method, operation in methods.items():
                assert operation["description"]
                assert operation["security"]
                assert f"`{method.upper()} {path}`" in manual
                assert get_status_and_error_code(anonymous_client.request(method, path)) == (401, "bad_token")
        for authorization in ("Bearer", "Bearer wrong", f"Basic {server.token}", "Bearer é".encode()):
            assert anonymous_client.get("/openapi.json", headers={"Authorization": authorization}).status_code == 401
        assert anonymous_client.get("/plans", params={"token": server.token}).status_code == 401
        assert anonymous_client.get("/static/%2e%2e/guard.py").status_code == 404
        assert "default-src 'none'" in anonymous_client.get("/").headers["Content-Security-Policy"]

        login_body = {"code": server.link.partition("#code=")[2]}
        assert server.token not in server.link
        assert anonymous_client.post("/session", json={"code": ""}).status_code == 401
        assert anonymous_client.post("/session", json=login_body).json() == {"token": server.token}
        assert anonymous_client.post("/session", json=login_body).status_code == 401


def test_foreign_host_or_origin_with_valid_token_is_rejected(server):
    port = server.url.rpartition(":")[2]
    for host in (f"other.invalid:{port}", f"127.0.0.1.other.invalid:{port}", "127.0.0.1", "127.0.0.1:1"):
        assert get_status_and_error_code(server.http.get("/", headers={"Host": host})) == (403, "bad_host")
    for origin in ("http://other.invalid", "null", "http://127.0.0.1:1"):
        assert get_status_and_error_code(server.http.post("/plans", headers={"Origin": origin})) == (403, "bad_origin")
    assert server.http.get(
        "/plans", headers={"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}
    ).is_success


def test_malformed_request_returns_error_and_creates_no_plan(project, server):
    json_headers = {"Content-Type": "application/json"}
    assert get_status_and_error_code(server.http.post("/plans", content=b" " * 3 * 2**20, headers=json_headers)) == (
        413,
        "too_large",
    )
    assert get_status_and_error_code(
        server.http.post("/plans", content=iter([b" " * 2**20] * 3), headers=json_headers)
    ) == (413, "too_large")
    for body in (
        b"{",
        b"[]",
        b"{}",
        b"\xff",
        b'{"goal": " "}',
        b'{"goal": "x", "action": "y"}',
        b"[" * 100_000,
        b'{"goal": "Go", "base": "\\ud800"}',
    ):
        assert get_status_and_error_code(server.http.post("/plans", content=body, headers=json_headers))[0] == 400
    for options in ({"base": "a\0"}, {"base": "--all"}, {"checks": [""]}, {"max_cost": -1}, {"model": "a\0"}):
        assert server.post("/plans", 400, goal="Go", **options)["error"]["hint"]
    for path in ("/plans/nothing", "/plans/%20", "/plans/%00", "/runs/nothing/events", "/nothing"):
        assert get_status_and_error_code(server.http.get(path))[0] == 404
    assert server.get("/hunks", 400, new="HEAD")["error"]["code"] == "bad_usage"
    assert server.get("/plans") == []


def test_custom_token_is_not_printed_or_passed_to_plans(project, model):
    token = "chosen-by-the-user-123456"
    model.queue_turns(submit_strategy(), run_command("env"), report_done(), report_done())
    with run_server(project, "--sandbox", "off", token=token) as server:
        plan = server.wait_until_stopped(server.post("/plans", 201, goal=f"Do not keep {token}"))
        assert token.encode() not in server.process.read_stdout()
    assert "SERVE_TOKEN=" not in project.list_tool_results()[1]
    assert token not in project.read_record(plan)["goal"]
    assert (
        project.run_json("serve", exit_code=2, env={"CLEVERAGENTS_SERVE_TOKEN": "short"})["error"]["code"]
        == "bad_token"
    )


def test_serve_open_passes_login_code_instead_of_token(project, monkeypatch, tmp_path):
    link_path = tmp_path / "opened"
    monkeypatch.setenv("BROWSER", str(project.write_script("browser", f'echo "$1" > {link_path}')))
    with run_server(project, "--open") as server:
        link = wait_until(lambda: link_path.exists() and link_path.read_text().strip())
        assert server.token not in link
        assert link != server.link
        assert server.http.post("/session", json={"code": link.removeprefix(f"{server.url}/#code=")}).is_success


def test_serve_on_used_port_fails(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (
            project.run_json("serve", "--port", listener.getsockname()[1], exit_code=1)["error"]["code"] == "port_taken"
        )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_shutdown_with_open_stream_exits_zero_and_keeps_plans_running(project, model, server, turn_gate, signal_number):
    model.queue_turns(submit_strategy(), turn_gate(CHANGE), report_done(), report_done())
    plan = server.post("/plans", 201, goal="Change the value")
    with closing(server.stream_events("/events")) as stream:
        next(stream)
        os.kill(server.process._process.pid, signal_number)
        server.process.communicate()
    assert server.process.returncode == 0
    turn_gate.release()
    wait_until(lambda: project.get_status(plan)["processing_state"] == "complete")


def test_requests_do_not_leak_file_descriptors(project, server):
    fd_directory = Path(f"/proc/{server.process._process.pid}/fd")
    if not fd_directory.exists():
        skip_unavailable("there is no /proc")
    define_write_action(project)
    plans = [project.run_json("plan", "use", "write", "--queue") for _ in range(6)]
    project.run_git("repack", "-adq")
    server.post(f"/plans/{plans.pop()['id']}/cancel")
    initial_fd_count = len(list(fd_directory.iterdir()))
    for plan in plans:
        server.post(f"/plans/{plan['id']}/cancel")
        for _ in range(10):
            server.get(f"/plans/{plan['id']}")
    assert len(list(fd_directory.iterdir())) <= initial_fd_count + 4


def test_query_parameters_are_validated_and_applied(project, server):
    plan, before = project.run_plan(CHANGE), project.snapshot_checkout()
    assert get_status_and_error_code(server.http.post(f"/plans/{plan['id']}/apply?revision=old")) == (400, "bad_usage")
    assert project.snapshot_checkout() == before
    for query in ({"paths": "app.py"}, {"path": ""}, {"path": "../app.py"}):
        assert server.get(f"/plans/{plan['id']}/diff", 400, **query)["error"]["code"] == "bad_usage"
    assert "+VALUE = 1" in server.get(f"/plans/{plan['id']}/diff", path=str(project.root / "app.py"))
    assert next(server.stream_events(f"/runs/{plan['id']}/events?after=1&stay=false"))["id"] == "2"


def test_diff_with_partial_credential_redacts_it(project, server):
    # git truncates the context line in a hunk header to 80 characters.
    files = {"key.pem": f"{PRIVATE_KEY}\n\nold\n", "cut.txt": f"{'x' * 50} {TOKEN}\n" + "\n" * 5 + "old\n"}
    project.commit_files(files)
    plan = project.run_plan(CHANGE)
    user_worktree = project.open_worktree(plan)
    user_worktree.run_git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},module")
    (user_worktree.root / "module").mkdir()
    user_worktree.commit_files({name: text.replace("old\n", "new\n") for name, text in files.items()})
    diff_text = server.get(f"/plans/{plan['id']}/diff")
    assert diff_text.count("\n \n-old\n+new\n") == 2
    assert "+Subproject commit" in diff_text
    for file in server.get(f"/plans/{plan['id']}/changes")["files"]:
        if file["path"] in files:
            diff_text += str(server.get("/hunks", old=file["old"]["blob"], new=file["new"]["blob"]))
    assert not [part for part in SECRET_FRAGMENTS if part[:20] in diff_text]


def test_manual_shell_example_succeeds(project, model):
    require_programs("curl", "openssl")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    example = re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1].replace("8700", port).replace("pytest -q", "true")
    model.queue_turns(submit_strategy(), CHANGE, report_done())
    env = os.environ | model.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    stdout = subprocess.check_output(["sh", "-c", example + "kill $!; wait"], cwd=project.root, env=env)
    assert b"event: end" in stdout
    assert b"+VALUE = 1" in stdout
    assert b'"openapi"' in stdout
