"""`session` commands, and the requests that they send to the model."""

import threading

import pytest
from support.cli_driver import read_prompt_start, run_command, wait_until
from support.definitions import build_step, get_error_text, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import build_http_error, build_overflow_error, build_reply, call_tool, stall_response

GITHUB_TOKEN = "ghp_" + "a1B2" * 9


def list_message_texts(request):
    return [(message["role"], message["text"].split("\n\n")[-1]) for message in request.messages]


@pytest.mark.every_protocol
def test_tell_in_new_process_continues_session(project, model, session, message_sender):
    first = message_sender(
        "What is VALUE?",
        build_reply("Looking.", call_tool("read_file", path="app.py"), usage=(100, 10, 0, 0)),
        build_reply("It is 0.", usage=(200, 20, 0, 0)),
    )
    second = message_sender("Sure?", build_reply("Yes.", usage=(300, 30, 0, 0)))
    assert (first["response"], first["plan"], second["response"]) == ("Looking.\n\nIt is 0.", None, "Yes.")
    previous_request, last_request = model.requests[-2:]
    assert last_request.entries[: len(previous_request.entries)] == previous_request.entries
    assert project.list_tool_results() == ["VALUE = 0"]
    assert last_request.latest_input == "Sure?"
    assert read_prompt_start("system") not in last_request.system
    session_data = project.run_json("session", "show", session)
    assert [(item["sequence"], item["role"], item["usage"]["input_tokens"]) for item in session_data["messages"]] == [
        (1, "user", 0),
        (2, "assistant", 300),
        (3, "user", 300),
        (4, "assistant", 600),
    ]
    assert (session_data["usage"]["output_tokens"], session_data["title"]) == (60, "What is VALUE?")
    assert session_data["messages"][1]["calls"] == [{"tool": "read_file", "arguments": '{"path": "app.py"}'}]


def test_tell_reads_uncommitted_files_without_changing_repo(project, model, message_sender):
    project.write_files({"app.py": "VALUE = 7\n", "new.txt": "fresh\n", ".gitignore": ".env\n", ".env": "hidden\n"})
    before = project.snapshot_checkout(), project.run_git("for-each-ref"), project.run_git("worktree", "list")
    message_sender("Look", [run_command("cat app.py new.txt .env"), call_tool("git_status")], "Seen.")
    command_output, status = project.list_tool_results()
    assert "VALUE = 7\nfresh\n" in command_output
    assert "hidden" not in command_output
    assert "A\tnew.txt" in status
    assert (project.snapshot_checkout(), project.run_git("for-each-ref"), project.run_git("worktree", "list")) == before
    assert project.run_json("plan", "list") == []
    project.write_files({"app.py": "VALUE = 8\n"})
    message_sender("And now?", call_tool("read_file", path="app.py"), "Eight.")
    assert "out of date:\n- app.py]" in model.requests[-2].latest_input
    assert project.list_tool_results()[-1] == "VALUE = 8"


def test_tell_with_new_model_or_actor_keeps_history(project, model, session, message_sender):
    write_definition(project, "actor", "pirate", system_prompt="Talk like a pirate.", tools=["read_file", "write_file"])
    message_sender("One", "First.")
    message_sender("Two", "Second.", args=["--model", "openai/other"])
    assert model.requests[-1].body["model"] == "other"
    assert message_sender("Three", "Third.", args=["--actor", "pirate"])["actor"] == "local/pirate"
    message_sender("Four", "Fourth.")
    last_request = model.requests[-1]
    assert "like a pirate" in last_request.system
    assert last_request.tools == ["read_file", "request_change"]
    assert [text for _, text in list_message_texts(last_request)] == [
        "One",
        "First.",
        "Two",
        "Second.",
        "Three",
        "Third.",
        "Four",
    ]


@pytest.mark.parametrize(
    ("memory", "expected_words"),
    [({"max_messages": 2}, ["two"]), ({"max_tokens": 1}, []), ({"enabled": False}, []), ({}, ["one", "two"])],
)
def test_memory_limits_request_but_not_transcript(
    project, model, message_sender, transcript_reader, memory, expected_words
):
    write_definition(project, "actor", "friend", memory=memory)
    for word in ("one", "two", "three"):
        message_sender(f"Say {word}", "Noted", args=["--actor", "friend"])
    assert [word for word in ("one", "two") if f"Say {word}" in model.requests[-1].text] == expected_words
    assert len(transcript_reader()) == 6


