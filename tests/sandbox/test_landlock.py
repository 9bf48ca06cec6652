"""The Landlock backend under older ABIs, and where its seccomp supervisor is restricted."""

import errno
import os
import socket
import subprocess
import sys

import pytest
from support import sample_projects

from cleveragents.sandbox.backends import denials, landlock, seccomp
from cleveragents.sandbox.backends.access import SYSTEM_PATHS, AccessPolicy
from cleveragents.sandbox.backends.launch import build_landlock_filter, launch_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

UBUNTU_24_04_ABI = 4
IMPORTS = "import os, socket; from cleveragents.sandbox.backends import landlock, launch, seccomp\n"
PRINT_PROBE_RESULT = "from cleveragents.sandbox.runner import probe_backend; print(probe_backend('landlock'))"
START_PROCESS_POOL = "from concurrent.futures import ProcessPoolExecutor; ProcessPoolExecutor(1).submit(int).result()"


@pytest.fixture(autouse=True)
def _require_landlock():
    sample_projects.require_backend("landlock")


def run_python(code):
    return subprocess.run([sys.executable, "-c", IMPORTS + code], capture_output=True, text=True)


def run_with_filter(code, *, abi, network):
    return run_python(f"seccomp.enforce_filter({build_landlock_filter(abi, network=network)!r})\n{code}")


def run_confined(directory, command):
    environment = {"PATH": os.environ["PATH"]}
    return launch_command(
        "landlock", AccessPolicy([*SYSTEM_PATHS], [directory], directory), command, directory, environment, 60
    )


@pytest.mark.parametrize("network", [False, True])
def test_process_pool_below_abi_9_reports_unix_socket_and_bubblewrap(network):
    output = run_with_filter(START_PROCESS_POOL, abi=UBUNTU_24_04_ABI, network=network).stderr
    assert "[Errno 97]" in output
    hint = denials.describe_landlock_socket_denial(output, abi=UBUNTU_24_04_ABI, network=network)
    assert "refused a Unix socket" in hint
    assert "Install bubblewrap" in hint
    assert "--network" not in hint


def test_socket_denial_below_abi_9_explains_network_option():
    output = run_with_filter("socket.socket()", abi=UBUNTU_24_04_ABI, network=False).stderr
    hint = denials.describe_landlock_socket_denial(output, abi=UBUNTU_24_04_ABI, network=False)
    assert "Install bubblewrap" in hint
    assert "`--network` allows TCP and UDP sockets, but not Unix sockets" in hint


@pytest.mark.parametrize(("network", "expected"), [(False, "Pass `--network`"), (True, "not Unix, IPv4, IPv6")])
def test_socket_denial_at_abi_9_does_not_report_unix_socket(network, expected):
    output = "app.sock is ready\nOSError: [Errno 97] Address family not supported by protocol"
    assert expected in denials.describe_landlock_socket_denial(output, abi=9, network=network)


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize("abi", [landlock.MIN_TRUNCATE_ABI, landlock.MIN_UNIX_SOCKET_ABI - 1])
def test_connect_to_unix_socket_below_abi_9_is_denied(tmp_path_factory, abi, network):
    address = str(tmp_path_factory.mktemp("s") / "s")
    connect = f"socket.socket(socket.AF_UNIX).connect({address!r})"
    with socket.create_server(address, family=socket.AF_UNIX):
        assert run_python(connect).returncode == 0
        assert "[Errno 97]" in run_with_filter(connect, abi=abi, network=network).stderr


def test_filter_at_abi_9_allows_unix_socket():
    assert run_with_filter("socket.socket(socket.AF_UNIX)", abi=9, network=False).returncode == 0


def test_chmod_without_supervisor_fails(tmp_path):
    output = run_with_filter(f"os.chmod('{tmp_path}', 0o700)", abi=9, network=False).stderr
    assert f"[Errno {errno.ENOSYS}]" in output


def test_new_listener_without_supervisor_is_rejected():
    program = seccomp.build_filter(allow_inet=False, allow_unix=False)
    output = run_with_filter(f"seccomp.install_with_listener({program!r})", abi=9, network=False).stderr
    assert f"[Errno {errno.EBUSY}]" in output


def test_new_filter_without_listener_is_accepted():
    program = seccomp.build_filter(allow_inet=False, allow_unix=False)
    assert run_with_filter(f"seccomp.enforce_filter({program!r})", abi=9, network=False).returncode == 0


def test_probe_under_existing_listener_reports_cause():
    program = seccomp.build_filter(allow_inet=True, allow_unix=True)
    output = run_python(f"seccomp.install_with_listener({program!r})\n{PRINT_PROBE_RESULT}").stdout
    assert "needs a seccomp listener, and this process already has one" in output


def test_probe_when_process_memory_is_unreadable_reports_cause():
    """An outer Landlock ruleset denies opening /proc/PID/mem, as Yama's ptrace_scope 2 and 3 do."""
    grants = [(f"/{name}", landlock.READ_FILE) for name in os.listdir("/") if name != "proc"]
    output = run_python(f"landlock.enforce_rules({(landlock.READ_FILE, 0, grants)!r})\n{PRINT_PROBE_RESULT}").stdout
    assert "kernel.yama.ptrace_scope" in output


def test_supervisor_after_many_commands_leaks_no_fd(tmp_path):
    command = "ln -sfn . link; chmod 700 link/ missing 2>/dev/null; echo $PPID"
    _, reaper_pid = run_confined(tmp_path, command)
    expected_fds = os.listdir(f"/proc/{int(reaper_pid)}/fd")
    for _ in range(5):
        assert run_confined(tmp_path, command) == (0, reaper_pid)
    assert os.listdir(f"/proc/{int(reaper_pid)}/fd") == expected_fds


def test_reaper_after_supervised_command_retains_capabilities(tmp_path):
    command = "grep CapEff /proc/$PPID/status"
    run_confined(tmp_path, "chmod 700 .")
    assert run_confined(tmp_path, command)[1] == sample_projects.run_program(tmp_path, "sh", "-c", command)
