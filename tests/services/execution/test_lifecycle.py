"""The plan lifecycle from `run` to `plan apply`, for each provider protocol."""

import json
import signal

import pytest
from support.cli_driver import edit_file, report_done, run_command, submit_strategy, wait_until, write_file
from support.fixtures import subprocess_project  # noqa: F401
from support.model_server import (
    build_http_error,
    build_overflow_error,
    call_tool,
    call_tool_raw,
    stall_response,
    truncate_call,
)

pytestmark = pytest.mark.every_protocol
CHECK = "grep -q 'VALUE = 1' app.py"
FIX_CALL = edit_file("app.py", "VALUE = 0", "VALUE = 1")


def test_run_creates_checked_branch_and_apply_merges_it(project, model):
    before = project.snapshot_checkout()
    model.queue_turns(
        [call_tool("read_file", path="app.py"), call_tool("list_files")],
        submit_strategy(),
        [FIX_CALL, write_file("docs/value.md", "It is 1.\n")],
        run_command("echo 'See docs/.' >> README.md"),
        report_done("Set the value to 1."),
    )
    plan = project.run_json("run", "Set the value to 1", "--check", CHECK)

    assert project.snapshot_checkout() == before
    assert (plan["phase"], plan["processing_state"], plan["target"]) == ("execute", "complete", "main")
    assert [(check["name"], check["mode"], check["passed"]) for check in plan["checks"]] == [(CHECK, "required", True)]
    assert plan["usage"]["input_tokens"] > 0
    assert plan["usage"]["cost_usd"] > 0
    assert project.read_record(plan)["summary"] == "Set the value to 1."
    edits = [(item["tool"], item["subject"]) for item in project.run_json("plan", "log") if item["tool"]]
    assert edits == [
        ("edit_file", "Edit app.py"),
        ("write_file", "Add docs/value.md"),
        ("run_command", "Run echo 'See docs/.' >> README.md"),
    ]
    trailers = project.run_git("log", "-1", "--format=%(trailers)", plan["branch"], "--", "app.py").splitlines()
    assert trailers == [f"Plan: {plan['id']}", "Step: 4", "Tool: edit_file", f"Actor: {model.model}"]
    diff = project.run_cli("plan", "diff").stdout
    assert "+VALUE = 1" in diff
    assert ".cleveragents" not in diff

    assert project.run_json("plan", "apply")["processing_state"] == "applied"
    assert project.read_file("app.py") == "VALUE = 1\n"
    assert "processing_state: applied" in project.read_file(plan["file"])
    assert project.run_git("rev-parse", "HEAD^2") == project.run_git("rev-parse", plan["branch"])
    assert project.run_git("status", "--porcelain") == ""
    assert project.run_cli("plan", "diff").stdout == diff


def test_first_request_is_small_and_later_requests_extend_it(project, model):
    project.run_plan(FIX_CALL, "Thinking aloud.", run_command("true"))
    assert len(model.requests[0].raw) <= 8 * 1024
    for earlier, later in zip(model.requests, model.requests[1:], strict=False):
        assert (later.system, later.body["tools"]) == (earlier.system, earlier.body["tools"])
        assert later.messages[: len(earlier.messages)] == earlier.messages


def test_failed_check_output_is_sent_to_agent(project, model):
    plan = project.run_plan(
        edit_file("app.py", "0", "2"), report_done(), edit_file("app.py", "2", "1"), check=f"cat app.py; {CHECK}"
    )
    assert "VALUE = 2" in model.requests[3].latest_input
    assert "failed" in model.requests[3].latest_input
    assert plan["checks"][0]["passed"] is True


def test_invalid_tool_calls_return_errors_and_do_not_run(project, model):
    truncated_call = truncate_call("write_file", '{"path": "half.py", "content": "x')
    plan = project.run_plan(
        truncated_call,
        call_tool_raw("write_file", "[1]"),
        call_tool("explode"),
        call_tool("edit_file", path="app.py"),
        FIX_CALL,
    )
    assert project.list_files(plan["branch"]) == ["README.md", "app.py"]
    truncated_result, non_object_result, unknown_tool_result, missing_field_result = project.list_tool_results()[1:5]
    assert "cut off" in truncated_result
    assert "JSON object" in non_object_result
    assert "no tool named explode" in unknown_tool_result
    assert "old_text: Field required" in missing_field_result


