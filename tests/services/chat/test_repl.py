"""`chat` in a real pseudo-terminal."""

import os
import signal
from contextlib import ExitStack

import pexpect
import pytest
from support.cli_driver import (
    APP_SOURCE,
    CLI_COMMAND,
    report_done,
    run_command,
    submit_strategy,
    wait_until,
    write_file,
)
from support.fixtures import forked_project  # noqa: F401
from support.model_server import build_http_error, call_tool, stall_response

LEFT_ARROW, ALT_ENTER = "\x1b[D", "\x1b\r"
PROMPT = "\x1b[?2004h"  # each prompt enables bracketed paste after the terminal is in raw mode


class Terminal(pexpect.spawn):
    def expect_texts(self, *texts):
        for text in texts:
            self.expect_exact(text)

    def submit_line(self, keys, *expected_texts):
        self.expect_texts(PROMPT)
        self.send(keys + "\r")
        self.expect_texts(*expected_texts)

    def exit_with_eof(self):
        self.expect_texts(PROMPT)
        self.sendeof()
        return self.wait_for_exit()

    def wait_for_exit(self):
        self.expect(pexpect.EOF)
        self.close()
        assert "Traceback" not in self.before
        return self.exitstatus


@pytest.fixture
def terminal_factory(project, model):
    with ExitStack() as stack:
        env = {
            **os.environ,
            **model.env,
            "TERM": "xterm",
            "PROMPT_TOOLKIT_NO_CPR": "1",
            "NO_COLOR": "1",
            "PAGER": "cat",
        }
        options = {"cwd": project.root, "env": env, "encoding": "utf-8", "timeout": 60, "dimensions": (40, 120)}
        yield lambda *args: stack.enter_context(Terminal(CLI_COMMAND[0], [*CLI_COMMAND[1:], "chat", *args], **options))
    assert not model.rejections


@pytest.mark.every_protocol
def test_repl_answers_changes_diffs_and_applies_in_one_session(project, model, terminal_factory):
    model.queue_turns(call_tool("read_file", path="app.py"), "It is zero.")
    (terminal := terminal_factory()).submit_line("What is VALUE?", "read_file app.py", "zero.")
    model.queue_turns(
        call_tool("request_change", goal="Set VALUE to 1"),
        submit_strategy(),
        write_file("app.py", "VALUE = 1\n"),
        report_done(),
        report_done(),
    )
    terminal.submit_line("Make it one", "1 file changed", "/diff, then /apply")
    terminal.submit_line("/diff", "+VALUE = 1")
    assert project.read_file("app.py") == APP_SOURCE
    terminal.submit_line("/apply", "Applied")
    model.queue_turns(call_tool("read_file", path="app.py"), "It is one.")
    terminal.submit_line("And now?", "It is ", "one.")
    assert '"Set VALUE to 1" is applied' in model.requests[-2].latest_input
    assert project.list_tool_results()[-1] == "VALUE = 1"
    assert terminal.exit_with_eof() == 0
    assert "chat --session" in terminal.before
    assert project.read_file("app.py") == "VALUE = 1\n"
    assert project.list_dirty_paths() == []


@pytest.mark.every_protocol
def test_ctrl_c_during_streamed_reply_stops_only_reply(project, model, terminal_factory):
    model.queue_turns(stall_response(), "Short \x1b[2J\x1b]0;title\x07answer.")
    (terminal := terminal_factory()).submit_line("Tell me all", "This reply ")
    terminal.sendintr()
    terminal.expect_texts("Stopped.")
    terminal.submit_line("Be brief", "Short ", "answer.")
    assert "\x1b" not in terminal.before
    assert "up to: This reply" in model.requests[-1].latest_input
    assert terminal.exit_with_eof() == 0
    [session] = project.run_json("session", "list")
    messages = project.run_json("session", "show", session["id"])["messages"]
    assert [item["stopped"] for item in messages] == [False, True, False, False]


def test_ctrl_c_pauses_plan_and_sigterm_exits_repl(project, model, terminal_factory):
    model.queue_turns(
        call_tool("request_change", goal="Set VALUE"), submit_strategy(), stall_response(), stall_response()
    )
    (terminal := terminal_factory()).submit_line("Do it")
    wait_until(lambda: len(model.requests) == 3)
    terminal.sendintr()
    terminal.expect_texts("Interrupted.", "/execute")
    terminal.submit_line("/resume")
    wait_until(lambda: len(model.requests) == 4)
    terminal.kill(signal.SIGTERM)
    assert terminal.wait_for_exit() == 130
    assert [plan["processing_state"] for plan in project.run_json("plan", "list")] == ["paused"]


def test_repl_supports_line_editing_and_history_after_continue(project, model, terminal_factory):
    model.respond = lambda request: f"Answer-{len(model.requests)}"
    (terminal := terminal_factory()).submit_line(f"helo{LEFT_ARROW}l", "Answer-1")
    terminal.expect_texts(PROMPT)
    terminal.send("never sent\x03")
    terminal.submit_line(f"one{ALT_ENTER}two", "Answer-2")
    terminal.submit_line("/exit")
    assert terminal.wait_for_exit() == 0
    (terminal := terminal_factory("--continue")).expect_texts("Answer-2", PROMPT)
    terminal.send("\x12hel")  # Ctrl-R
    terminal.expect_texts("lo")
    terminal.send("\r\r")
    terminal.expect_texts("Answer-3")
    user_messages = [item["text"] for item in model.requests[-1].messages if item["role"] == "user"]
    assert user_messages[0].endswith("\nhello")
    assert user_messages[1:] == ["one\ntwo", "hello"]


def test_repl_continues_after_errors(project, model, terminal_factory):
    (terminal := terminal_factory("--model", "openai/first")).submit_line("/help", "/apply", "Ctrl-C")
    terminal.submit_line("/diff", "no plan yet")
    terminal.submit_line("/apply --nonsense", "No such option")
    terminal.submit_line("/cancel 'x", "No closing quotation")
    terminal.submit_line("/model nobody", "Error")
    terminal.submit_line("/model openai/second", "openai/second\r\n")
    assert project.run_json("session", "list") == []
    model.queue_turns(build_http_error(400, "Out of luck"), run_command("echo $((6 * 7))", network=True), "Fine.")
    terminal.submit_line("Hello", "Out of luck")
    terminal.submit_line("Again", "use the network?", "[n]o")
    terminal.sendline("n")
    terminal.expect_texts("Why not?")
    terminal.sendline("Stay offline")
    terminal.expect_texts("Fine.")
    assert "Stay offline" in project.list_tool_results()[0]
    assert model.requests[-1].body["model"] == "second"
    assert terminal.exit_with_eof() == 0


def test_help_in_narrow_terminal_fits_width(terminal_factory):
    (terminal := terminal_factory()).setwinsize(40, 44)
    terminal.submit_line("/help", "/diff", "Ctrl-R")
    assert "--squash" in terminal.before
    assert max(map(len, terminal.before.splitlines())) <= 44
