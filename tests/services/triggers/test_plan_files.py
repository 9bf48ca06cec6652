"""User-written plan files, and the commands and triggers that start them."""

import json
import signal

import pytest
from support.cli_driver import edit_file, report_done, submit_strategy, wait_until
from support.fixtures import subprocess_project  # noqa: F401

from cleveragents.core import yaml_files

PLAN_PATH = ".cleveragents/plans/Fix-parser.yaml"
PLAN_TEXT = """\
# Why we want this.
goal: |  # in one line
  Set the value to 1
checks:
  # The only test.
  - grep -q 'VALUE = 1' app.py  # not 2
# The end."""
COMMENTS = ["# Why we want this.", "# in one line", "# The only test.", "# not 2", "# The end."]
TURNS = [submit_strategy(), edit_file("app.py", "0", "1"), report_done()]


@pytest.mark.parametrize("file_state", ["untracked", "staged", "committed", "saved on Windows"])
def test_execute_user_plan_file_adopts_it_as_the_record(project, model, file_state):
    content = b"\xef\xbb\xbf" + PLAN_TEXT.replace("\n", "\r\n").encode() if "Windows" in file_state else PLAN_TEXT
    (project.commit_files if file_state == "committed" else project.write_files)({PLAN_PATH: content})
    if file_state == "staged":
        project.run_git("add", PLAN_PATH)
    before = project.snapshot_checkout()
    model.queue_turns(*TURNS)
    plan = project.run_json("plan", "execute", PLAN_PATH)
    assert (plan["file"], plan["processing_state"], plan["checks"][0]["passed"]) == (PLAN_PATH, "complete", True)
    assert project.snapshot_checkout() == before
    assert project.run_json("plan", "execute", PLAN_PATH)["id"] == plan["id"]

    assert project.run_json("plan", "apply")["processing_state"] == "applied"
    assert all(project.read_file(PLAN_PATH).count(comment) == 1 for comment in COMMENTS)
    assert plan["id"] in project.read_file(PLAN_PATH)
    assert project.run_git("status", "--porcelain") == ""
    if file_state != "committed":
        rescue_ref = project.run_git("for-each-ref", "--format=%(refname)", "refs/cleveragents/rescue")
        assert plan["id"] not in project.run_git("show", f"{rescue_ref}:{PLAN_PATH}")
    project.run_cli("gc")
    assert project.run_json("plan", "execute", PLAN_PATH)["changes"] == [{"path": "app.py", "added": 1, "removed": 1}]
    project.run_cli("plan", "revert", "fix-parser")
    assert project.read_file("app.py") == "VALUE = 0\n"
    assert COMMENTS[0] in project.read_file(PLAN_PATH)


def test_apply_plan_file_edited_after_adoption_keeps_the_edit(project, model):
    project.write_files({PLAN_PATH: PLAN_TEXT})
    model.queue_turns(*TURNS)
    project.run_cli("plan", "execute", PLAN_PATH)
    project.write_files({PLAN_PATH: PLAN_TEXT + " Or not."})
    assert "was changed after" in project.run_cli("plan", "execute", PLAN_PATH, exit_code=2).stderr
    assert PLAN_PATH in project.run_cli("plan", "apply", exit_code=3).stderr
    assert project.read_file(PLAN_PATH).endswith("Or not.")


def test_execute_invalid_plan_file_reports_the_line(project):
    project.write_files({PLAN_PATH: "goal: Go\nchekcs: [true]\n"})
    assert (
        f"{PLAN_PATH}:2: chekcs: unknown key; did you mean checks?"
        in project.run_cli("plan", "execute", PLAN_PATH, exit_code=2).stderr
    )


@pytest.mark.parametrize(
    "text", ["{goal: a, x: 1}  # flow\n", "  goal: a  # flow\n", "---\ngoal: 'a # b'  # flow\n...\n"]
)
def test_update_yaml_keeps_comments_in_any_layout(text):
    data = {"goal": "a", "id": "X"}
    updated = yaml_files.update_yaml(text, data)
    assert yaml_files.parse_yaml(updated, "plan") == data
    assert updated.count("#") == 1
    assert "# flow" in updated


def test_commit_queued_plan_file_starts_it_and_skips_drafts(project, model, monkeypatch):
    project.commit_files({".cleveragents/triggers/plans.yaml": "name: plans\non: post-commit\nplan_files: true\n"})
    project.run_cli("hooks", "install")
    for name, value in model.env.items():
        monkeypatch.setenv(name, value)
    draft_path = project.run_json("plan", "new", "Not yet: it's a draft")["file"]
    model.queue_turns(*TURNS)
    project.commit_files({PLAN_PATH: PLAN_TEXT, draft_path: project.read_file(draft_path)})
    wait_until(lambda: list(project.root.glob(".git/cleveragents/notices/[0-9]*")))
    assert [(plan["file"], plan["processing_state"]) for plan in project.run_json("plan", "list")] == [
        (PLAN_PATH, "complete")
    ]

    model.queue_turns(submit_strategy(), report_done(), report_done())
    assert project.run_json("plan", "execute", draft_path)["title"] == "Not yet: it's a draft"


def test_watch_starts_plans_on_save_but_not_for_ignored_files_or_apply(project, model):
    definitions = {
        ".gitignore": "*.log\n",
        ".cleveragents/triggers/saved.yaml": "name: saved\non: change\naction: note\n"
        "args: {goal: 'Saved {{ files | join }}'}\n",
        ".cleveragents/actions/note.yaml": "name: note\ndefinition_of_done: x\nexecution_actor: noter\n"
        "arguments: [{name: goal}]\n",
        ".cleveragents/actors/noter.yaml": "name: noter\ntype: tool\nsteps: [{tool: read_file, args: {path: a.txt}}]\n",
    }
    project.commit_files(definitions)
    model.queue_turns(*TURNS)
    with project.start_cli("watch", "--format", "json") as process:

        def wait_for_message(substring):
            return next(message for line in process.stdout if substring in (message := json.loads(line)["message"]))

        try:
            wait_for_message("Watching")
            project.write_files({"noise.log": "x", PLAN_PATH: PLAN_TEXT})
            assert "is complete" in wait_for_message("started by")
            project.run_cli("plan", "apply")
            for name in ("a.txt", "b.txt", "a.txt"):
                project.write_files({name: "saved\n"})
            assert "is complete" in wait_for_message("started by")
        finally:
            process.send_signal(signal.SIGINT)
    assert [plan["title"] for plan in project.run_json("plan", "list")] == ["Set the value to 1", "Saved a.txtb.txt"]
