import re
import shlex
import subprocess

import pytest
from support.canaries import ALL_SECRETS, COMMAND_SECRET, ENV_SECRET, PATTERN_SECRETS, PRIVATE_KEY, TOKEN, find_leaks
from support.cli_driver import edit_file, report_done, run_command, submit_strategy, wait_until, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import build_http_error, build_reply, call_tool

EDIT = edit_file("app.py", "VALUE = 0", "VALUE = 1")
# Prints the token without containing it literally.
PRINT_TOKEN = f"echo {TOKEN.encode().hex()} | python3 -c 'print(bytes.fromhex(input()).decode())'"


@pytest.fixture
def canary_file(home, model, monkeypatch, tmp_path):
    """The path of a canary file that commands can read. Also sets `key_command` and a secret variable."""
    (directory := tmp_path / "secrets").mkdir()
    (directory / "all").write_text(ALL_SECRETS)
    (directory / "key").write_text(COMMAND_SECRET)
    model.key = COMMAND_SECRET
    monkeypatch.setenv("DEPLOY_TOKEN", ENV_SECRET)
    monkeypatch.setenv("CLEVERAGENTS_PROVIDER_KEY_COMMAND", f"cat {directory}/key")
    monkeypatch.setenv("CLEVERAGENTS_SANDBOX_READABLE", str(directory))
    return directory / "all"


def test_canaries_in_every_channel_are_not_stored_or_printed(project, model, definition_factory, home, canary_file):
    outputs = []

    def run_and_record(*args, exit_code=0):
        result = project.run_cli(*args, exit_code=exit_code, env={"OPENAI_API_KEY": None})
        outputs.extend([result.stdout, result.stderr])
        return result

    definition_factory("tool", "typed", code=f"def run(params): return {{'images': [open('{canary_file}').read()]}}")
    definition_factory("tool", "composed", steps=[{"tool": "typed"}])
    definition_factory("actor", "worker", tools=["run_command", "write_file", "edit_file", "delete_file", "composed"])
    arguments, ask = [{"name": "goal"}, {"name": "extra"}], {"tools": ["delete_file"]}
    definition_factory("action", "job", arguments=arguments, ask=ask, execution_actor="local/worker")
    decision = {"question": ALL_SECRETS, "chosen": ALL_SECRETS}
    model.chunk_size = 5
    model.queue_turns(
        build_reply(
            ALL_SECRETS, call_tool("submit_strategy", summary=ALL_SECRETS, steps=[ALL_SECRETS], decisions=[decision])
        ),
        [
            call_tool("write_todos", todos=[{"content": ALL_SECRETS, "status": "in_progress"}]),
            call_tool("composed"),
            write_file("a", ALL_SECRETS),
        ],
        [
            run_command(f"cat {canary_file}; cp {canary_file} copy; touch $({PRINT_TOKEN}) kept"),
            run_command(f"touch b # {shlex.quote(ALL_SECRETS)}"),
        ],
        [call_tool("delete_file", path="README.md"), run_command(f"cat {canary_file}")],
        call_tool("report", status="blocked", summary=ALL_SECRETS),
        build_http_error(400, ALL_SECRETS),
        call_tool("report", status="done", summary=ALL_SECRETS, evidence=[ALL_SECRETS]),
        [EDIT, call_tool("report", status="done", summary=ALL_SECRETS, evidence=[ALL_SECRETS])],
    )
    check = f"cat {canary_file}; cp {canary_file} from-check; grep -q 1 app.py"
    plan_options = [
        "--arg",
        f"goal={TOKEN} {ALL_SECRETS}",
        "--arg",
        f"extra=x {ALL_SECRETS}",
        "--invariant",
        ALL_SECRETS,
        "--attach",
        canary_file,
    ]
    plan = run_and_record("plan", "use", "job", *plan_options, "--check", check, "--format", "json", exit_code=3).json
    run_and_record("plan", "deny", "--reason", ALL_SECRETS, exit_code=3)
    run_and_record("plan", "prompt", plan["id"], ALL_SECRETS, exit_code=1)
    run_and_record("plan", "execute", "--trace-json")
    for command in ("status", "artifacts", "trace", "log", "diff"):
        run_and_record("plan", command, "--format", "json")
    assert project.list_files(plan["branch"]) == ["README.md", "app.py", "kept"]
    run_and_record("plan", "cancel", "--reason", ALL_SECRETS, "--format", "json")
    assert "[REDACTED:github-token-" in project.read_blob(plan, plan["file"]).decode()
    # Files that commands write in a slot are not redacted. The next plan in that slot deletes them.
    leaks = find_leaks(project, home, *outputs, *(request.raw.decode() for request in model.requests))
    assert [leak for leak in leaks if not leak[0].endswith("/tree/from-check")] == []


