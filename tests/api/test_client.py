import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.cli_driver import report_done, submit_strategy, write_file
from support.definitions import define_write_action, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

from cleveragents.api import Client, Comment, Error, Options

GITHUB_TOKEN = "ghp_" + "a1B2" * 9


@pytest.fixture
def client(project, model, monkeypatch):
    for name, value in model.env.items():
        monkeypatch.setenv(name, value)
    return Client(project.root)


def test_manual_python_example_applies_plan(project, model):
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1].replace("pytest -q", "true")
    model.queue_turns(submit_strategy(), write_file("app.py", "VALUE = 1\n"), report_done())
    stdout = subprocess.check_output([sys.executable, "-c", example], cwd=project.root, env=os.environ | model.env)
    assert b"tool_call" in stdout
    assert b"+VALUE = 1" in stdout
    assert project.read_file("app.py") == "VALUE = 1\n"


def test_prompt_on_blocked_plan_sends_answer_and_review_comments(model, client, turn_gate):
    model.queue_turns(submit_strategy(), turn_gate(call_tool("report", status="blocked", summary="Which value?")))
    plan = client.start("Change the value")
    assert client.wait(plan.id, timeout=0).processing_state == "processing"
    turn_gate.release()
    assert (client.wait(plan.id).needs, client.plans()[0].needs) == ("answer", "answer")
    model.queue_turns(report_done(), report_done())
    comment = Comment(path="app.py", line=1, side="old", code="VALUE = 0", text="Keep this")
    assert client.wait(client.prompt(plan.id, "Two", [comment]).id).needs == "review"
    conversation_text = "\n".join(message["text"] for message in model.requests[-1].messages)
    assert "Two\n\nOn app.py:1, a line that you removed:\n\n> VALUE = 0\n\nKeep this" in conversation_text


def test_client_shared_by_threads_applies_all_plans(project, client):
    define_write_action(project)

    def run_and_apply(name):
        return client.apply(client.wait(client.use("write", {"path": name}).id).id).processing_state

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(run_and_apply, "abc")) == {"applied"}
    assert {"a", "b", "c"} <= set(project.list_files("HEAD"))


def test_client_lists_attempts_and_subplans(project, client):
    define_write_action(project)
    first = client.use("write", options=Options(attempts=2))
    [other_attempt_id] = first.rivals
    client.wait(other_attempt_id), client.wait(first.id), client.cancel(first.id)
    assert [plan.id for plan in client.attempts(first.id)] == [other_attempt_id, first.id]

    subplans = [{"name": name, "action": "write", "args": {"path": name}} for name in ("one", "two")]
    write_definition(
        project,
        "action",
        "both",
        execution_actor="write",
        arguments=[{"name": "path", "default": "own"}],
        subplans={"plans": subplans},
    )
    parent = client.wait(client.use("both").id)

    def list_changed_paths():
        return [[change.path for change in plan.changes] for plan in client.subplans(parent.id)]

    assert list_changed_paths() == [["one"], ["two"]]
    client.apply(parent.id)
    project.run_git(
        "branch", "-D", *project.run_git("for-each-ref", "--format=%(refname:short)", "refs/heads/cleveragents").split()
    )
    assert [plan.parent for plan in client.subplans(parent.id)] == [parent.id] * 2


def test_changes_report_renames_and_binaries_and_diff_is_redacted(project, client):
    project.commit_files({"old.py": "".join(f"line_{n} = {n}\n" for n in range(20)), "keys.txt": f"{GITHUB_TOKEN}\n"})
    plan = project.run_plan(
        call_tool("move_file", source="old.py", destination="new.py"), write_file("keys.txt", "none\n")
    )
    project.open_worktree(plan).commit_files({os.fsdecode(b"caf\xe9"): b"\0\1"})
    binary, _, renamed = client.changes(plan["id"]).files
    assert (binary.path, binary.added, binary.old) == ("caf?", None, None)
    assert (renamed.old_path, renamed.path, renamed.added) == ("old.py", "new.py", 0)
    assert len(client.status(plan["id"]).changes) == 3
    assert "-[REDACTED:github-token" in client.diff(plan["id"])


def test_client_invalid_call_raises_error_with_code(project, client, tmp_path):
    project.run_plan()
    for operation, code in (
        (lambda: client.cancel(""), "no_such_plan"),
        (lambda: client.prompt(client.plans()[0].id, " "), "bad_usage"),
        (lambda: client.cancel(client.plans()[0].id, "x" * 2**20), "bad_usage"),
        (lambda: Client(tmp_path / "missing"), "not_a_repo"),
        (lambda: Client(project.root, {"sandbox.mood": "off"}), "bad_config"),
        (lambda: Client(project.root, may_apply=False).apply(client.plans()[0].id), "not_permitted"),
        (lambda: Client(project.root, may_approve=False).approve(client.plans()[0].id), "not_permitted"),
        (lambda: Client(project.root, may_apply=False).start("Go", Options(apply=True)), "not_permitted"),
    ):
        with pytest.raises(Error) as error_info:
            operation()
        assert error_info.value.code == code
        assert "PlanCommand" not in error_info.value.hint
