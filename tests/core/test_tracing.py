import json
import os
import socket
import subprocess
import sys

import pytest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions
from support.cli_driver import edit_file, report_done, run_command, submit_strategy, wait_until
from support.fixtures import forked_project  # noqa: F401
from support.goal_router import GoalRouter
from support.model_server import build_http_error, call_tool
from support.otlp import OtlpReceiver
from support.terminal import list_imported_modules

EDIT = edit_file("app.py", "0", "1")
CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
TOKEN = "ghp_" + "a1B2" * 9


@pytest.fixture
def receiver():
    with OtlpReceiver() as receiver:
        yield receiver


def run_traced_plan(project, env, **options):
    project.server.queue_turns(submit_strategy(), EDIT, report_done())
    result = project.run_cli("run", "Go", "--check", "true", "--format", "json", env=env, **options)
    assert result.json["processing_state"] == "complete"
    return result.stderr


@pytest.mark.parametrize("transport", ["http/protobuf", "grpc"])
def test_trace_plan_exports_span_tree_with_genai_attributes(project, transport):
    with OtlpReceiver(transport) as receiver:
        env = receiver.env | {"OTEL_EXPORTER_OTLP_HEADERS": "x-api-key=abc", "OTEL_RESOURCE_ATTRIBUTES": "team=blue"}
        plan = project.run_plan(EDIT, run_command("false"), check="true", args=["--apply"], env=env)
    provider, model = plan["execution_actor"].split("/")
    turns = [(f"    chat {model}", f"    execute_tool {tool}") for tool in ("edit_file", "run_command", "report")]
    assert receiver.format_span_tree() == [
        "invoke_agent builtin/task",
        *("  strategize", f"    chat {model}", "    execute_tool submit_strategy"),
        *("  execute", *(line for turn in turns for line in turn), "    check"),
        "  apply",
    ]
    root, chat_spans = receiver.spans[0], receiver.find_spans("chat")
    assert (root.attributes["gen_ai.conversation.id"], root.attributes["cleveragents.state"]) == (plan["id"], "applied")
    assert (root.resource["service.name"], root.resource["team"]) == ("cleveragents", "blue")
    assert receiver.headers["x-api-key"] == "abc"
    assert sum(chat.attributes["gen_ai.usage.input_tokens"] for chat in chat_spans) == plan["usage"]["input_tokens"] > 0
    assert (chat_spans[0].attributes["gen_ai.provider.name"], chat_spans[0].raw.kind) == (
        provider,
        root.raw.SPAN_KIND_CLIENT,
    )
    assert [span.name for span in receiver.spans if span.raw.status.code] == ["execute_tool run_command"]
    assert receiver.find_spans("execute_tool edit_file")[0].events == ["cleveragents.commit"]


def test_trace_by_default_omits_message_content(project, receiver):
    verdict = call_tool("verdict", passed=True, reason="zebra")
    project.server.queue_turns(
        submit_strategy(), ["A zebra", run_command("echo zebra > zebra.txt")], report_done("zebra"), verdict
    )
    invariant_options = [
        "--invariant",
        "No zebra",
        "--invariant-actor",
        project.server.env["CLEVERAGENTS_PROVIDER_MODEL"],
    ]
    project.run_cli(
        "plan", "use", "task", "--arg", "goal=Zebra", "--check", "echo zebra", *invariant_options, env=receiver.env
    )
    assert len(receiver.find_spans("check")) == 2
    assert len(receiver.find_spans("invoke_agent")) == 2
    assert "      execute_tool verdict" in receiver.format_span_tree()
    assert b"zebra" not in b"".join(request.SerializeToString() for request in receiver.requests).lower()


def test_trace_with_capture_exports_redacted_content(project, receiver):
    project.commit_files({"settings.txt": f"token {TOKEN}\n"})
    read_call = call_tool("read_file", path="settings.txt")
    project.run_plan(
        ["Looking", read_call], EDIT, check="true", goal="Zebra", env=receiver.env | {CAPTURE_VARIABLE: "SPAN_ONLY"}
    )
    first_chat, second_chat, third_chat = (chat.attributes for chat in receiver.find_spans("chat")[:3])
    assert "Zebra" in json.loads(first_chat["gen_ai.input.messages"])[0]["parts"][0]["content"]
    assert json.loads(first_chat["gen_ai.system_instructions"])[0]["content"]
    [output_message] = json.loads(second_chat["gen_ai.output.messages"])
    assert output_message["parts"][0] == {"type": "text", "content": "Looking"}
    assert output_message["finish_reason"] == "tool_call"
    assert output_message["parts"][1]["arguments"] == {"path": "settings.txt"}
    [tool_result] = json.loads(third_chat["gen_ai.input.messages"])[0]["parts"]
    assert tool_result["id"] == output_message["parts"][1]["id"]
    assert "token [REDACTED:" in tool_result["response"]
    assert TOKEN not in str(receiver.requests)
    attribute_keys = {key for span in receiver.spans for key in span.attributes if key.startswith("gen_ai.")}
    assert len(attribute_keys) > 12
    assert attribute_keys <= {value for name, value in vars(conventions).items() if name.isupper()}