def test_sigint_during_model_call_leaves_resumable_plan(project, model):
    model.queue_turns(submit_strategy(), FIX_CALL, stall_response())
    process = project.start_cli("run", "Set the value", "--check", CHECK, "--format", "json")
    wait_until(lambda: len(model.requests) == 3)
    process.send_signal(signal.SIGINT)
    assert json.loads(process.communicate(timeout=30)[0])["processing_state"] == "paused"
    assert process.returncode == 130

    model.queue_turns(report_done())
    assert project.run_json("plan", "execute")["processing_state"] == "complete"
    assert model.requests[-1].body == model.requests[-2].body  # including reasoning blocks


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_command_keeps_changes_and_is_not_rerun(project, model, home, signal_number):
    model.queue_turns(submit_strategy(), [run_command("echo once >> log.txt; sleep 600"), FIX_CALL])
    process = project.start_cli("run", "Set the value", "--check", CHECK)
    wait_until(lambda: any(path.read_text() for path in home.glob(".local/state/*/repos/*/pool/*/tree/log.txt")))
    process.send_signal(signal_number)
    process.communicate(timeout=30)
    assert [(plan["processing_state"], plan["interrupted"]) for plan in project.run_json("plan", "list")] == [
        ("paused", signal_number == signal.SIGKILL)
    ]

    model.queue_turns(report_done())
    plan = project.run_json("plan", "execute")
    assert "interrupted" in project.list_tool_results()[1]
    assert "is committed" in project.list_tool_results()[1]
    assert project.read_blob(plan, "log.txt") == b"once\n"
    assert plan["checks"][0]["passed"] is True


def test_invalid_api_key_is_not_retried_and_plan_is_resumable(project, model):
    model.queue_turns(submit_strategy(), build_http_error(401, "Incorrect API key provided"))
    failed_plan = project.run_json("run", "Set the value", "--check", CHECK, exit_code=1)
    assert (failed_plan["error"]["code"], failed_plan["processing_state"], len(model.requests)) == (
        "bad_key",
        "errored",
        2,
    )
    model.queue_turns(FIX_CALL, report_done())
    assert project.run_json("plan", "execute")["processing_state"] == "complete"


def test_retry_is_reported_on_stderr(project, model):
    model.queue_turns(
        build_http_error(429, "Slow down", headers={"Retry-After": "0"}), submit_strategy(), FIX_CALL, report_done()
    )
    assert "Retrying" in project.run_cli("run", "Set the value", "--check", CHECK).stderr


def test_long_conversation_is_compacted_and_plan_completes(project, model):
    project.commit_files({f"part{number}.txt": f"filler {number}\n" * 700 for number in range(8)})
    turns = [
        submit_strategy(),
        call_tool("write_todos", todos=[{"content": "Read all parts", "status": "in_progress"}]),
    ]
    turns += [*(call_tool("read_file", path=f"part{number}.txt") for number in range(8)), FIX_CALL, report_done()]
    model.context_window = 8000
    model.respond = lambda request: turns.pop(0) if request.tools else "So far: some parts were read."
    plan = project.run_json("run", "Set the value to 1", "--check", CHECK)

    assert plan["processing_state"] == "complete"
    first_message = model.requests[-1].messages[0]["text"]
    for expected in ("some parts were read", "Set the value to 1", "Definition of done", "Read all parts"):
        assert expected in first_message


def test_compaction_request_overflow_still_completes_plan(project, model):
    turns = [submit_strategy(), FIX_CALL, build_overflow_error(), report_done()]
    model.respond = lambda request: turns.pop(0) if request.tools else build_overflow_error()
    assert project.run_json("run", "Set the value", "--check", CHECK)["processing_state"] == "complete"
    assert "- app.py" in model.requests[-1].text


def test_execute_with_other_model_sends_history_without_reasoning(project, model):
    model.queue_turns(submit_strategy(), FIX_CALL)
    project.run_cli("run", "Set the value", "--check", CHECK, "--max-turns", 2, exit_code=3)
    model.queue_turns(report_done())
    other_model = f"{model.model.partition('/')[0]}/another"
    plan = project.run_json("plan", "execute", "--model", other_model)

    assert model.requests[-1].body["model"] == "another"
    assert "Edited app.py" in model.requests[-1].latest_input
    assert plan["usage"]["cost_usd"] is None
    assert project.read_record(plan)["amendments"] == [f"execution_actor changed from {model.model} to {other_model}"]


def test_images_from_attachments_and_files_are_sent_to_model(project, model, tmp_path):
    png_bytes = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1\x08\2\0\0\0"
    project.commit_files({"logo.png": png_bytes})
    (tmp_path / "shot.png").write_bytes(png_bytes)
    (tmp_path / "notes.txt").write_bytes("Café rules\r\n".encode("utf-16"))
    attach_args = ["--attach", tmp_path / "shot.png", "--attach", tmp_path / "notes.txt"]
    plan = project.run_plan(call_tool("read_file", path="logo.png"), FIX_CALL, args=attach_args)

    assert "Café rules\n" in model.requests[0].text
    assert [sum(len(message["images"]) for message in model.requests[n].messages) for n in (0, 2)] == [1, 2]
    assert project.read_record(plan)["attachments"] == ["shot.png", "notes.txt"]
