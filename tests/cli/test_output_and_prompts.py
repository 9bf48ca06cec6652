import json
import os
import subprocess
import sys

import pytest
from ruamel.yaml import YAML
from support.cli_driver import CLI_COMMAND, edit_file, report_done, run_command, submit_strategy
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool
from support.terminal import list_imported_modules, run_in_terminal

FIX = edit_file("app.py", "0", "1")
FIELDS = [
    "id",
    "title",
    "action",
    "automation_profile",
    "strategy_actor",
    "execution_actor",
    "estimation_actor",
    "invariant_actor",
    "invariants",
    "phase",
    "processing_state",
    "branch",
    "target",
    "base",
    "file",
    "checks",
    "usage",
]
NO_KEYS = {"OPENAI_API_KEY": None, "OPENAI_BASE_URL": None, "CLEVERAGENTS_PROVIDER_MODEL": None}


def test_format_option_works_before_or_after_the_command(project):
    plan = project.run_plan(FIX, check="true")
    assert set(FIELDS) <= set(plan)
    assert set(FIELDS) <= set(project.run_json("plan", "list")[0])
    assert project.run_cli("plan", "--format=json", "status").json["id"] == plan["id"]
    for command in ("list", "status", "log", "diff", "trace", "path"):
        outputs = {
            name: project.run_cli("plan", command, "--format", name).stdout
            for name in ("rich", "color", "table", "plain", "json", "yaml")
        }
        assert YAML(typ="safe").load(outputs["yaml"]) == json.loads(outputs["json"])
        assert all(outputs.values())
        assert "\x1b" not in outputs["plain"] + outputs["table"]
        assert ("\x1b[" in outputs["color"]) == (command != "path")
        assert outputs["table"].count("+--") or command in ("diff", "trace", "path")


def test_run_prints_summary_and_next_command(project, model):
    project.write_files({"draft.txt": "not committed\n"})
    model.queue_turns(submit_strategy(), FIX, report_done("Raised the value."))
    result = project.run_cli("run", "Raise the value", "--check", "true")
    for part in ("Raised the value.", "app.py | +1 -1", "true: passed", "tokens in", "cleveragents plan apply"):
        assert part in result.stdout
    for part in (project.run_git("rev-parse", "HEAD")[:10], "edit_file app.py", "sandbox: ", "--dirty"):
        assert part in result.stderr


def test_trace_json_prints_one_event_per_line(project, model):
    model.queue_turns(submit_strategy(), FIX, report_done())
    events = [
        json.loads(line) for line in project.run_cli("run", "Go", "--check", "true", "--trace-json").stdout.splitlines()
    ]
    event_types = [event["type"] for event in events]
    assert event_types[0] == "started"
    assert event_types.index("commit") < event_types.index("check")
    assert (event_types[-1], events[-1]["processing_state"]) == ("result", "complete")
    model.queue_turns(submit_strategy(), FIX, report_done())
    assert '"tool": "edit_file"' in project.run_cli("run", "Go", "--check", "true", "--trace").stderr


def test_terminal_shows_live_view_without_model_control_sequences(project, model):
    control_sequences = "\x1b]0;owned\x07\x1b[2J"
    model.queue_turns(
        submit_strategy(),
        [f"Hello {control_sequences}", run_command(f"printf '{control_sequences}' | tee a.txt; false")],
        report_done(f"Done {control_sequences}"),
    )
    for args in (["run", "Go", "--check", "true"], ["plan", "diff"], ["plan", "trace"], ["plan", "log"]):
        exit_code, screen = run_in_terminal(project, *args)
        assert exit_code == 0
        assert "\x1b]0" not in screen
        assert "\x1b[2J" not in screen
        assert args[0] != "run" or "tokens in" in screen.partition("complete")[0]


def test_terminal_prompts_for_network_access_and_flags(project, model):
    project.commit_files({"test_app.py": "old\n"})
    model.queue_turns(submit_strategy(), run_command("echo new > test_app.py", network=True), report_done())
    exit_code, screen = run_in_terminal(project, "run", "Go", "--check", "true", input=b"y\n")
    assert exit_code == 0
    assert "use the network?" in screen
    assert run_in_terminal(project, "plan", "apply", input=b"n\n")[0] == 3
    assert run_in_terminal(project, "plan", "apply", input=b"y\n")[0] == 0
    assert project.read_file("test_app.py") == "new\n"


def test_run_without_goal_in_terminal_opens_the_editor(project, model):
    model.queue_turns(submit_strategy(), FIX, report_done())
    assert run_in_terminal(project, "run", "--check", "true", env={"EDITOR": "printf '# From the editor' >"})[0] == 0
    assert project.run_json("plan", "status")["title"] == "From the editor"


@pytest.mark.parametrize(
    ("args", "code"),
    [
        (["run"], "bad_goal"),
        (["run", " "], "bad_goal"),
        (["run", "Go", "--max-time", "soon"], "bad_config"),
        (["run", "Go", "--max-cost", "nan"], "bad_config"),
        (["run", "Go", "--max-turns", "0"], "bad_config"),
        (["run", "Go", "--model", "gpt"], "bad_model"),
        (["run", "Go", "--base", "--all"], "bad_base"),
        (["run", "Go", "--attach", "missing.txt"], "bad_usage"),
        (["run", "Go", "--attach", ".git/index"], "bad_attachment"),
        (["run", "Go", "--check", ""], "bad_check"),
        (["plan", "use", "nothing"], "not_found"),
        (["plan", "use", "builtin/task", "--arg", "gaol=x"], "bad_arguments"),
        (["plan", "status"], "no_such_plan"),
        (["plan", "list", "("], "bad_usage"),
        (["plan"], "bad_usage"),
        (["plna"], "bad_usage"),
    ],
)
def test_invalid_usage_returns_a_hint_and_creates_no_branch(project, args, code):
    error = project.run_json(*args, exit_code=2)["error"]
    assert error["code"] == code
    assert error["message"]
    assert error["hint"]
    assert project.run_git("branch", "--format=%(refname:short)") == "main"