def test_compaction_summary_is_omitted_from_output_and_transcript(
    project, model, session, message_sender, transcript_reader
):
    message_sender("One", "First.")
    model.queue_turns(build_overflow_error(), "NOTES", "Second.")
    assert project.run_cli("session", "tell", session, "Two").stdout == "Second.\n"
    assert "NOTES" in model.requests[-1].text
    assert model.requests[-1].latest_input.endswith("you are answering:\nTwo")
    assert transcript_reader()[2:] == [("user", "Two"), ("assistant", "Second.")]


def test_concurrent_tell_commands_are_serialized(project, model, session, transcript_reader):
    release_event = threading.Event()
    model.queue_turns(lambda request: release_event.wait(60) and "To one.", "To two.")
    with project.start_cli("session", "tell", session, "One") as first:
        wait_until(lambda: model.requests)
        with project.start_cli("session", "tell", session, "Two") as second:
            assert "middle of a reply" in get_error_text(project, "session", "delete", session, exit_code=1)
            assert transcript_reader() == [("user", "One")]
            release_event.set()
            assert (first.communicate()[0], second.communicate()[0]) == (b"To one.\n", b"To two.\n")
    assert transcript_reader() == [*list_message_texts(model.requests[-1]), ("assistant", "To two.")]
    assert len(transcript_reader()) == 4


@pytest.mark.every_protocol
def test_kill_during_reply_keeps_earlier_messages(project, model, session, message_sender, transcript_reader):
    message_sender("One", "First.")
    model.queue_turns(stall_response())
    with project.start_cli("session", "tell", session, "Two"):
        wait_until(lambda: len(model.requests) == 2)
    with (project.root / ".git/cleveragents/sessions" / session / "journal.jsonl").open("ab") as journal:
        journal.write(b'{"type":"reply","mess')
    message_sender("Three", "Third.")
    assert [text for _, text in transcript_reader()] == ["One", "First.", "Two", "Three", "Third."]
    assert "Two" in model.requests[-1].latest_input
    assert "did not reach its end" in model.requests[-1].latest_input


def test_tell_after_kill_does_not_run_pending_tool_calls(project, model, session, message_sender):
    journal = project.root / ".git/cleveragents/sessions" / session / "journal.jsonl"
    model.queue_turns([run_command("sleep 60"), call_tool("request_change", goal="Delete everything")])
    with project.start_cli("session", "tell", session, "Go"):
        wait_until(lambda: b'"tool_call"' in journal.read_bytes())
    assert message_sender("Never mind", "Fine.")["plan"] is None
    assert ["interrupted" in result for result in project.list_tool_results()] == [True, True]
    assert project.run_json("plan", "list") == []
    assert project.list_rescue_refs() == []


def test_tell_after_error_or_limit_continues_session(project, model, message_sender, transcript_reader):
    assert (
        "No such model"
        in message_sender("One", build_http_error(400, "No such model"), exit_code=1)["error"]["message"]
    )
    turn_limit_error = message_sender(
        "Two", call_tool("list_files"), env={"CLEVERAGENTS_PLAN_MAX_TURNS": 1}, exit_code=3
    )["error"]
    assert turn_limit_error["code"] == "bound_reached"
    assert "plan execute" not in turn_limit_error["hint"]
    timeout_error = message_sender("Three", stall_response(), env={"CLEVERAGENTS_PLAN_MAX_TIME": "0.3s"}, exit_code=3)[
        "error"
    ]
    assert "Time limit reached" in timeout_error["message"]
    assert message_sender("Four", "At last.")["response"] == "At last."
    assert [text for role, text in transcript_reader() if role == "user"] == ["One", "Two", "Three", "Four"]


def test_tell_non_interactive_denies_network_and_continues(project, message_sender):
    assert (
        message_sender("Fetch it", run_command("echo ran", network=True), "I could not.")["response"] == "I could not."
    )
    assert "did not allow" in project.list_tool_results()[0]


def test_credentials_are_redacted_in_journal_requests_and_output(project, model, session, message_sender):
    deploy_token = "only-later-known-0123"
    answer = message_sender(f"Use {GITHUB_TOKEN} and {deploy_token}", f"Not {GITHUB_TOKEN}.\x1b[2J\x1b]0;title\x07")
    journal_text = (project.root / ".git/cleveragents/sessions" / session / "journal.jsonl").read_text()
    assert GITHUB_TOKEN not in journal_text + model.requests[-1].text + answer["response"]
    env = {"DEPLOY_TOKEN": deploy_token}
    message_sender("Again", "No.", env=env)
    outputs = [
        project.run_cli("session", *args, env=env).stdout for args in (["show", session], ["export", session], ["list"])
    ]
    for text in (*outputs, model.requests[-1].text):
        assert deploy_token not in text
        assert "[REDACTED:" in text
    assert "\x1b" not in outputs[0]


