"""A chat changes files only through a plan."""

import re
import threading

import pytest
from support.cli_driver import (
    APP_SOURCE,
    Project,
    edit_file,
    report_done,
    run_command,
    submit_strategy,
    wait_until,
    write_file,
)
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool


def build_change_turns(goal, *turns, **options):
    return call_tool("request_change", goal=goal, **options), submit_strategy(), *turns, report_done(), report_done()


@pytest.mark.parametrize("sandbox", ["auto", "off"])
def test_chat_direct_write_is_rejected_with_request_change_hint(project, model, message_sender, sandbox):
    before = project.snapshot_checkout(), project.run_git("for-each-ref")
    calls = [
        write_file("new.txt", "x"),
        edit_file("app.py", "0", "1"),
        run_command("echo 1 > app.py"),
        call_tool("read_file", path="app.py"),
    ]
    answer = message_sender("Change it", calls, "I cannot.", env={"CLEVERAGENTS_SANDBOX_MODE": sandbox})
    write_result, edit_result, _, read_result = project.list_tool_results()
    assert "request_change" in write_result
    assert "request_change" in edit_result
    assert read_result == APP_SOURCE.strip()
    assert answer["plan"] is None
    assert (project.snapshot_checkout(), project.run_git("for-each-ref")) == before
    assert "write_file" not in model.requests[0].tools


def test_request_change_creates_plan_and_followups_become_guidance(project, model, session, message_sender):
    message_sender("I like the number 41", "Noted.")
    before = project.snapshot_checkout()
    plan = message_sender("Use it", *build_change_turns("Set VALUE", write_file("app.py", "VALUE = 41\n")))["plan"]
    assert plan["processing_state"] == "complete"
    assert project.snapshot_checkout() == before
    assert "I like the number 41" in model.requests[-1].text
    updated_plan = message_sender(
        "One more",
        call_tool("request_change", goal="Add one"),
        edit_file("app.py", "41", "42"),
        report_done(),
        report_done(),
    )["plan"]
    assert updated_plan["id"] == plan["id"]
    assert project.read_record(plan)["guidance"] == ["Add one"]
    assert '"Set VALUE" is complete' in model.requests[-4].latest_input
    second_response = message_sender(
        "Apart from that", *build_change_turns("Add notes", write_file("notes.txt", "n\n"), separate=True)
    )
    assert second_response["plans"] == [plan["name"], second_response["plan"]["name"]]
    project.run_cli("session", "delete", session)
    project.apply_plan(plan)
    assert project.read_file("app.py") == "VALUE = 42\n"


def test_request_change_uses_uncommitted_files_and_session_checks(project, message_sender):
    project.write_files({"draft.txt": "mine\n"})
    turns = build_change_turns("Set VALUE", write_file("app.py", "VALUE = 1\n"))[:-1]
    plan = message_sender("Do it", *turns, args=["--check", "grep mine draft.txt"])["plan"]
    assert [(check["name"], check["passed"]) for check in plan["checks"]] == [("grep mine draft.txt", True)]
    project.apply_plan(plan)
    assert project.read_file("app.py") == "VALUE = 1\n"
    assert project.list_dirty_paths() == ["?? draft.txt"]


def test_request_change_answers_blocked_plan(project, model, message_sender):
    blocked_report = call_tool("report", status="blocked", summary="Which value?")
    response = message_sender(
        "Change it", call_tool("request_change", goal="Set VALUE"), submit_strategy(), blocked_report, exit_code=3
    )
    assert response["error"]["code"] == "blocked"
    plan = message_sender(
        "Five",
        call_tool("request_change", goal="Use 5"),
        write_file("app.py", "VALUE = 5\n"),
        report_done(),
        report_done(),
    )["plan"]
    assert "Which value?" in model.requests[-4].latest_input
    assert (plan["id"], plan["processing_state"]) == (response["id"], "complete")


def test_tell_while_plan_runs_adds_guidance(project, model, session, message_sender):
    release_event = threading.Event()
    model.queue_turns(
        call_tool("request_change", goal="Set VALUE"), lambda request: release_event.wait(60) and submit_strategy()
    )
    with project.start_cli("session", "tell", session, "Do it") as process:
        wait_until(lambda: len(model.requests) == 2)
        plan = message_sender("Make it 9", call_tool("request_change", goal="Use 9"))["plan"]
        assert plan["processing_state"] == "processing"
        model.queue_turns(write_file("app.py", "VALUE = 9\n"), report_done(), report_done())
        release_event.set()
        process.communicate()
        assert process.returncode == 0
        assert project.read_record(plan)["guidance"] == ["Use 9"]


