import os
import pty
import select

from support.cli_driver import Project, report_done, run_command, submit_strategy, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool, call_tool_raw

USE_JOB_ARGS = ("plan", "use", "job", "--check", "true")


def run_in_terminal(project, *args, answers=()):
    """Run the CLI in a pty, replying to each (prompt, reply) pair in `answers`. Return the exit code and output."""
    master_fd, slave_fd = pty.openpty()
    process = Project(project.root, project.server).start_cli(*args, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd)
    os.close(slave_fd)
    output, search_offset, answers = b"", 0, list(answers)
    try:
        while select.select([master_fd], [], [], 120)[0] and (chunk := os.read(master_fd, 65536)):
            output += chunk
            if answers and answers[0][0].encode() in output[search_offset:]:
                search_offset = len(output)
                os.write(master_fd, answers.pop(0)[1].encode() + b"\n")
    except OSError:
        pass  # Linux raises EIO once the slave side is closed
    finally:
        os.close(master_fd)
    assert not answers, output
    return process.wait(60), output.decode()


def test_approval_without_terminal_pauses_at_pending_call(project, model, definition_factory):
    definition_factory("action", "job", ask={"tools": ["run_*"], "paths": ["db/"]})
    turn = [
        write_file("a", "a"),
        run_command("echo ran >> log"),
        write_file("db/no", "x"),
        write_file("db/yes", "x"),
        write_file("db/more", "x"),
    ]
    model.queue_turns(submit_strategy(), turn, report_done())
    plan = project.run_json(*USE_JOB_ARGS, exit_code=3)
    assert (plan["processing_state"], plan["error"]["code"]) == ("paused", "approval_needed")
    assert "echo ran >> log" in plan["error"]["message"]
    assert "log" not in project.list_files(plan["branch"])
    assert project.run_json("plan", "execute", exit_code=3)["error"]["code"] == "approval_needed"
    assert "Write db/no?\n+x" in project.run_json("plan", "approve", exit_code=3)["error"]["message"]
    project.run_json("plan", "deny", "--reason", "Not that table", exit_code=3)
    assert len(model.requests) == 2
    plan = project.run_json("plan", "approve", "--always")
    assert project.list_files(plan["branch"]) == ["README.md", "a", "app.py", "db/more", "db/yes", "log"]
    assert project.read_blob(plan, "log") == b"ran\n"
    assert "Not that table" in project.list_tool_results()[3]
    assert [line.split()[0] for line in project.read_record(plan)["answers"]] == ["Approved:", "Denied:", "Approved"]
    assert project.run_json("plan", "approve", exit_code=1)["error"]["code"] == "nothing_to_answer"


def test_composed_tool_resumes_at_approved_step(project, model, definition_factory):
    steps = [
        {"tool": "run_command", "args": {"command": "echo ran >> log"}},
        {"tool": "write_file", "args": {"path": "db/new", "content": "x"}},
    ]
    project.commit_files({"db/old": ""})
    definition_factory("tool", "migrate", steps=steps)
    definition_factory("actor", "worker", tools=["migrate", "run_command"])
    definition_factory("automation-profile", "careful", ask={"paths": ["db/"]})
    definition_factory("action", "job", execution_actor="local/worker", automation_profile="careful")
    model.queue_turns(submit_strategy(), [run_command("touch db/by-command"), call_tool("migrate")], report_done())
    assert "Write db/new?" in project.run_json(*USE_JOB_ARGS, exit_code=3)["error"]["message"]
    plan = project.run_json("plan", "approve")
    assert project.read_blob(plan, "log") == b"ran\n"
    assert "must approve each change" in project.list_tool_results()[1]
    assert [change["path"] for change in plan["changes"]] == ["db/new", "log"]
    assert project.run_json("plan", "replay")["replayed"] == 3


def test_approval_is_not_reused_for_duplicate_call_id(project, model, definition_factory):
    definition_factory("action", "job", ask={"tools": ["run_command"]})
    model.strict = False
    model.queue_turns(
        submit_strategy(), *(call_tool_raw("run_command", f'{{"command": "touch {name}"}}', "call_0") for name in "ab")
    )
    project.run_json(*USE_JOB_ARGS, exit_code=3)
    assert "touch b" in project.run_json("plan", "approve", exit_code=3)["error"]["message"]


def test_terminal_approval_accepts_answers_and_escapes_control_codes(project, model, definition_factory):
    definition_factory("action", "job", ask={"ops": ["write_file"]})
    control_sequences = "\x1b]0;title\x07\x1b[8m\x9b8m\u202e"
    writes = [
        write_file("once", f"shown{control_sequences}"),
        write_file("no", "x"),
        write_file("always", "x"),
        write_file(f"free{control_sequences}", "x"),
    ]
    model.queue_turns(
        submit_strategy(),
        [f"Hello {control_sequences}", *writes, run_command("cat once; false")],
        report_done(f"Done {control_sequences}"),
    )
    answers = [("[n]o", "y"), ("[n]o", "n"), ("Why not?", "It is wrong"), ("[n]o", "a")]
    exit_code, output = run_in_terminal(project, *USE_JOB_ARGS, answers=answers)
    plan = project.run_json("plan", "status")
    assert exit_code == 0
    assert "+shown\u241b]0;title" in output
    assert "It is wrong" in project.list_tool_results()[2]
    assert [change["path"] for change in plan["changes"]] == ["always", f"free{control_sequences}", "once"]
    assert len(project.read_record(plan)["answers"]) == 3
    for command in ("status", "diff", "log", "trace", "artifacts"):
        output += project.run_cli("plan", command, "--format", "color").stdout
    output += project.run_cli("plan", "status", "--format", "yaml").stdout
    assert not [part for part in ("\x1b]", "\x07", "\x1b[8m", "\x9b", "\u202e") if part in output]


def test_prompt_answers_blocked_report(project, model):
    model.queue_turns(
        submit_strategy(),
        call_tool("report", status="blocked", summary="Which value?"),
        write_file("a", "7"),
        report_done(),
    )
    plan = project.run_json("run", "Set it", "--check", "true", exit_code=3)
    assert "Which value?" in plan["error"]["message"]
    plan = project.run_json("plan", "prompt", plan["id"], "Seven")
    assert "Seven" in model.requests[2].latest_input
    assert project.read_record(plan)["guidance"] == ["Seven"]


def test_approve_with_concurrent_questions_answers_displayed_one(project, model, definition_factory):
    definition_factory(
        "action", "job", ask={"tools": ["run_command"]}, invariant_actor=model.model, invariants=["one", "two"]
    )
    model.queue_turns(submit_strategy(), [write_file("a", ""), report_done()])

    def respond_as_reviewer(request):
        if request.messages[-1]["role"] == "tool":
            return call_tool("verdict", passed=True, reason="Fine")
        return run_command("echo first" if "one rule: one" in request.text else "echo second")

    model.respond = respond_as_reviewer
    question = project.run_json(*USE_JOB_ARGS, exit_code=3)["error"]["message"]
    assert [event["text"] for event in project.run_json("plan", "trace") if event["type"] == "question"] == [question]
    assert project.run_json("plan", "approve", exit_code=3)["error"]["message"] != question
    assert project.run_json("plan", "approve")["processing_state"] == "complete"
