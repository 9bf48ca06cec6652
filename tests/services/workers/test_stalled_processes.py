"""Subprocesses that never finish: git on a stalled remote, `gh`, and the plans of a batch."""

import os
import signal
import socket
from contextlib import contextmanager

import psutil
import pytest
from support.cli_driver import edit_file, report_done, submit_strategy, wait_until
from support.definitions import write_definition
from support.model_server import stall_response

EDIT = edit_file("app.py", "0", "1")


@pytest.fixture
def server():
    """A loopback socket that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        yield listener


def redirect_remote(project, server, key):
    project.run_git("config", f"remote.origin.{key}", f"http://127.0.0.1:{server.getsockname()[1]}/team/app.git")
    project.run_cli("config", "set", "forge.kind", "none")


def wait_for_disconnect(connection):
    """Read until the peer closes the connection, which git's transport helper does only by exiting."""
    connection.settimeout(30)
    while connection.recv(65536):
        pass


@contextmanager
def start_command(project, *arguments, **options):
    with project.start_cli(*arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def list_processes(project):
    """Return the live processes whose working directory is the test's repo."""
    processes = psutil.process_iter(["cwd", "cmdline"])
    return [process for process in processes if process.info["cwd"] == str(project.root)]


@pytest.mark.parametrize("key", ["url", "pushurl"])
@pytest.mark.parametrize("command", [["plan", "publish"], ["plan", "cancel"], ["worker", "--once"]], ids=" ".join)
def test_interrupt_stalled_remote_terminates_git(project, remote, server, command, key):
    project.run_cli("run", "Set the value", "--queue", *([] if "publish" in command else ["--publish"]))
    redirect_remote(project, server, key)
    with start_command(project, *command) as process, server.accept()[0] as connection:
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        wait_for_disconnect(connection)
    wait_until(lambda: not list_processes(project), timeout_seconds=5)


@pytest.mark.parametrize("key", ["url", "pushurl"])
def test_max_time_stalled_remote_terminates_git(project, remote, server, key):
    project.run_plan(EDIT, check="true")
    redirect_remote(project, server, key)
    arguments = ("plan", "execute", "--publish", "--max-time", "3s")
    with start_command(project, *arguments) as process, server.accept()[0] as connection:
        assert b"plan.max_time" in process.communicate(timeout=30)[1]
        wait_for_disconnect(connection)
    wait_until(lambda: not list_processes(project), timeout_seconds=5)


def test_publish_stalled_gh_times_out(project, remote, server, tmp_path):
    url = f"http://127.0.0.1:{server.getsockname()[1]}/team/app.git"
    project.run_git("config", f"url.{remote}.insteadOf", url)
    project.run_git("config", "remote.origin.url", url)
    (gh := tmp_path / "gh").write_text("#!/bin/sh\nsleep 100\n")
    gh.chmod(0o755)
    project.run_plan(EDIT, check="true")
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CLEVERAGENTS_FORGE_KIND": "github"}
    assert "`gh auth token" in project.run_cli("plan", "publish", env=environment, exit_code=1).stderr


@pytest.fixture
def batch_arguments(project, model, tmp_path):
    write_definition(project, "action", "edit", description="Set the value")
    (path := tmp_path / "inputs.jsonl").write_text("{}\n")
    model.queue_turns(submit_strategy(), stall_response(), report_done())
    return ["--format", "json", "plan", "use", "edit", "--each", path]


def test_terminate_batch_pauses_its_plans(project, model, batch_arguments):
    with start_command(project, *batch_arguments) as process:
        wait_until(lambda: len(model.requests) == 2)
        process.terminate()
        assert process.wait(30) == 130
    wait_until(lambda: not list_processes(project), timeout_seconds=5)
    assert project.run_json("plan", "status")["processing_state"] == "paused"


def test_batch_frozen_child_is_killed_after_its_timeout(project, model, batch_arguments):
    environment = {"CLEVERAGENTS_PLAN_CHECK_TIMEOUT": "1s"}
    with start_command(project, *batch_arguments, "--jobs", 1, "--max-time", "5s", env=environment) as process:
        children = wait_until(
            lambda: [child for child in list_processes(project) if "execute" in child.info["cmdline"]]
        )
        children[0].suspend()
        assert b"was stopped after 16 s" in process.communicate(timeout=90)[0]
    wait_until(lambda: not list_processes(project), timeout_seconds=5)