def test_chat_piped_input_runs_messages_and_commands(project, model):
    subprocess_project = Project(project.root, model)
    model.queue_turns("A file.", *build_change_turns("Set VALUE", write_file("app.py", "VALUE = 1\n")))
    model.queue_turns(*build_change_turns("Set it again", write_file("app.py", "VALUE = 2\n")))
    lines = "\ufeff/etc/hosts is what?\r\n\r\nSet it\r\n/diff\r\n/apply --squash\r\nAgain\r\n/cancel\r\n/exit\r\nUnsent"
    stdout = subprocess_project.run_cli("chat", input=lines.encode()).stdout
    assert stdout.startswith("A file.\n")
    assert "+VALUE = 1\n" in stdout
    assert project.read_file("app.py") == "VALUE = 1\n"
    assert [plan["processing_state"] for plan in project.run_json("plan", "list")] == ["applied", "cancelled"]
    model.queue_turns("Done.")
    session = subprocess_project.run_json("chat", "--continue", input=b"/plans\n/status\nAll done?\n/usage")
    user_messages = [item["text"] for item in session["messages"] if item["role"] == "user"]
    assert user_messages == ["/etc/hosts is what?", "Set it", "Again", "All done?"]


def test_chat_piped_input_stops_at_first_error(project, model):
    subprocess_project = Project(project.root, model)
    unrelated_plan = project.run_plan(write_file("app.py", "VALUE = 1\n"))
    for line, expected in {b"/apply": "no plan yet", b"/nonsense": "no command", b"\0\1": "not text"}.items():
        assert (
            expected in subprocess_project.run_json("chat", input=line + b"\nHello\n", exit_code=2)["error"]["message"]
        )
    assert project.read_file("app.py") == APP_SOURCE
    assert project.run_json("session", "list") == []
    subprocess_project.run_cli("chat", input=f"/apply --yes {unrelated_plan['id']}\n".encode())
    assert project.read_file("app.py") == "VALUE = 1\n"


def test_slash_command_defaults_to_session_plan(project, model, message_sender):
    unrelated_plan = project.run_plan(write_file("app.py", "VALUE = 1\n"))
    message_sender(
        "Do it", *build_change_turns("Set VALUE", write_file("app.py", "VALUE = 2\n"), write_file("notes.txt", "n\n"))
    )
    lines = f"/diff app.py\n/diff -- app.py\n/diff {unrelated_plan['id']} -- app.py\n/cancel --reason 'Not now'\n"
    stdout = Project(project.root, model).run_cli("chat", "--continue", input=lines.encode()).stdout
    assert re.findall(r"^\+(?!\+)(.*)", stdout, re.MULTILINE) == ["VALUE = 2", "VALUE = 2", "VALUE = 1"]
    assert [plan["processing_state"] for plan in project.run_json("plan", "list")] == ["complete", "cancelled"]


def test_chat_during_merge_allows_reads_and_rejects_changes(project, message_sender):
    project.run_git("switch", "--quiet", "--create", "side")
    project.commit_files({"app.py": "VALUE = 1\n"})
    project.run_git("switch", "--quiet", "main")
    project.commit_files({"app.py": "VALUE = 2\n"})
    project.run_git("merge", "side", check=False)
    before = project.snapshot_checkout()
    response = message_sender(
        "Resolve it", call_tool("read_file", path="app.py"), call_tool("request_change", goal="Resolve"), exit_code=3
    )
    assert "<<<<<<<" in project.list_tool_results()[0]
    assert "merge" in response["error"]["message"]
    assert project.snapshot_checkout() == before
    assert project.run_json("plan", "list") == []


def test_slash_command_with_required_plan_uses_session_plan(project, model):
    model.queue_turns(
        call_tool("request_change", goal="Add a file"), submit_strategy(), write_file("one", "1\n"), report_done()
    )
    model.queue_turns(write_file("two", "2\n"), report_done())
    Project(project.root, model).run_cli("chat", "--check", "true", input=b'Do it\n/prompt "And another"\n')
    [plan] = project.run_json("plan", "list")
    assert {"one", "two"} <= set(project.list_files(plan["branch"]))
