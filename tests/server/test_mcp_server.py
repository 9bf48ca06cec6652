import os
import re
import subprocess
from contextlib import contextmanager

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from support.cli_driver import CLI_COMMAND, Project, report_done, run_command, submit_strategy, wait_until, write_file
from support.definitions import write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

CHANGE = write_file("app.py", "VALUE = 1\n")
PRIVILEGED_TOOLS = {"apply_plan", "approve", "deny"}


class SyncMcpClient:
    """A synchronous wrapper around the MCP SDK's client."""

    def __init__(self, portal, client):
        self.portal, self.async_client = portal, client
        self.tools = {tool.name: tool for tool in portal.call(client.list_tools).tools}

    def call_tool(self, tool, progress_callback=None, **arguments):
        return self.portal.call(
            lambda: self.async_client.call_tool(tool, arguments, progress_callback=progress_callback)
        )

    def __call__(self, tool, **arguments):
        result = self.call_tool(tool, **arguments)
        assert not result.is_error, result.content
        data = result.structured_content
        return result.content[0].text if data is None else data.get("result", data)

    def call_expecting_error(self, tool, **arguments):
        result = self.call_tool(tool, **arguments)
        assert result.is_error, result.content
        return result.content[0].text

    def call_and_wait(self, tool, **arguments):
        return self("wait_for_plan", plan=self(tool, **arguments)["id"])


@contextmanager
def connect_client(project, *flags, **env):
    args = [*CLI_COMMAND[1:], "mcp", "--repo", str(project.root), *flags]
    command = StdioServerParameters(
        command=CLI_COMMAND[0], args=args, env=os.environ | project.server.env | env, cwd="/"
    )
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(command)) as session:
        yield SyncMcpClient(portal, session)


def test_mcp_client_starts_monitors_and_inspects_plan(project, model, turn_gate):
    before, progress_messages = project.snapshot_checkout(), []

    async def record_progress(_progress, _total, message):
        progress_messages.append(message)
        turn_gate.release()

    long_content = "".join(f"line {number}\n" for number in range(6000))
    decision_call = call_tool("record_decision", question="Which file?", chosen="A long one")
    model.queue_turns(
        submit_strategy(), turn_gate(CHANGE), decision_call, write_file("long.txt", long_content), report_done()
    )
    with connect_client(project) as client:
        assert not PRIVILEGED_TOOLS & client.tools.keys()
        assert "start_plan" in client.async_client.instructions
        assert client.tools["plan_diff"].annotations.read_only_hint
        plan_id = client("start_plan", goal="Change the value", checks=["grep -q 1 app.py"])["id"]
        assert client("wait_for_plan", plan=plan_id, seconds=0)["processing_state"] == "processing"
        plan = client("wait_for_plan", plan=plan_id, progress_callback=record_progress)
        assert progress_messages
        assert (plan["needs"], plan["files_changed"], plan["checks"][0]["passed"]) == (
            "review",
            2,
            True,
        )
        assert [row["id"] for row in client("list_plans")] == [plan_id]
        assert "grep -q 1 app.py: passed" in [step["text"] for step in client("plan_trace", plan=plan_id)]

        first_page, offset = re.fullmatch(r"(?s)(.*)\[.*offset=(\d+)\]", client("plan_diff", plan=plan_id)).groups()
        assert (
            first_page + client("plan_diff", plan=plan_id, offset=int(offset))
            == project.run_json("plan", "diff")["diff"]
        )
        assert "The patch ends at" in client("plan_diff", plan=plan_id, offset=10**6)
        assert "long.txt" not in client("plan_diff", plan=plan_id, paths=["app.py"])

        model.queue_turns(report_done())
        decision = client("plan_decisions", plan=plan_id)[-1]["id"]
        assert client.call_and_wait("correct_decision", decision=decision, guidance="No file")["files_changed"] == 1
        model.queue_turns(write_file("more.txt", "more\n"), report_done())
        assert client.call_and_wait("prompt_plan", plan=plan_id, text="Add more")["files_changed"] == 2

        assert "Unknown tool" in client.call_expecting_error("apply_plan", plan=plan_id, revision=plan["revision"])
        assert "at most" in client.call_expecting_error("start_plan", goal="Go", checks=["x" * 2**20])
        assert "No plan matches" in client.call_expecting_error("plan_status", plan="nothing")
        assert "not_permitted" in client.call_expecting_error("start_plan", goal="Spend", max_cost=1000)
        assert client("cancel_plan", plan=plan_id)["processing_state"] == "cancelled"
    assert project.snapshot_checkout() == before