def test_span_status_is_error_for_failure_but_not_for_blocked_plan(project, receiver):
    project.server.queue_turns(submit_strategy(), call_tool("report", status="blocked", summary="Which?"))
    project.run_cli("run", "Go", env=receiver.env, exit_code=3)
    assert receiver.spans[0].attributes["cleveragents.waiting_for"] == "blocked"
    assert not any(span.raw.status.code for span in receiver.spans)
    receiver.requests.clear()
    project.server.queue_turns(
        build_http_error(500, "Busy", headers={"retry-after": "0"}), build_http_error(401, "Who?")
    )
    error_code = project.run_json("run", "Go", env=receiver.env, exit_code=None)["error"]["code"]
    assert [span.attributes.get("error.type") for span in receiver.spans] == [error_code, "errored", error_code]
    assert receiver.find_spans("chat")[0].events == ["cleveragents.retry"]


def test_spans_are_exported_during_command_and_after_pause(project, model):
    model.queue_turns(
        submit_strategy(), *(run_command(f"echo {number}") for number in range(3)), run_command("sleep 60")
    )
    with OtlpReceiver("grpc") as receiver:
        with project.start_cli("run", "Go", env=receiver.env | {"OTEL_BSP_SCHEDULE_DELAY": "1"}) as process:
            wait_until(lambda: len(receiver.find_spans("chat")) == 5)
            project.run_cli("plan", "pause")
            stderr = process.communicate()[1].decode()
        assert receiver.spans[0].attributes["cleveragents.waiting_for"] == "paused"
        assert "grpc" not in stderr.lower()
        assert [span.attributes.get("error.type") for span in receiver.find_spans("execute_tool run")][:3] == [None] * 3


def test_subplan_spans_are_nested_in_parent_trace(project, model, receiver):
    GoalRouter(model, top=[call_tool("spawn_subplans", subplans=[{"name": "part", "goal": "part"}])], part=[EDIT])
    project.run_cli("run", "top", "--subplans", "--check", "true", env=receiver.env)
    assert {"    invoke_agent builtin/task", "        execute_tool edit_file"} <= set(receiver.format_span_tree())


def test_trace_with_traceparent_inherits_trace_id_and_sampling(project, receiver):
    parent = f"00-{'ab' * 16}-{'cd' * 8}"
    run_traced_plan(project, receiver.env | {"TRACEPARENT": f"{parent}-00"})
    assert not receiver.spans
    run_traced_plan(project, receiver.env | {"TRACEPARENT": f"{parent}-01", "OTEL_SERVICE_NAME": "nightly"})
    assert {span.raw.trace_id.hex() for span in receiver.spans} == {"ab" * 16}
    assert receiver.spans[0].raw.parent_span_id.hex() == "cd" * 8
    assert receiver.spans[0].resource["service.name"] == "nightly"


@pytest.mark.parametrize("disabling_env", [None, {"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_run_with_tracing_disabled_does_not_import_opentelemetry(project, model, receiver, disabling_env):
    model.queue_turns(submit_strategy(), EDIT, report_done())
    imports = list_imported_modules(
        project, "run", "Go", "--check", "true", env=disabling_env and receiver.env | disabling_env
    )
    assert project.run_json("plan", "status")["processing_state"] == "complete"
    assert "cleveragents.core.tracing" in imports
    assert "opentelemetry" not in imports
    assert not receiver.requests


def test_trace_plan_in_library_program_flushes_spans_at_exit(receiver):
    program = "from cleveragents.core import tracing\nwith tracing.trace_plan('ID', 'name', 'local/job'): pass"
    subprocess.run([sys.executable, "-c", program], env=os.environ | receiver.env, check=True)
    assert receiver.format_span_tree() == ["invoke_agent local/job"]


def hide_otel_sdk():
    sys.modules.update(dict.fromkeys(["opentelemetry.sdk", "opentelemetry.sdk.resources"]))


def test_trace_without_otel_extra_warns_once(project, receiver):
    assert run_traced_plan(project, receiver.env, prepare=hide_otel_sdk).count("pip install 'cleveragents[otel]'") == 1


@pytest.mark.parametrize("transport", ["http/protobuf", "grpc"])
@pytest.mark.parametrize("is_listening", [False, True])
def test_trace_with_unresponsive_collector_warns_once(project, transport, is_listening):
    with socket.socket() as collector:
        collector.bind(("127.0.0.1", 0))
        if is_listening:
            collector.listen()
        endpoint = f"http://127.0.0.1:{collector.getsockname()[1]}"
        env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": transport}
        stderr = run_traced_plan(project, env | {"OTEL_BSP_EXPORT_TIMEOUT": "200"})
    assert stderr.partition("check true: passed\n")[2].splitlines() == [
        f"Some spans were not sent: the collector at {endpoint} timed out after 0.2 s."
    ]


@pytest.mark.parametrize(
    ("env", "note"),
    [
        ({}, "401"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "many"}, "401"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "smoke"}, "must be http/protobuf or grpc"),
        ({"OTEL_TRACES_EXPORTER": "pigeon"}, "no exporter named pigeon"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "0"}, "Check the OTEL_ variables"),
        ({"OTEL_TRACES_EXPORTER": "console"}, '"name": "invoke_agent builtin/task"'),
    ],
)
def test_trace_diagnostics_are_written_to_stderr(project, receiver, env, note):
    receiver.status = 401
    assert note in run_traced_plan(project, receiver.env | env)


def test_trace_with_ignored_setting_does_not_report_lost_spans(project, receiver):
    stderr = run_traced_plan(project, receiver.env | {"OTEL_BSP_MAX_QUEUE_SIZE": "many"})
    assert "OpenTelemetry error" in stderr
    assert "OTEL_BSP_MAX_QUEUE_SIZE" in stderr
    assert "not sent" not in stderr
    assert receiver.spans
