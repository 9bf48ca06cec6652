"""Git hooks that start plans, tested with real git commands and the installed hook scripts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import require_programs
from support.cli_driver import report_done, submit_strategy, wait_until
from support.fixtures import subprocess_project  # noqa: F401

from cleveragents.core import yaml_files

# A tool actor needs no model, so any number of these plans can run at once.
NOTE_JOB = {
    ".cleveragents/actions/note.yaml": """
name: note
description: Note what happened
definition_of_done: It is noted
execution_actor: noter
arguments: [{name: what}, {name: files, type: list}]
""",
    ".cleveragents/actors/noter.yaml": """
name: noter
type: tool
steps: [{tool: write_file, args: {path: noted.txt, content: "{{ what }} {{ files | join('|') }}"}}]
""",
}
GATE_JOB = {
    ".cleveragents/actions/clean.yaml": (
        "name: clean\ndefinition_of_done: Clean\nexecution_actor: idle\nvalidations: [no-bad]\n"
    ),
    ".cleveragents/actors/idle.yaml": "name: idle\ntype: tool\nsteps: [{tool: list_files}]\n",
    ".cleveragents/validations/no-bad.yaml": "name: no-bad\ncommand: '! grep BAD app.py'\n",
}


def build_trigger(event, extra_yaml="", action="note"):
    args = 'args: {what: "{{ range }}", files: "{{ files }}"}\n' if action == "note" else ""
    return {f".cleveragents/triggers/{event}.yaml": f"name: {event}\non: {event}\naction: {action}\n{args}{extra_yaml}"}


def wait_for_notices(project, count):
    """Wait until background jobs have written `count` notices, and then return the result of `plan list`."""
    directory = project.root / ".git/cleveragents/notices"
    wait_until(lambda: len(list(directory.glob("[0-9]*"))) >= count, timeout_seconds=120)
    return project.run_cli("plan", "list", "--format", "json")


def read_notes(project, plans):
    return sorted(project.read_blob(plan, "noted.txt").decode() for plan in plans)


def run_git(project, *args, env=None):
    return subprocess.run(["git", *args], cwd=project.root, capture_output=True, text=True, env=env, check=False)


def test_post_commit_starts_one_plan_and_next_command_reports_it(project, home):
    project.commit_files(NOTE_JOB | build_trigger("post-commit", "paths: [src/]\nbranches: [ma*]\n"))
    project.run_cli("hooks", "install")
    project.commit_files({"README.md": "Not in src.\n"})
    project.run_git("switch", "--quiet", "--create", "other")
    project.commit_files({"src/other.py": "Not on main.\n"})
    project.run_git("switch", "--quiet", "main")
    head = project.commit_files({"src/$(touch pwned) {{ 7 }}.py": "", "src/b.py": ""})

    result = wait_for_notices(project, 1)
    [plan] = result.json
    assert "started by local/post-commit, is complete" in result.stderr
    assert not project.run_cli("plan", "list").stderr
    assert (plan["base"], plan["target"]) == (head, "main")
    assert read_notes(project, [plan]) == [
        f"{project.run_git('rev-parse', 'HEAD^')}..{head} src/$(touch pwned) {{{{ 7 }}}}.py|src/b.py"
    ]
    assert project.run_git("status", "--porcelain") == ""

    assert project.run_json("hooks", "run", "post-commit") == {"started": []}  # The commit was already handled.
    worktree_path = project.run_json("plan", "path")["path"]
    project.commit_files({"src/by-hand.py": ""}, root=worktree_path)
    project.run_cli("plan", "apply")
    # `commit -a` uses a temporary index, and a GUI client has a minimal PATH.
    project.write_files({"src/b.py": "changed\n"})
    assert run_git(project, "commit", "-am", "Again", env={"HOME": str(home), "PATH": "/usr/bin:/bin"}).returncode == 0
    assert len(wait_for_notices(project, 1).json) == 2
    assert project.run_git("status", "--porcelain") == ""


def test_rebase_starts_one_plan(project):
    project.commit_files(
        NOTE_JOB | build_trigger("post-commit") | build_trigger("post-checkout") | build_trigger("post-rewrite")
    )
    project.run_git("switch", "--quiet", "--create", "topic")
    for number in range(50):
        project.commit_files({"count.txt": str(number)})
    project.run_git("switch", "--quiet", "main")
    onto = project.commit_files({"README.md": "Moved on.\n"})
    project.run_git("switch", "--quiet", "topic")
    project.run_cli("hooks", "install")
    project.run_git("rebase", "--quiet", "main")
    assert read_notes(project, wait_for_notices(project, 1).json) == [
        f"{onto}..{project.run_git('rev-parse', 'HEAD')} count.txt"
    ]


def configure_pre_commit(project, *events):
    """Configure the published hooks for `events`, and return a function that runs `pre-commit install`.

    The hooks run from this Python environment, because the framework needs the network to create its own.
    """
    require_programs("pre-commit")
    published_hooks = yaml_files.parse_yaml((Path(__file__).parents[3] / ".pre-commit-hooks.yaml").read_text(), "hooks")
    hooks = [
        dict(hook) | {"language": "system", "entry": f"{sys.executable} -P -m {hook['entry']}"}
        for hook in published_hooks
        if hook["stages"][0] in events
    ]
    project.commit_files({".pre-commit-config.yaml": json.dumps({"repos": [{"repo": "local", "hooks": hooks}]})})
    hook_options = [f"--hook-type={event}" for event in events]
    return lambda: subprocess.run(
        ["pre-commit", "install", *hook_options], cwd=project.root, check=True, capture_output=True
    )


@pytest.mark.parametrize("uses_framework", [False, True])
def test_rebase_with_fixups_starts_one_plan(project, uses_framework):
    project.commit_files(NOTE_JOB | build_trigger("post-commit") | build_trigger("post-rewrite"))
    install = uses_framework and configure_pre_commit(project, "post-commit", "post-rewrite")
    onto = project.run_git("rev-parse", "HEAD")
    for name in "ab":
        project.commit_files({name: "first"})
        project.run_git("commit", "--amend", "--message", f"Add {name}")
        project.write_files({name: "second"})
        project.run_git("commit", "--all", "--fixup", "HEAD")
    if install:
        install()
    else:
        project.run_cli("hooks", "install")
    project.run_git("-c", "sequence.editor=true", "rebase", "--interactive", "--autosquash", "--no-ff", onto)
    assert read_notes(project, wait_for_notices(project, 1).json) == [
        f"{onto}..{project.run_git('rev-parse', 'HEAD')} a|b"
    ]


def test_gates_in_pre_commit_framework_block_commit_and_push(project, tmp_path):
    project.run_git("init", "--quiet", "--bare", tmp_path / "remote")
    project.run_git("remote", "add", "origin", tmp_path / "remote")
    project.commit_files(
        GATE_JOB | build_trigger("pre-commit", action="clean") | build_trigger("pre-push", action="clean")
    )
    configure_pre_commit(project, "pre-commit", "pre-push")()
    assert run_git(project, "push", "origin", "main").returncode == 0
    project.write_files({"app.py": "BAD\n"})
    result = run_git(project, "commit", "-am", "Bad")
    assert result.returncode == 1
    assert "local/no-bad" in result.stdout + result.stderr
    project.run_git("commit", "--no-verify", "-am", "Bad")
    result = run_git(project, "push", "origin", "main")
    assert result.returncode == 1
    assert "local/no-bad" in result.stdout + result.stderr


def test_merge_and_switch_pass_their_commit_range(project):
    start = project.commit_files(NOTE_JOB | build_trigger("post-merge") | build_trigger("post-checkout"))
    project.run_git("switch", "--quiet", "--create", "topic")
    end = project.commit_files({"new.txt": "new\n"})
    project.run_cli("hooks", "install")
    project.run_git("checkout", "--", "app.py")  # A file checkout is not a branch switch.
    project.run_git("switch", "--quiet", "main")
    project.run_git("merge", "--quiet", "topic")
    assert read_notes(project, wait_for_notices(project, 2).json) == sorted(
        [f"{end}..{start} new.txt", f"{start}..{end} new.txt"]
    )


def test_commit_gate_checks_only_staged_content(project):
    project.commit_files(GATE_JOB | build_trigger("pre-commit", action="clean"))
    project.run_cli("hooks", "install")
    project.write_files({"app.py": "BAD\n"})
    project.run_git("add", "app.py")
    project.write_files({"app.py": "good\n"})
    before, result = project.snapshot_checkout(), run_git(project, "commit", "-m", "Staged is bad")
    assert result.returncode == 1
    assert "local/no-bad" in result.stderr
    assert "--no-verify" in result.stderr
    assert project.snapshot_checkout() == before
    assert run_git(project, "commit", "-am", "All is good").returncode == 0

    project.write_files({"app.py": "BAD\n"})
    project.commit_files({"other.txt": "Only this is staged.\n"})
    assert project.run_json("plan", "list") == []


def test_push_gate_checks_only_pushed_commits(project, tmp_path):
    project.run_git("init", "--quiet", "--bare", tmp_path / "remote")
    project.run_git("remote", "add", "origin", tmp_path / "remote")
    good_commit = project.commit_files(GATE_JOB | build_trigger("pre-push", action="clean"))
    project.commit_files({"app.py": "BAD\n"})
    project.run_cli("hooks", "install")
    project.write_files({"app.py": "good, but not committed\n"})
    assert run_git(project, "push", "origin", "main").returncode == 1
    assert run_git(project, "push", "origin", f"{good_commit}:refs/heads/main").returncode == 0


def test_publish_with_pre_push_trigger_starts_no_plan(project, tmp_path):
    project.run_git("init", "--quiet", "--bare", tmp_path / "remote")
    project.run_git("remote", "add", "origin", tmp_path / "remote")
    project.run_git("push", "--quiet", "origin", "main")
    project.commit_files(NOTE_JOB | build_trigger("pre-push", "gate: false\n"))
    project.run_cli("hooks", "install")
    project.run_cli("plan", "use", "note", "--arg", "what=x", "--arg", 'files=["a"]', "--base", "origin/main")
    project.run_cli("plan", "publish", "--branch", "topic")
    assert len(project.run_json("plan", "list")) == 1
    project.run_git("push", "--quiet", "origin", "main")
    assert len(wait_for_notices(project, 1).json) == 2


def test_invalid_trigger_fails_the_commit_only_if_it_is_a_gate(project):
    project.commit_files(build_trigger("post-commit", action="missing"))
    project.run_cli("hooks", "install")
    project.commit_files({"a.txt": "a"})
    assert "There is no action named missing" in wait_for_notices(project, 1).stderr
    project.write_files({".cleveragents/triggers/gate.yaml": "name: gate\non: pre-commit\naction: [\n"})
    assert "gate.yaml" in run_git(project, "commit", "--allow-empty", "-m", "Stopped").stderr


def test_post_hook_failure_writes_a_notice_and_exits_zero(project):
    project.commit_files(NOTE_JOB | build_trigger("post-checkout"))
    project.write_files({".git/cleveragents/triggered": "A file, where a folder belongs.\n"})
    project.run_cli("hooks", "run", "post-checkout", "HEAD^", "HEAD", "1")
    assert "post-checkout triggers could not start" in wait_for_notices(project, 1).stderr


def test_trigger_over_daily_cost_limit_leaves_plan_queued(project, model, monkeypatch):
    action_yaml = "name: think\ndescription: Think\ndefinition_of_done: Thought\n"
    project.commit_files(
        {".cleveragents/actions/think.yaml": action_yaml} | build_trigger("post-commit", action="think")
    )
    project.run_cli("hooks", "install")
    for name, value in {**model.env, "CLEVERAGENTS_PLAN_MAX_DAILY_COST": "0.000001"}.items():
        monkeypatch.setenv(name, value)
    model.queue_turns(submit_strategy(), report_done(), report_done())
    project.commit_files({"a.txt": "a"})
    assert "Cost limit reached" in wait_for_notices(project, 1).stderr
    project.commit_files({"b.txt": "b"})
    result = wait_for_notices(project, 1)
    assert "today's limit" in result.stderr
    assert len(model.requests) == 1
    assert [plan["processing_state"] for plan in result.json] == ["paused", "queued"]


def test_trigger_over_max_running_runs_plans_sequentially(project, monkeypatch):
    slow_actor = "name: noter\ntype: tool\nsteps: [{tool: run_command, args: {command: sleep 1}}]\n"
    project.commit_files(NOTE_JOB | {".cleveragents/actors/noter.yaml": slow_actor} | build_trigger("post-commit"))
    project.run_cli("hooks", "install")
    monkeypatch.setenv("CLEVERAGENTS_PLAN_MAX_RUNNING", "1")
    for name in "abc":
        project.commit_files({name: name})
    journals = [
        [json.loads(line) for line in project.get_journal_path(plan).read_text().splitlines()]
        for plan in wait_for_notices(project, 3).json
    ]
    state_changes = sorted(
        (event["time"], event["state"]) for events in journals for event in events if event["type"] == "state"
    )
    assert [state for _, state in state_changes if state != "queued"] == ["processing", "processing", "complete"] * 3


@pytest.mark.parametrize("first_line", ["#!/bin/sh -e", "#!/usr/bin/env bash"])
@pytest.mark.parametrize("hooks_path", [None, "tools/hooks"])
def test_existing_hook_runs_once_and_is_restored_by_uninstall(project, tmp_path, hooks_path, first_line):
    if hooks_path:
        project.run_git("config", "core.hooksPath", hooks_path)
    directory, log = project.root / (hooks_path or ".git/hooks"), tmp_path / "log"
    script = f'{first_line}\necho "$(basename "$0") $* $(cat)" >> {log}\nexit ${{FAIL:-0}}\n'
    for name in ("post-rewrite", "pre-commit"):
        project.write_files({name: script}, root=directory)
        (directory / name).chmod(0o755)
    before = {path.name: path.read_bytes() for path in directory.iterdir()}
    project.run_cli("hooks", "install")
    assert all(item["installed"] for item in project.run_json("hooks", "install"))

    old_commit = project.run_git("rev-parse", "HEAD")
    project.run_git("commit", "--amend", "--message", "Amended")
    assert log.read_text().splitlines() == [
        "pre-commit  ",
        f"post-rewrite amend {old_commit} {project.run_git('rev-parse', 'HEAD')}",
    ]
    assert run_git(project, "commit", "--allow-empty", "-m", "No", env={**os.environ, "FAIL": "1"}).returncode == 1
    project.run_cli(*(["hooks", "uninstall"] if hooks_path else ["uninstall"]))
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize(
    "script",
    [
        '#!/bin/bash\nif [[ "${BASH_SOURCE[0]}" == "$0" ]]; then echo Not today; exit 1; fi\n',
        '#!/bin/sh\n[ -n "$AGAIN" ] || AGAIN=1 exec bash "$0" "$@"\n[[ -n $BASH ]] && echo Not today && exit 1\n',
    ],
)
def test_existing_hook_that_reads_its_own_path_still_runs(project, script):
    project.write_files({".git/hooks/pre-commit": script})
    (project.root / ".git/hooks/pre-commit").chmod(0o755)
    project.run_cli("hooks", "install")
    result = run_git(project, "commit", "--allow-empty", "-m", "Stopped")
    assert (result.returncode, result.stderr) == (1, "Not today\n")


def test_commit_with_missing_hook_program_succeeds(project, tmp_path):
    project.commit_files(GATE_JOB | build_trigger("pre-commit", action="clean"))
    project.run_cli("hooks", "install")
    (project.root / ".git/cleveragents/program").write_text(f"{tmp_path}/gone/python\n\n")
    assert project.commit_files({"app.py": "BAD\n"})
    assert "cleveragents hooks install" in project.run_cli("doctor", exit_code=None).stdout


MANAGERS = {
    "husky": ({".husky/pre-commit": "echo ran >> $LOG\n", "package.json": "{}"}, ["husky"]),
    "lefthook": (
        {"lefthook.yml": "pre-commit:\n  commands:\n    log:\n      run: echo ran >> $LOG\n"},
        ["lefthook", "install"],
    ),
    "pre-commit": (
        {
            ".pre-commit-config.yaml": "repos:\n- repo: local\n  hooks:\n"
            "  - {id: log, name: log, language: system, entry: sh -c 'echo ran >> $LOG'}\n"
        },
        ["pre-commit", "install"],
    ),
}


@pytest.mark.parametrize("manager", MANAGERS)
def test_install_with_hook_manager_runs_both_hooks(project, tmp_path, monkeypatch, manager):
    require_programs(manager)
    config, install = MANAGERS[manager]
    monkeypatch.setenv("LOG", str(log := tmp_path / "log"))
    project.commit_files(config | GATE_JOB | build_trigger("pre-commit", action="clean"))
    for iteration in range(2):  # In the second iteration, the manager overwrites the CleverAgents script.
        subprocess.run(install, cwd=project.root, check=True, capture_output=True)
        project.run_cli("hooks", "install")
        log.write_text("")
        project.write_files({"app.py": f"BAD {iteration}\n"})
        result = run_git(project, "commit", "-am", "Stopped")
        assert result.returncode == 1
        assert "local/no-bad" in result.stderr + result.stdout
        assert log.read_text() == "ran\n"
    project.run_cli("hooks", "uninstall")
    assert run_git(project, "commit", "-am", "Through").returncode == 0
    assert log.read_text() == "ran\nran\n"