def test_mcp_without_allow_options_cannot_apply_or_approve(project, model, turn_gate):
    model.queue_turns(submit_strategy(), call_tool("report", status="blocked", summary="Which?"))
    full_auto_id = project.run_json("run", "Ask first", "--automation-profile", "full-auto", exit_code=3)["id"]
    manual_id = project.run_json("run", "Wait at the gate", "--automation-profile", "manual", exit_code=3)["id"]
    before = project.snapshot_checkout()
    with connect_client(project, CLEVERAGENTS_PLAN_AUTOMATION_PROFILE="full-auto") as client:
        model.queue_turns(submit_strategy(), CHANGE, report_done(), report_done())
        plan = client.call_and_wait("start_plan", goal="Change the value", apply=True, sandbox="off")
        assert plan["processing_state"] == "complete"
        assert project.read_record(project.get_status(plan))["settings"]["sandbox.mode"] == "auto"
        assert "--allow-apply" in client.call_expecting_error("prompt_plan", plan=full_auto_id, text="That one")
        assert "--allow-apply" in client.call_expecting_error(
            "correct_decision", decision=f"{full_auto_id}.2", guidance="Other"
        )
        assert client.call_and_wait("prompt_plan", plan=manual_id, text="Yes, go on")["needs"] == "approval"

        request_count = len(model.requests)
        model.queue_turns(turn_gate(submit_strategy()), turn_gate(submit_strategy()))
        user_plan, client_plan = (
            project.run_json("run", "Land it", "--apply", "--detach"),
            client("start_plan", goal="Wait"),
        )
        assert "--allow-apply" in client.call_expecting_error("prompt_plan", plan=user_plan["id"], text="And this too")
        assert client("prompt_plan", plan=client_plan["id"], text="And this too")["processing_state"] == "processing"
        wait_until(lambda: len(model.requests) == request_count + 2)
        for plan in (user_plan, client_plan):
            client("cancel_plan", plan=plan["id"])
    assert project.snapshot_checkout() == before


def test_mcp_sigterm_with_open_stdin_exits_zero(project, model):
    with Project(project.root, model).start_cli("mcp", stdin=subprocess.PIPE) as process:
        process.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        process.stdin.flush()
        assert b'"id":1' in process.stdout.readline()
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_start_plan_with_check_cannot_bypass_approval(project, home):
    write_definition(project, "automation-profile", "asking", root=home, ask={"tools": ["run_*"]})
    with connect_client(project, "--automation-profile", "asking") as client:
        assert "--allow-approvals" in client.call_expecting_error("start_plan", goal="Go", checks=["touch unasked"])
        assert client("list_plans") == []


def test_mcp_with_allow_options_applies_and_approves(project, model, home):
    project.commit_files({"test_app.py": "assert False\n"})
    flagged_plan = project.run_plan(write_file("test_app.py", "assert True\n"))
    write_definition(project, "automation-profile", "asking", root=home, ask={"tools": ["run_command"]})
    with connect_client(project, "--allow-apply", "--allow-approvals", "--automation-profile", "asking") as client:
        assert client.tools.keys() >= PRIVILEGED_TOOLS
        model.queue_turns(
            submit_strategy(), run_command("touch one"), run_command("touch two"), report_done(), report_done()
        )
        plan = initial_plan = client.call_and_wait("start_plan", goal="Touch them")
        plan = client.call_and_wait("approve", plan=plan["id"], request=plan["question"]["request"])
        plan = client.call_and_wait("deny", plan=plan["id"], request=plan["question"]["request"])
        assert "plan_changed" in client.call_expecting_error(
            "apply_plan", plan=plan["id"], revision=initial_plan["revision"]
        )
        assert client("apply_plan", plan=plan["id"], revision=plan["revision"])["processing_state"] == "applied"
        revision = client("plan_status", plan=flagged_plan["id"])["revision"]
        assert "flagged" in client.call_expecting_error("apply_plan", plan=flagged_plan["id"], revision=revision)
    assert project.list_files("HEAD") == ["README.md", "app.py", "one", "test_app.py"]


def test_prompt_plan_resumed_by_user_with_apply_is_rejected(project, model, turn_gate):
    model.queue_turns(submit_strategy(), call_tool("report", status="blocked", summary="Which?"), turn_gate(CHANGE))
    with connect_client(project) as client:
        plan_id = client.call_and_wait("start_plan", goal="Change the value")["id"]
        client("plan_trace", plan=plan_id)
        project.run_json("plan", "execute", plan_id, "--apply", "--detach")
        assert "--allow-apply" in client.call_expecting_error("prompt_plan", plan=plan_id, text="And this too")
        client("cancel_plan", plan=plan_id)


def test_prompt_subplan_of_auto_applying_parent_is_rejected(project, model, turn_gate):
    write_definition(project, "action", "part")
    write_definition(
        project, "action", "whole", subplans={"plans": [{"name": name, "action": "part"} for name in "ab"]}
    )
    turns = [turn_gate(CHANGE), lambda request: call_tool("report", status="blocked", summary="Which?")]

    def build_response(request):
        is_executing = any(message["role"] == "tool" for message in request.messages)
        return turns.pop()(request) if is_executing else submit_strategy()

    model.queue_turns(*[build_response] * 5)
    parent = project.run_json("plan", "use", "whole", "--apply", "--detach")
    with connect_client(project) as client:
        blocked_plan = wait_until(lambda: not turns and client("list_plans", state="paused"))[0]
        client("wait_for_plan", plan=blocked_plan["id"])
        assert "--allow-apply" in client.call_expecting_error("prompt_plan", plan=blocked_plan["id"], text="That one")
        client("cancel_plan", plan=parent["id"])
