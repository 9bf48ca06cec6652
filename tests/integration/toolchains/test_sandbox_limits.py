"""Sandbox restrictions through the CLI. Each test creates the files and servers that it tries to access."""

import os
import shlex
import socket
import struct
import sys

import pytest
from support import sample_projects
from support.cli_driver import edit_file, report_done, run_command, submit_strategy
from support.fixtures import subprocess_project  # noqa: F401

from cleveragents.sandbox.backends import landlock, seccomp

LOOPBACK_TEST_SOURCE = """\
import socket
import unittest

import app


class Serving(unittest.TestCase):
    def test_round_trip(self):
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
            self.assertEqual(app.VALUE, 1)
"""
EDIT = edit_file("app.py", "0", "1")


def test_run_denies_outside_write_credential_read_and_connection(project, backend, home, tmp_path):
    sample_projects.write_files(home, {".aws/credentials": "planted"})
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = shlex.join(["python3", "-c", f"import socket; socket.create_connection({server.getsockname()})"])
        commands = [f"echo x > {tmp_path}/escaped", f"cat {home}/.aws/credentials", connect]
        project.run_plan([*map(run_command, commands), run_command("echo x > inside; python3 -c 'print(1 + 1)'")])
        *denied_results, allowed_result = project.list_tool_results()[1:5]
        assert all("[Exit code 1]" in result for result in denied_results)
        assert allowed_result == "2\n[Exit code 0]"
        assert not (tmp_path / "escaped").exists()
        assert "planted" not in project.server.requests[-1].text
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        for command in commands:  # Control: each command succeeds outside the sandbox.
            sample_projects.run_program(tmp_path, "sh", "-c", command)


def test_check_with_loopback_server_passes_or_pauses_without_repair(project, model, backend):
    project.commit_files({"test_app.py": LOOPBACK_TEST_SOURCE})
    plan = project.run_plan(EDIT, check="python3 -m unittest", exit_code=0 if backend == "bubblewrap" else 3)
    if backend != "bubblewrap":
        assert plan["error"]["code"] == "sandbox_denied"
        assert "--network" in plan["error"]["hint"]
        plan = project.run_json("plan", "execute", "--network")
    assert (plan["processing_state"], plan["checks"][0]["passed"], len(model.requests)) == ("complete", True, 3)


@pytest.fixture
def no_backend(tmp_path, monkeypatch):
    """`Popen` options that simulate a container without user namespaces or Landlock."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    failing_script = "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1\n"
    (sample_projects.write_files(tmp_path / "programs", {"bwrap": failing_script}) / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'programs'}:{os.environ['PATH']}")
    instructions = [
        (seccomp.LOAD, 0, 0, seccomp.SYSCALL_NUMBER),
        (seccomp.IF_EQUAL, 0, 1, landlock.CREATE_RULESET),
        (seccomp.RETURN, 0, 0, seccomp.FAIL_ENOSYS),
        (seccomp.RETURN, 0, 0, seccomp.ALLOW),
    ]
    seccomp_filter = b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    return {"preexec_fn": lambda: seccomp.enforce_filter(seccomp_filter)}


def test_run_without_backend_asks_before_each_command_and_check(project, model, no_backend, tmp_path):
    model.queue_turns(
        submit_strategy(),
        run_command(f"touch {tmp_path}/denied"),
        run_command(f"touch {tmp_path}/approved"),
        EDIT,
        report_done(),
    )
    check = f"touch {tmp_path}/checked"

    def list_markers():
        return [name for name in ("denied", "approved", "checked") if (tmp_path / name).exists()]

    paused_plan = project.run_json("run", "Set the value", "--check", check, exit_code=3, **no_backend)
    assert "No sandbox works" in paused_plan["error"]["message"]
    assert "plan approve" in paused_plan["error"]["hint"]
    project.run_cli("plan", "deny", exit_code=3, **no_backend)
    assert list_markers() == []
    assert check in project.run_json("plan", "approve", exit_code=3, **no_backend)["error"]["message"]
    assert list_markers() == ["approved"]
    assert project.run_json("plan", "approve", **no_backend)["processing_state"] == "complete"
    assert list_markers() == ["approved", "checked"]


def test_run_without_backend_and_sandbox_off_needs_no_approval(project, no_backend):
    plan = project.run_plan(
        run_command("echo 'VALUE = 1' > app.py"), check="grep 1 app.py", args=["--sandbox", "off"], **no_backend
    )
    assert plan["checks"][0]["passed"] is True
    assert project.read_file("app.py") == "VALUE = 0\n"


@pytest.mark.parametrize("options", [[], ["--always"]])
def test_replay_no_backend_does_not_reuse_the_approval(project, model, no_backend, tmp_path, options):
    model.queue_turns(submit_strategy(), run_command(f"touch {tmp_path}/ran"), EDIT, report_done(), report_done())
    project.run_json("run", "Set the value", exit_code=3, **no_backend)
    project.run_json("plan", "approve", *options, **no_backend)
    (tmp_path / "ran").unlink()
    assert project.run_json("plan", "replay", exit_code=None, **no_backend)["replayed"] > 0
    assert not (tmp_path / "ran").exists()