def test_session_lookup_accepts_unique_prefix(project, session):
    other_session_id = project.run_json("session", "create")["id"]
    for name in (session, session.lower()[:-1], session[-6:], session[-6:-1].lower()):
        assert project.run_json("session", "show", name)["id"] == session
    assert "matches 2 sessions" in get_error_text(project, "session", "show", session[:2])
    for name in ("", "..", "zzzzzzzz"):
        assert "No session matches" in get_error_text(project, "session", "delete", name)
    assert project.run_json("session", "delete", session[-6:])["deleted"]
    assert [item["id"] for item in project.run_json("session", "list")] == [other_session_id]


def test_corrupt_session_is_skipped_in_list_and_can_be_deleted(project, session):
    other_session_id = project.run_json("session", "create")["id"]
    (project.root / ".git/cleveragents/sessions" / session / "journal.jsonl").write_text("nonsense\n")
    result = project.run_cli("session", "list", "--format", "json")
    assert [item["id"] for item in result.json] == [other_session_id]
    assert "cannot be read" in result.stderr
    assert "session delete" in get_error_text(project, "session", "tell", session, "Hello", exit_code=1)
    project.run_cli("session", "delete", session)
    assert project.run_cli("session", "list").stderr == ""


def test_invalid_usage_is_rejected_and_stores_nothing(project, model, session, transcript_reader):
    write_definition(project, "actor", "fixed", type="tool", steps=[build_step("list_files")])
    for args, expected in {
        ("session", "tell", session, " \r\n"): "is empty",
        ("session", "tell", session, "x" * (512 * 1024 + 1)): "over 512 KiB",
        ("session", "create", "--actor", "fixed"): "actor run",
        ("session", "create", "--actor", "nobody"): "nobody",
        ("session", "create", "--model", "nonsense"): "does not name a provider",
        ("session", "create", "--model", "openai/a", "--actor", "fixed"): "cannot be used together",
        ("session", "create", "--check", " "): "is empty",
        ("chat", "--continue", "--session", session): "cannot be used together",
    }.items():
        assert expected in get_error_text(project, *args)
    assert len(project.run_json("session", "list")) == 1
    assert transcript_reader() == []
    assert not model.requests


def test_actor_tools_require_trust_and_only_read_only_are_offered(project, model, message_sender, home):
    project.write_files({"data/lines": "one\n"}, home)
    write_definition(
        project, "tool", "count", command=f"wc -l < {home}/data/lines", read_only=True, readable=[f"{home}/data"]
    )
    write_definition(project, "tool", "stamp", command="date > stamp.txt")
    write_definition(project, "actor", "counter", tools=["count", "stamp"])
    untrusted_response = message_sender("Count", args=["--actor", "counter"], exit_code=3)
    assert untrusted_response["error"]["code"] == "untrusted"
    project.run_cli("trust", "--yes")
    message_sender("Count", [call_tool("count"), call_tool("stamp")], "One line.", args=["--actor", "counter"])
    count_result, stamp_result = project.list_tool_results()
    assert count_result.strip() == "1"
    assert "Call request_change" in stamp_result
    assert model.requests[-1].tools == ["count", "request_change"]


@pytest.mark.every_protocol
def test_memory_token_limit_evicts_tool_output_first(project, model, message_sender):
    write_definition(project, "actor", "friend", memory={"max_tokens": 100})
    project.write_files({"long.txt": "many words\n" * 100})
    message_sender("Read it", call_tool("read_file", path="long.txt"), "It is long.", args=["--actor", "friend"])
    message_sender("And?", call_tool("read_file", path="app.py"), "Short.")
    assert "many words" not in model.requests[-1].text
    assert "It is long." in model.requests[-1].text
    message_sender("So?", "Nothing more.")
    assert project.list_tool_results() == ["VALUE = 0"]


def test_list_reads_journal_only_when_summary_is_stale(project, session, message_sender):
    message_sender("First", "One.")
    summary_path = project.root / ".git/cleveragents/sessions" / session / "summary.json"
    stale_summary = summary_path.read_text()
    summary_path.write_text(stale_summary.replace("First", "From the summary"))
    assert project.run_json("session", "list")[0]["title"] == "From the summary"
    message_sender("Second", "Two.")
    [session_summary] = project.run_json("session", "list")
    assert (session_summary["title"], session_summary["message_count"]) == ("First", 4)
    for content in (stale_summary, "", "[]"):
        summary_path.write_text(content)
        assert project.run_json("session", "list") == [session_summary]


def test_empty_model_name_or_answer_is_reported(project, model, session):
    assert project.run_json("session", "create", "--model", "", exit_code=2)["error"]["message"] == "--model is empty."
    model.queue_turns("")
    assert "answer was empty" in project.run_cli("session", "tell", session, "Well?").stderr
