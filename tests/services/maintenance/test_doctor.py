"""`doctor` reports a fix for each problem."""

import os
import shutil

from support.cli_driver import edit_file, submit_strategy, wait_until
from support.fixtures import forked_project  # noqa: F401
from support.model_server import stall_response


def get_problem_text(project, **options):
    findings = project.run_json("doctor", **options)["findings"]
    assert all(item["fix"] for item in findings if item["status"] != "ok")
    return "\n".join(f"{item['name']}: {item['detail']} {item['fix']}" for item in findings if item["status"] != "ok")


def test_doctor_without_problems_reports_ok(project):
    report = project.run_json("doctor")
    assert report["ok"]
    assert {"git", "sandbox", "keys", "hooks", "state"} <= {item["name"] for item in report["findings"]}


def test_doctor_reports_missing_repo_key_and_git(project, tmp_path):
    problem_text = get_problem_text(
        project, cwd=tmp_path, env={"OPENAI_API_KEY": None, "OPENAI_BASE_URL": None}, exit_code=1
    )
    assert "git init" in problem_text
    assert "OPENAI_API_KEY" in problem_text
    assert "Install git" in get_problem_text(project, env={"PATH": tmp_path}, exit_code=1)


def test_doctor_reports_outdated_git(project, tmp_path):
    project.write_script(
        tmp_path / "git", f'case "$*" in *version) echo git version 2.30.1;; *) exec {shutil.which("git")} "$@";; esac'
    )
    assert "2.30.1 is too old" in get_problem_text(
        project, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, exit_code=1
    )


def test_doctor_reports_stale_state_and_non_executable_hook(project, model):
    corrupt_plan = project.run_plan(edit_file("app.py", "0", "1"))
    shutil.rmtree(project.open_worktree(corrupt_plan).root)
    project.get_journal_path(corrupt_plan).write_text("junk\n")
    model.queue_turns(submit_strategy(), stall_response())
    request_count = len(model.requests)
    with project.start_cli("run", "Be killed"):
        wait_until(lambda: len(model.requests) == request_count + 2)
    project.write_files({".git/index.lock": "", ".git/hooks/pre-commit": "#!/bin/sh\n"})
    problem_text = get_problem_text(project, exit_code=1)
    for expected_fix in (
        "cleveragents plan execute",
        "cleveragents gc",
        "Move that file away",
        "index.lock",
        "chmod +x",
    ):
        assert expected_fix in problem_text
