"""A git process that hangs can be interrupted, and does not outlive its plan."""

import signal
from contextlib import suppress

import psutil
import pytest
from support.cli_driver import Project, edit_file, submit_strategy, wait_until
from support.model_server import call_tool

from cleveragents.git import supervision
from cleveragents.git.process import Git


@pytest.fixture
def project(project):
    """A project that runs each command in a subprocess, so that tests can send it signals."""
    return Project(project.root, project.server)


def find_processes(argument):
    processes = []
    for process in psutil.Process(1).children(recursive=True):
        with suppress(psutil.Error):
            if argument in process.cmdline():
                processes.append(process)
    return processes


@pytest.fixture
def slow_pattern(project, tmp_path):
    """A regex that backtracks for minutes. It is unique to the test, so it identifies the git process."""
    project.commit_files({"words.txt": f"{'a' * 21}!\n" * 20_000})
    pattern = rf"^(\w+\s?)*$(?#{tmp_path.name})"
    project.server.queue_turns(submit_strategy(), call_tool("search_files", pattern=pattern))
    return pattern


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_search_backtracking_ends_with_the_run(project, slow_pattern, signal_number, exit_code):
    with project.start_cli("run", "Search") as process:
        wait_until(lambda: find_processes(slow_pattern))
        process.send_signal(signal_number)
        process.communicate(timeout=25)
    assert process.returncode == exit_code
    wait_until(lambda: not find_processes(slow_pattern), timeout_seconds=20)


def test_search_backtracking_ends_at_max_time(project, slow_pattern):
    assert project.run_json("run", "Search", "--max-time", "5s", exit_code=3)["error"]["code"] == "bound_reached"
    assert find_processes(slow_pattern) == []


def test_git_command_past_its_timeout_is_terminated(project, slow_pattern, monkeypatch):
    monkeypatch.setitem(supervision.ABORTABLE_TIMEOUT_SECONDS, "grep", 1)
    with pytest.raises(Exception, match="git grep did not finish in 1 s"):
        list(Git(project.root).stream_output("grep", "--perl-regexp", slow_pattern))
    assert find_processes(slow_pattern) == []


def test_git_command_slow_to_read_gets_all_of_its_input(project):
    git = Git(project.root).with_settings("alias.count=!sleep 0.5; wc -c")
    assert git("count", input=bytes(2**20)).strip() == str(2**20)


def test_apply_stalled_filter_ends_at_second_interrupt(project, tmp_path):
    project.commit_files({".gitattributes": "app.py filter=stall\n"})
    project.run_plan(edit_file("app.py", "0", "1"))
    stall_command = f"if ! test -e {tmp_path}/started; then touch {tmp_path}/started; sleep 600; fi; cat"
    project.run_git("config", "filter.stall.smudge", stall_command)
    before = project.snapshot_checkout()
    with project.start_cli("plan", "apply") as process:
        wait_until((tmp_path / "started").exists)
        wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    project.run_json("plan", "list")
    assert project.snapshot_checkout() == before
