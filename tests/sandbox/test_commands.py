import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import pytest
from support import sample_projects

from cleveragents.core import files
from cleveragents.core.errors import Error
from cleveragents.sandbox.runner import Sandbox, choose_backend, probe_backend

# Locks a file until it exits. Unlike a PID, the lock is observable from outside a PID namespace.
LOCK_SCRIPT = """\
import fcntl, os, sys, time
if "detach" in sys.argv:
    if os.fork():
        sys.exit()
    os.setsid()
fcntl.flock(lock_file := open("lock", "w"), fcntl.LOCK_EX)
open("ready", "w").close()
time.sleep(600)
"""
WAIT_UNTIL_READY = "until [ -e ready ]; do sleep 0.01; done"


def is_locked(plan):
    with (plan.worktree / "lock").open() as lock_file, contextlib.suppress(BlockingIOError):
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("the condition was not met within 60 seconds")


@pytest.fixture
def locking_plan(plan_factory, repo):
    return plan_factory(sample_projects.commit_files(repo, {"holder.py": LOCK_SCRIPT}))


def test_run_command_returns_exit_code_stdout_and_stderr(plan):
    result = plan.run_command("cat page; echo oops >&2; [[ -n $BASH ]] && exit 7", cwd="docs")
    assert (result.exit_code, result.output) == (7, "text\noops\n")
    assert (result.timed_out, result.denial) == (False, None)
    assert plan.run_command("kill -9 $$").exit_code == 137
    assert plan.get_output("yes | head -1") == "y"
    assert plan.get_output(r"printf 'caf\xe9 é'") == "caf\ufffd é"


@pytest.mark.parametrize("command", ["echo \0", "#" * 3_000_000], ids=["nul", "huge"])
def test_run_command_when_exec_fails_reports_error(plan, command):
    assert "could not start" in plan.run_command(command).output
    assert plan.get_output("echo next") == "next"


@pytest.mark.parametrize("cwd", ["missing", "..", "/", "README"])
def test_run_command_with_invalid_cwd_raises_error(plan, cwd):
    with pytest.raises(Error, match="not a directory"):
        plan.run_command("true", cwd=cwd)


@pytest.mark.parametrize("child_command", ["python3 holder.py &", 'env -i "$(command -v python3)" holder.py detach;'])
def test_run_command_when_shell_exits_kills_descendants(locking_plan, child_command):
    if "detach" in child_command and sys.platform != "linux":
        pytest.skip("only Linux lets a process adopt orphans")
    assert locking_plan.get_output(f"{child_command} {WAIT_UNTIL_READY}; echo done") == "done"
    assert not is_locked(locking_plan)


def test_run_command_on_timeout_returns_partial_output(plan):
    result = plan.run_command("trap '' TERM; echo started; sleep 600", timeout=2)
    assert (result.timed_out, result.exit_code, result.output) == (True, 124, "started\n")


def test_run_command_when_signal_handler_raises_kills_command(locking_plan):
    class SignalError(BaseException):
        pass

    def raise_signal_error(*_):
        raise SignalError

    def send_signal():
        wait_until((locking_plan.worktree / "ready").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGUSR1, raise_signal_error)
    threading.Thread(target=send_signal).start()
    try:
        with pytest.raises(SignalError):
            locking_plan.run_command("python3 holder.py")
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert not is_locked(locking_plan)
    assert locking_plan.get_output("echo next") == "next"


def test_run_command_when_parent_is_killed_kills_descendants(locking_plan, backend):
    script = (
        "import sys; from pathlib import Path; from cleveragents.sandbox.runner import Sandbox, SandboxLayout\n"
        "sandbox = Sandbox(sys.argv[1], SandboxLayout(*map(Path, sys.argv[2:]))); sandbox.provision_worktree(list)\n"
        "sandbox.run_command('python3 holder.py & sleep 600', timeout=600)"
    )
    with subprocess.Popen([sys.executable, "-c", script, backend, *vars(locking_plan.layout).values()]) as parent:
        wait_until((locking_plan.worktree / "ready").exists)
        assert is_locked(locking_plan)
        parent.kill()
    wait_until(lambda: not is_locked(locking_plan))


