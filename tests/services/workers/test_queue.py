"""The remote as a queue: leases, workers and batches."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support import require_programs
from support.cli_driver import Project, edit_file, report_done, submit_strategy, wait_until
from support.model_server import stall_response

from cleveragents.core import yaml_files

NOTE_JOB = {
    ".cleveragents/actions/note.yaml": "name: note\ndescription: Note it\ndefinition_of_done: Noted\n"
    "execution_actor: noter\narguments: [{name: n, type: integer, required: true}]\n",
    ".cleveragents/actors/noter.yaml": "name: noter\ntype: tool\n"
    "steps: [{tool: write_file, args: {path: 'note{{ n }}.txt', content: 'Note {{ n }}'}}]\n",
}


@pytest.fixture
def remote(project, tmp_path):
    project.run_git("init", "--quiet", "--bare", path := tmp_path / "remote.git")
    project.run_git("config", "core.logAllRefUpdates", "always", cwd=path)
    project.commit_files(NOTE_JOB)
    project.run_git("remote", "add", "origin", path)
    project.run_git("push", "--quiet", "--set-upstream", "origin", "main")
    return path


def clone_remote(project, remote, name):
    project.run_git("clone", "--quiet", remote, path := remote.with_name(name))
    return Project(path, project.server)


def write_inputs(tmp_path, count):
    (path := tmp_path / "inputs.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(count)))
    return path


def read_lease_refs(project, remote):
    return project.run_git("for-each-ref", "refs/cleveragents/leases", cwd=remote)


def assert_each_plan_ran_once(project, remote, plans):
    for index, plan in enumerate(plans):
        # One reflog entry queues the plan, and the other pushes its result.
        assert len(project.run_git("reflog", plan["branch"], cwd=remote).splitlines()) == 2
        assert (
            project.run_git("log", "--format=%s", plan["branch"], "--", "note*", cwd=remote) == f"Add note{index}.txt"
        )
    project.run_git("fetch", "--quiet")
    assert [plan["processing_state"] for plan in project.run_json("plan", "list")] == ["complete"] * len(plans)
    assert not read_lease_refs(project, remote)


def test_queue_with_one_of_four_workers_killed_runs_each_plan_once(project, remote, tmp_path):
    plans = project.run_json("plan", "use", "note", "--each", write_inputs(tmp_path, 100), "--queue", "--publish")
    null_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    killed_worker = clone_remote(project, remote, "doomed").start_cli(
        "worker", "--once", "--lease", "10s", stdout=subprocess.DEVNULL
    )
    other_workers = [
        clone_remote(project, remote, f"w{n}").start_cli("worker", "--once", "--lease", "10s", **null_streams)
        for n in range(3)
    ]
    with killed_worker:
        claim_lines = (line for line in killed_worker.stderr if line.startswith(b"Claimed plan"))
        assert next(claim_lines)
        assert next(claim_lines)
        killed_worker.kill()
    assert [worker.wait(timeout=900) for worker in other_workers] == [0, 0, 0]
    assert_each_plan_ran_once(project, remote, plans)
    assert project.run_json("plan", "apply", plans[0]["id"])["processing_state"] == "applied"


def test_worker_with_lost_lease_cannot_overwrite_its_successor(project, remote, model):
    plan = project.run_json("run", "Set the value", "--check", "true", "--queue", "--publish")
    model.queue_turns(
        submit_strategy(),
        edit_file("app.py", "0", "'first'"),
        stall_response(),
        submit_strategy(),
        edit_file("app.py", "0", "'second'"),
        report_done(),
    )
    with clone_remote(project, remote, "first").start_cli("worker", "--once", "--lease", "3s") as first:
        wait_until(lambda: len(model.requests) == 3)
        first.send_signal(signal.SIGSTOP)
        try:
            assert (
                clone_remote(project, remote, "second").run_json("worker", "--once", "--lease", "3s")[0]["outcome"]
                == "complete"
            )
        finally:
            first.send_signal(signal.SIGCONT)
        assert b"lost its lease" in first.communicate(timeout=60)[0]
    assert project.run_git("show", f"{plan['branch']}:app.py", cwd=remote) == "VALUE = 'second'"


def test_worker_with_untrusted_definition_runs_only_after_trust(project, remote):
    project.commit_files(
        {".cleveragents/actors/noter.yaml": "name: noter\ntype: external\nnetwork: true\ncommand: touch a\n"}
    )
    project.run_git("push", "--quiet")
    project.run_cli("trust", "--yes")
    project.run_cli("plan", "use", "note", "--arg", "n=1", "--queue", "--publish")
    worker = clone_remote(project, remote, "worker")
    assert "not trusted" in worker.run_json("worker", "--once")[0]["outcome"]
    assert not read_lease_refs(project, remote)
    worker.run_cli("trust", "--yes")
    assert worker.run_json("worker", "--once")[0]["outcome"] == "complete"


@pytest.mark.parametrize("obstacle", ["credential", "remote"])
def test_worker_with_unpushable_result_releases_plan_and_continues(project, remote, tmp_path, obstacle):
    failing_plan, passing_plan = project.run_json(
        "plan", "use", "note", "--each", write_inputs(tmp_path, 2), "--queue", "--publish"
    )
    if obstacle == "credential":
        worktree_path = project.run_json("plan", "path", failing_plan["id"])["path"]
        project.commit_files({"key.txt": "ghp_" + "aB3dE6gH9jK2" * 3}, root=worktree_path)
    else:
        (hook := remote / "hooks/update").write_text(f'#!/bin/sh\n[ "$1" != refs/heads/{failing_plan["branch"]} ]\n')
        hook.chmod(0o755)
    before = project.run_git("rev-parse", failing_plan["branch"], cwd=remote)
    result = project.run_cli("worker", "--once", "--format", "json")
    outcomes = {f"cleveragents/{item['name']}": item["outcome"] for item in result.json}
    assert outcomes[passing_plan["branch"]] == "complete"
    assert outcomes[failing_plan["branch"]].startswith("left queued")
    assert "left queued" in result.stderr  # Reported immediately, because a worker may never exit.
    assert project.run_git("rev-parse", failing_plan["branch"], cwd=remote) == before
    assert not read_lease_refs(project, remote)


@pytest.mark.parametrize("target", ["main", "topic"])
def test_worker_with_outdated_clone_reverts_nothing(project, remote, target):
    worker = clone_remote(project, remote, "worker")
    project.run_git("switch", "--quiet", "--force-create", target)
    project.commit_files({"newer.txt": "Made after the clone\n"})
    project.run_git("push", "--quiet", "origin", target)
    plan = project.run_json("plan", "use", "note", "--arg", "n=1", "--queue", "--publish")
    assert worker.run_json("worker", "--once", "--publish")[0]["outcome"] == "complete"
    changed_paths = project.run_git("diff", "--name-only", target, plan["branch"], cwd=remote)
    assert changed_paths.split() == [plan["file"], "note1.txt"]


def test_batch_reruns_only_failures_and_supports_other_repos(project, remote, tmp_path):
    other = clone_remote(project, remote, "other")
    (path := tmp_path / "inputs.jsonl").write_bytes(
        b'\xef\xbb\xbf{"n": 0}\r\n\r\n{"n": 1}\r\n{"n": 2, "repo": "other"}\r\n'
    )
    batch_arguments = ("plan", "use", "note", "--each", path)
    plans = project.run_json(*batch_arguments, "--check", "test ! -e note1.txt", exit_code=1)
    assert [(plan["line"], plan["processing_state"]) for plan in plans] == [
        (1, "complete"),
        (3, "constrained"),
        (4, "complete"),
    ]
    assert [plan["id"] for plan in other.run_json("plan", "list")] == [plans[2]["id"]]

    rerun = project.run_cli(*batch_arguments, "--check", "true", "--format", "json")
    assert [plan["id"] for plan in rerun.json] == [plan["id"] for plan in plans]
    assert "[1/1] line 3" in rerun.stderr
    path.write_text('{"n": 7}\n{"n": "many"}\n')
    assert "inputs.jsonl:2" in project.run_cli(*batch_arguments, exit_code=2).stderr
    assert len(project.run_json("plan", "list")) == 2


def test_dask_batch_with_killed_worker_runs_each_plan_once(project, remote, tmp_path):
    dask, scheduler_file = Path(sys.executable).with_name("dask"), tmp_path / "scheduler.json"
    dask_options = [
        "--host",
        "127.0.0.1",
        "--scheduler-file",
        scheduler_file,
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    with ExitStack() as stack:

        def kill_process_group(process):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        def start_dask(*args):
            process = subprocess.Popen([dask, *args, *dask_options], stderr=subprocess.DEVNULL, start_new_session=True)
            stack.callback(kill_process_group, process)
            return process

        start_dask("scheduler", "--port", "0")
        scheduler_json = wait_until(
            lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}") and scheduler_file.read_text()
        )
        address = json.loads(scheduler_json)["address"]
        workers = [start_dask("worker", "--nthreads", "1", "--no-nanny") for _ in range(3)]
        with project.start_cli(
            "--format", "json", "plan", "use", "note", "--each", write_inputs(tmp_path, 100), "--scheduler", address
        ) as batch:
            assert next(line for line in batch.stderr if line.startswith(b"[5/100]"))
            kill_process_group(workers[0])
            plans = json.loads(batch.communicate(timeout=1200)[0])
    assert batch.returncode == 0
    assert_each_plan_ran_once(project, remote, plans)


@pytest.mark.parametrize("forge", ["github", "gitea", "gitlab"])
def test_init_ci_writes_a_worker_workflow(project, forge):
    path = Path(project.run_json("init", "--ci", forge)["workflow"])
    assert "cleveragents worker --once" in str(yaml_files.parse_yaml(path.read_text(), "workflow"))
    if forge != "gitlab":
        require_programs("actionlint")
        subprocess.run(["actionlint", path], cwd=project.root, check=True)
