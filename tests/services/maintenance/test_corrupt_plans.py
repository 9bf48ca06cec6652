"""A corrupt plan does not affect other plans, and `doctor` reports it with a repair command."""

import subprocess

import pytest
from support.cli_driver import edit_file, report_done, run_command, submit_strategy, wait_until, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import build_reply

EDIT = edit_file("app.py", "0", "1")


def truncate_file(path):
    path.unlink()
    path.touch()


def get_object_path(project, revision):
    object_id = project.run_git("rev-parse", revision)
    return project.root / ".git/objects" / object_id[:2] / object_id[2:]


def list_problems(project, exit_code=1):
    return [
        finding
        for finding in project.run_json("doctor", exit_code=exit_code)["findings"]
        if finding["status"] == "problem"
    ]


def run_repair(project, problem):
    subprocess.run(problem["fix"].rpartition(": ")[2], shell=True, cwd=project.root, check=True)


def apply_other_plan(project):
    plan = project.run_plan(run_command("echo other > other.txt"), goal="Add a file", check="true")
    project.get_status(plan)
    project.apply_plan(plan)
    assert project.read_file("other.txt") == "other\n"
    assert plan["id"] in [row["id"] for row in project.run_json("plan", "list", exit_code=None)]


@pytest.mark.parametrize("part", ["ref", "commit", "tree", "record", "code"])
def test_plan_branch_truncated_is_named_and_repairable(project, part):
    plan = project.run_plan(EDIT)
    suffixes = {"commit": "", "tree": "^{tree}", "record": f":{plan['file']}", "code": ":app.py"}
    ref_path = project.root / ".git/refs/heads" / plan["branch"]
    truncate_file(ref_path if part == "ref" else get_object_path(project, plan["branch"] + suffixes[part]))
    apply_other_plan(project)
    project.run_json("gc")
    [problem] = list_problems(project)
    assert plan["name"] in problem["detail"]
    run_repair(project, problem)
    assert list_problems(project, exit_code=0) == []
    edit_turns = [EDIT] if part == "code" else []
    project.server.queue_turns(*edit_turns, report_done(), report_done())
    project.run_json("plan", "execute", plan["id"], "--apply")
    assert project.read_file("app.py") == "VALUE = 1\n"


def test_write_object_over_an_empty_file_stores_it(project):
    corrupt_plan = project.run_plan(EDIT)
    truncate_file(get_object_path(project, f"{corrupt_plan['branch']}:app.py"))
    project.run_plan(EDIT, goal="The same edit", args=["--apply"])
    assert project.run_git("show", "main:app.py") == "VALUE = 1"


def test_apply_blob_is_empty_leaves_the_target(project):
    plan, tip = project.run_plan(EDIT), project.run_git("rev-parse", "main")
    truncate_file(get_object_path(project, f"{plan['branch']}:app.py"))
    assert "doctor" in project.apply_plan(plan, exit_code=1)["error"]["hint"]
    assert project.run_git("rev-parse", "main") == tip


@pytest.mark.parametrize("content", [b"", b"\xff\0garbled"])
def test_every_state_file_damaged_leaves_other_plans_working(project, home, content):
    plan = project.run_plan(EDIT, check="true")
    project.run_json("plan", "list")
    state_directory = home / ".local/state/cleveragents"
    (next(state_directory.glob("repos/*/pool/0")) / "unsaved.json").touch()
    (project.root / ".git/cleveragents/move.json").touch()
    for directory in (project.root / ".git/cleveragents", state_directory):
        for path in [path for path in directory.rglob("*") if path.is_file() and not path.is_symlink()]:
            path.unlink()
            path.write_bytes(content)
    apply_other_plan(project)
    assert project.apply_plan(plan, exit_code=1)["error"]["code"] == "damaged_state"
    problems = list_problems(project)
    assert any("settings.json" in problem["detail"] for problem in problems)
    assert any("unsaved.json" in problem["detail"] for problem in problems)
    for problem in problems:
        run_repair(project, problem)
    assert project.apply_plan(plan)["processing_state"] == "applied"


@pytest.mark.parametrize(
    "command",
    [
        "echo text > s.txt; chmod 000 s.txt",
        "mkdir locked; echo text > locked/s.txt; chmod 000 locked",
        "echo text > s.txt; chmod 000 app.py; chmod 555 .",
    ],
)
def test_command_removes_permissions_leaves_the_slot_usable(project, command):
    plan = project.run_plan(
        run_command("true"),
        run_command(command),
        write_file("later.txt", "later\n") if "555" not in command else run_command("true"),
    )
    assert any(path.endswith("s.txt") for path in project.list_files(plan["branch"]))
    project.run_plan(EDIT, check="test -w app.py && test -w . && ! test -e locked", args=["--apply"])
    assert project.read_file("app.py") == "VALUE = 1\n"
    project.run_json("gc")


def test_command_makes_a_file_read_only_does_not_reach_the_next_plan(project):
    project.run_plan(run_command("sleep 1; chmod 444 README.md; git status"), EDIT)
    project.run_plan(run_command("stat -c %A README.md"), EDIT)
    assert project.list_tool_results()[1].startswith("-rw")


def test_doctor_head_commit_truncated_advises_no_change_to_a_plan(project):
    project.run_plan(EDIT)
    truncate_file(get_object_path(project, project.commit_files({"later.txt": "later\n"})))
    problems = list_problems(project)
    assert problems
    assert not any("update-ref" in problem["fix"] for problem in problems)


def test_private_refs_truncated_leave_git_working_after_the_repair(project):
    project.write_files({".git/refs/cleveragents/pins/dead/pin": "", ".git/cleveragents/pins/dead": ""})
    project.write_files({".git/refs/cleveragents/rescue/PLAN/step": ""})
    project.run_json("plan", "list")
    [problem] = list_problems(project)
    run_repair(project, problem)
    project.run_fsck()


def test_chat_after_a_killed_command_keeps_its_changes_in_the_repo(project, home):
    project.server.queue_turns(submit_strategy(), run_command("echo kept > kept.txt; sleep 60"))
    with project.start_cli("run", "Add a file"):
        wait_until(lambda: list(home.glob(".local/state/cleveragents/repos/*/pool/0/tree/kept.txt")))
    project.server.queue_turns(build_reply("Hello"))
    project.run_json("session", "tell", project.run_json("session", "create")["id"], "Hello")
    project.run_fsck()
    project.server.queue_turns(report_done(), report_done())
    project.run_json("plan", "execute", "--apply")
    assert project.read_file("kept.txt") == "kept\n"