def test_run_command_has_no_terminal_stdin_pager_or_editor(plan):
    assert (
        plan.get_output("cat; read -r line || echo no input; [ -t 1 ] || echo no terminal") == "no input\nno terminal"
    )
    assert plan.run_command("echo hello > /dev/tty").exit_code != 0
    assert "Start" in plan.get_output("git --paginate log")
    assert plan.get_output('cd "$TMPDIR"; git init -q; git commit -q --allow-empty || git commit -qm x --allow-empty')


@pytest.mark.parametrize(
    "output_command", ["seq 2000000", "head -c 10000000 /dev/zero | tr '\\0' x", "yes '' | head -3000"]
)
def test_run_command_with_long_output_keeps_head_and_tail(plan, output_command):
    tracemalloc.start()
    output = plan.get_output(f"echo first; {output_command}; echo last")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert output.startswith("first\n")
    assert output.endswith("last")
    assert "bytes are omitted here" in output
    assert len(output.encode()) <= 50 * 1024
    assert output.count("\n") <= 2000
    assert peak_bytes < 2_000_000


def test_run_command_with_output_at_limit_does_not_truncate(plan):
    assert plan.get_output("seq 2000").split() == [str(number) for number in range(1, 2001)]


def test_run_command_environment_has_settings_but_no_secrets(plan_factory, repo, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "DATABASE_URL", "SSH_AUTH_SOCK", "UV_INDEX_CORP_PASSWORD", "GIT_NAMESPACE"):
        monkeypatch.setenv(name, "planted")
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:planted@index.invalid/simple")
    monkeypatch.setenv("CHOSEN_TOKEN", "wanted")
    variables = (
        plan_factory(repo, pass_env=["CHOSEN_TOKEN", "UNSET"]).get_output("env", env={"PAGER": "mine"}).splitlines()
    )
    assert not [line for line in variables if "planted" in line]
    assert {"PIP_INDEX_URL=https://index.invalid/simple", "CHOSEN_TOKEN=wanted", "PAGER=mine"} <= set(variables)


def test_python_import_after_edit_uses_no_stale_bytecode(plan):
    print_command = "python3 -c 'import module; print(module.x)'"
    assert plan.get_output(f"echo x=1 > module.py; {print_command}; echo x=2 > module.py; {print_command}") == "1\n2"
    assert not (plan.worktree / "__pycache__").exists()


def test_git_status_and_diff_show_worktree_changes(plan):
    assert plan.get_output("echo more >> README; git status --short") == "M README"
    assert "+more" in plan.get_output("git diff")


def test_git_show_in_linked_worktree_of_shared_clone_succeeds(plan_factory, repo, tmp_path):
    sample_projects.run_program(tmp_path, "git", "clone", "-q", "--shared", repo, "clone")
    sample_projects.run_program(tmp_path / "clone", "git", "worktree", "add", "-q", "../linked")
    assert plan_factory(tmp_path / "linked").get_output("git show HEAD:README") == "hello"


def test_run_command_after_git_file_is_deleted_restores_it(plan):
    plan.run_command("rm -f .git; mkdir -p .git/hooks")
    assert plan.get_output("git log --format=%s") == "Start"


def test_scratch_directories_are_cleared_only_between_plans(plan_factory, repo):
    first_plan = plan_factory(repo)
    first_plan.get_output('cd "$TMPDIR"; mkdir -p locked/in; chmod 0 locked; echo kept > note; touch ~/note')
    first_plan.provision_dependencies()
    assert first_plan.get_output('cat "$TMPDIR/note"') == "kept"
    second_plan = plan_factory(repo, slot=first_plan.layout.slot)
    assert (
        second_plan.get_output('for path in "$TMPDIR"/{note,locked} ~/note; do [ ! -e "$path" ] || echo "$path"; done')
        == ""
    )
    wait_until(lambda: not os.listdir(second_plan.layout.trash))


def test_probe_backend_without_confinement_reports_failure(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("bubblewrap needs Linux")
    bin_directory = sample_projects.write_files(
        tmp_path, {"bwrap": '#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done; shift; exec "$@"'}
    )
    (bin_directory / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{bin_directory}:{os.environ['PATH']}")
    assert probe_backend("bubblewrap") == "a write outside the sandbox succeeded"
    assert choose_backend() == (None if probe_backend("landlock") else "landlock")


def test_sandbox_with_unknown_backend_raises_error():
    assert probe_backend("jail") == "there is no sandbox called jail"
    with pytest.raises(Error, match="no sandbox called jail"):
        Sandbox("jail", files.get_state_dir())