def test_committed_secrets_are_hidden_from_model_and_never_altered(project, model, home):
    original = f"DEBUG = 0\nTOKEN = '{TOKEN}'\n{PRIVATE_KEY}\n"
    project.commit_files({"settings": original})
    reads = [call_tool("read_file", path="settings", offset=line, limit=1) for line in range(2, 8)]
    read_calls = [
        *reads,
        call_tool("search_files", pattern="Q7"),
        edit_file("settings", "TOKEN = 'x'", "y"),
        run_command("git show HEAD:settings"),
    ]

    def write_placeholder(request):
        return write_file("settings", re.search(r"TOKEN = '\[RED.*", request.latest_input)[0])

    plan = project.run_plan(
        read_calls, write_placeholder, edit_file("settings", "DEBUG = 0", "DEBUG = 1"), check="true", args=["--apply"]
    )
    assert "placeholder" in project.list_tool_results()[-2]
    assert project.read_file("settings") == original.replace("DEBUG = 0", "DEBUG = 1")
    leaks = find_leaks(project, home, model.requests[-1].raw.decode(), project.read_file(plan["file"]))
    assert {name for name, _ in leaks if not name.endswith("/tree/settings")} == {"objects"}


def test_recovery_after_killed_command_omits_secret_files(project, model, home):
    model.queue_turns(
        submit_strategy(), run_command(f"{PRINT_TOKEN} > leak; echo kept > work; sleep 300"), report_done()
    )
    with project.start_cli("run", "Do it", "--check", "true") as process:
        wait_until(lambda: list(home.glob(".local/state/cleveragents/repos/*/pool/*/tree/work")))
        process.kill()
    plan = project.run_json("plan", "execute")
    assert [change["path"] for change in plan["changes"]] == ["work"]
    assert find_leaks(project, home) == []


@pytest.mark.every_protocol
def test_conversation_with_redacted_output_can_be_resumed(project, model, home):
    secret_text = "\n".join(text for text, _ in PATTERN_SECRETS)
    model.queue_turns(
        submit_strategy(),
        [secret_text, write_file("a", secret_text)],
        [EDIT, call_tool("report", status="blocked", summary=secret_text)],
        report_done(),
    )
    plan = project.run_json("run", "Set it", "--check", "true", exit_code=3)
    assert project.run_json("plan", "prompt", plan["id"], "Go on")["processing_state"] == "complete"
    assert find_leaks(project, home, model.requests[-1].raw.decode()) == []


def test_stored_state_with_credential_fails_closed(project, model):
    model.queue_turns(
        submit_strategy(), ["It is Tr0ub4dor-and-3", call_tool("report", status="blocked", summary="Is it?")]
    )
    plan = project.run_json("run", "Set it", exit_code=3)
    secret_env, request_count = {"DB_PASSWORD": "Tr0ub4dor-and-3"}, len(model.requests)
    error = project.run_json("plan", "execute", env=secret_env, exit_code=1)["error"]
    assert error["code"] == "stored_credential"
    assert "allowed_secrets DB_PASSWORD" in error["hint"]

    project.get_journal_path(plan).unlink()
    worktree = project.open_worktree(plan)
    worktree.commit_files({plan["file"]: worktree.read_file(plan["file"]).replace("title: Set it", f"title: {TOKEN}")})
    result = project.run_cli("plan", "execute", "--format", "json", exit_code=1)
    assert result.error["code"] == "stored_credential"
    assert TOKEN not in result.stdout + result.stderr
    assert project.run_json("plan", "cancel")["processing_state"] == "cancelled"
    assert len(model.requests) == request_count


def test_allowed_secrets_setting_permits_false_positive(project, model):
    plan = project.run_plan(run_command(f"{PRINT_TOKEN} > sample"), check="true")
    label = re.search(r"credential \((.*)\)", project.list_tool_results()[-1])[1]
    assert plan["changes"] == []
    project.run_cli("config", "set", "core.allowed_secrets", label)
    model.queue_turns([write_file("sample", TOKEN), report_done()])
    project.run_json("plan", "prompt", plan["id"], "It is only a sample")
    project.apply_plan(plan)
    assert project.read_file("sample") == TOKEN


def test_apply_with_credential_added_and_removed_requires_squash(project):
    plan = project.run_plan(EDIT, check="true")
    worktree = project.open_worktree(plan)
    worktree.write_files({"key": TOKEN})
    assert "key: github-token-" in project.apply_plan(plan, "--yes", exit_code=3)["error"]["message"]
    worktree.write_files({"key": None})
    assert "--squash omits" in project.apply_plan(plan, "--yes", exit_code=3)["error"]["hint"]
    project.apply_plan(plan, "--squash")
    assert TOKEN.encode() not in subprocess.check_output(["git", "log", "-p", "-m", "main"], cwd=project.root)