def test_run_without_api_key_names_the_variables(project):
    stderr = project.run_cli("run", "Go", env=NO_KEYS, exit_code=2).stderr
    assert "ANTHROPIC_API_KEY" in stderr
    assert "OPENAI_BASE_URL" in stderr


def test_plan_resolves_by_id_name_prefix_or_branch(project):
    first, second = project.run_plan(FIX, goal="Fix the parser"), project.run_plan(FIX, goal="Fix the printer")
    for name in (
        first["id"],
        first["id"].lower()[:20],
        first["id"][-6:],
        "fix-the-parser",
        "fix-the-pa",
        first["branch"],
    ):
        assert project.run_json("plan", "status", name)["id"] == first["id"]
    for args in (["fix"], []):
        assert project.run_json("plan", "status", *args, exit_code=2)["error"]["code"] == "ambiguous_plan"
    assert (
        project.run_json("plan", "status", cwd=project.run_json("plan", "path", second["id"])["path"])["id"]
        == second["id"]
    )
    assert project.run_json("plan", "cancel", second["id"], "--reason", "Twice")["reason"] == "Twice"
    assert project.run_json("plan", "status")["id"] == first["id"]
    assert [plan["id"] for plan in project.run_json("plan", "list", "--state", "cancelled")] == [second["id"]]
    assert [plan["id"] for plan in project.run_json("plan", "list", "PARSER", "--action", "builtin/task")] == [
        first["id"]
    ]


def test_plan_inspection_imports_no_sdk(project):
    project.run_plan(FIX)
    for command in ("list", "status", "diff"):
        assert list_imported_modules(project, "plan", command) & {"pygit2", "openai", "anthropic"} == {"pygit2"}


def test_program_aliases_print_the_same_version(project):
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    versions = {
        subprocess.check_output([*program, "--version"], env=env)
        for program in (["cleveragents"], ["agents"], ["git", "agents"])
    }
    assert versions == {project.run_cli("--version").stdout.encode()}


def test_demo_without_api_key_uses_a_tool_actor_and_reports_it(project):
    result = project.run_cli("demo", "--format", "json", env=NO_KEYS)
    assert (result.json["used_model"], result.json["plan"]["processing_state"]) == (False, "applied")
    assert "no model is used" in result.stderr
    assert "Merge plan:" in result.stderr


def test_demo_in_terminal_uses_no_pager(project):
    exit_code, screen = run_in_terminal(project, "demo", env=NO_KEYS | {"PAGER": "echo paged"})
    assert exit_code == 0
    assert "diff --git" in screen
    assert "paged" not in screen


def test_demo_with_api_key_uses_the_model(project, model):
    model.queue_turns(
        submit_strategy(),
        edit_file("numbers_parser.py", 'inside.split(",")', 'inside.rstrip(",").split(",")'),
        report_done(),
    )
    result = project.run_json("demo")
    assert result["used_model"]
    assert result["plan"]["checks"][0]["passed"]


@pytest.mark.parametrize(
    ("turn", "code", "command"),
    [
        (call_tool("report", status="blocked", summary="Which?"), "blocked", "prompt"),
        (run_command("true", network=True), "approval_needed", "approve"),
    ],
)
def test_status_of_paused_plan_names_the_next_command(project, turn, code, command):
    project.run_plan(turn, exit_code=3)
    assert f"Next: cleveragents plan {command} " in project.run_cli("plan", "status").stdout
    assert project.run_json("plan", "status")["waiting_for"] == code


@pytest.mark.parametrize("args", [("plan", "execute", "nope"), ("run", "Goal", "--nope"), ("run", "Goal", "--trace")])
def test_trace_json_after_early_failure_prints_a_result_event(project, args):
    result = project.run_cli(*args, "--trace-json", exit_code=2).json
    assert result["type"] == "result"
    assert result["error"]["message"]


@pytest.mark.parametrize(
    ("line", "exit_code", "expected_message"),
    [
        ("plan list >&-", 0, ""),
        ("run - <&-", 2, "The goal is empty"),
        ("plan list --format json 1<README.md", 1, "could not be written"),
    ],
)
def test_closed_or_unwritable_stream_prints_no_traceback(project, line, exit_code, expected_message):
    command = ["sh", "-c", f'"$@" {line}', "sh", *CLI_COMMAND]
    result = subprocess.run(
        command, cwd=project.root, env=os.environ | project.server.env, capture_output=True, text=True
    )
    assert result.returncode == exit_code
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("goal", "hint"),
    [(["--verbose is broken"], "after `--`"), (["- fix it"], "after `--`"), (["fix", "it"], "in quotes")],
)
def test_run_with_goal_parsed_as_arguments_returns_a_hint(project, goal, hint):
    assert hint in project.run_json("run", *goal, exit_code=2)["error"]["hint"]


def test_empty_plan_name_matches_no_plan(project):
    project.run_plan(FIX, check="true")
    for command in ("apply", "cancel", "execute"):
        assert project.run_json("plan", command, "", exit_code=2)["error"]["code"] == "no_such_plan"
