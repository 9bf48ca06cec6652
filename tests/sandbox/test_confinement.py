"""Sandbox confinement. Each test creates every file, server and socket that it tries to access."""

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import sample_projects

from cleveragents.core import files
from cleveragents.sandbox.backends import landlock, seatbelt, seccomp
from cleveragents.sandbox.backends.access import AccessPolicy

pytestmark = pytest.mark.usefixtures("confining_backend")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

CREDENTIAL_PATHS = (
    *(".ssh/id_ed25519", ".aws/credentials", ".netrc", ".config/gh/hosts.yml", ".cargo/credentials.toml"),
    *(".local/share/keyrings/login", ".local/share/uv/credentials/credentials.toml", ".cleveragents/config.toml"),
)


def build_python_command(code):
    return shlex.join(["python3", "-c", f"import socket; {code}"])


def test_write_outside_worktree_is_denied(plan, repo, home, tmp_path):
    layout = plan.layout
    snapshot_before = sample_projects.snapshot_directory(repo)
    for directory in (tmp_path, repo, repo / ".git/objects", home, layout.slot, layout.cache, layout.git_view):
        assert plan.run_command(f"echo x > {directory}/escaped").exit_code != 0
        assert not (directory / "escaped").exists()
    plan.run_command(f"echo x > {repo}/README; ln {repo}/README link && echo x > link; rm -rf {repo}/docs/")
    assert sample_projects.snapshot_directory(repo) == snapshot_before


def test_read_only_command_can_write_only_to_tmpdir(plan):
    assert plan.run_command("echo x > README", writable=False).exit_code != 0
    assert plan.get_output('cp README "$TMPDIR"; cat "$TMPDIR/README"', writable=False) == "hello"
    assert (plan.layout.temp / "README").exists()


@pytest.mark.parametrize("command", ["git stash", "git commit -am x", "git checkout -b x", "git config a.b c"])
def test_git_write_command_fails_without_changing_repo(plan, command):
    snapshot_before = (
        sample_projects.snapshot_directory(plan.layout.common_dir),
        sample_projects.snapshot_directory(plan.layout.git_view),
    )
    result = plan.run_command(f"echo more >> README; {command}")
    assert result.exit_code != 0
    assert (
        sample_projects.snapshot_directory(plan.layout.common_dir),
        sample_projects.snapshot_directory(plan.layout.git_view),
    ) == snapshot_before


@pytest.mark.parametrize("repo_location", ["beside home", "in home", "home itself"])
def test_sandbox_hides_secrets_and_exposes_toolchains(plan_factory, home, tmp_path, monkeypatch, repo_location):
    repo = {"beside home": tmp_path / "repo", "in home": home / "repo", "home itself": home}[repo_location]
    sample_projects.commit_files(repo, {"README": "hello", ".gitignore": ".*\n!.gitignore\n"})
    tools = {
        ".cargo/bin/one": "#!/bin/sh\ncat ~/.rustup/data",
        ".rustup/data": "1",
        ".local/share/tool/bin/two": f"#!/bin/sh\ncat {home}/.local/share/tool/lib/data",
        ".local/share/tool/lib/data": "2",
    }
    for name in tools:
        (sample_projects.write_files(home, tools) / name).chmod(0o755)
    (home / ".local/bin").mkdir()
    (home / ".local/bin/two").symlink_to(home / ".local/share/tool/bin/two")
    monkeypatch.setenv("PATH", f"{home}/.cargo/bin:{home}/.local/bin:{home}:{os.environ['PATH']}")
    secret_paths = [home / name for name in CREDENTIAL_PATHS] + [repo / ".env", repo / ".git/cleveragents/journal"]
    secret_paths += [files.get_state_dir() / "other-slot/tree/file", tmp_path / "elsewhere/file"]
    sample_projects.write_files(tmp_path, dict.fromkeys(secret_paths, "planted"))
    sample_projects.run_program(repo, "git", "config", "remote.origin.url", "https://planted@example.invalid")
    plan = plan_factory(repo)
    assert plan.get_output("one; two; git show HEAD:README") == "12hello"
    for path in [*secret_paths, repo / ".git/config"]:
        result = plan.run_command(f"cat {path}", network=True)
        assert result.exit_code != 0
        assert "planted" not in result.output


def test_readable_directory_containing_checkout_hides_checkout(plan_factory, repo, tmp_path):
    sample_projects.write_files(tmp_path, {"data/file": "shared", "repo/.env": "planted"})
    plan = plan_factory(repo, readable=[tmp_path])
    assert plan.get_output(f"cat {tmp_path}/data/file") == "shared"
    assert plan.run_command(f"cat {repo}/.env").exit_code != 0
    assert plan.run_command(f"echo x > {tmp_path}/data/file").exit_code != 0


def test_registry_config_is_copied_without_tokens(plan_factory, repo, home):
    settings = {
        ".npmrc": f"registry=https://npm.invalid/\n//npm.invalid/:_authToken=planted\ncafile={home}/ca.pem\n",
        ".config/pip/pip.conf": "[global]\n# was planted\nindex-url = https://me:planted@pip.invalid/simple\n",
        ".yarnrc.yml": 'npmRegistryServer: "https://yarn.invalid"\nnpmAuthToken: planted\n',
        "ca.pem": "certificate",
    }
    sample_projects.write_files(home, settings)
    output = plan_factory(repo).get_output(
        f"cat ~/.npmrc ~/.config/pip/pip.conf ~/.yarnrc.yml {home}/ca.pem", network=True
    )
    assert "planted" not in output
    assert all(part in output for part in ("npm.invalid", "https://pip.invalid/simple", "yarn.invalid", "certificate"))


@linux_only
def test_read_environment_of_outside_process_is_denied(plan):
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env={"KEY": "planted"}) as process:
        assert b"planted" in Path(f"/proc/{process.pid}/environ").read_bytes()
        assert "planted" not in plan.run_command(f"cat /proc/{process.pid}/environ").output


def test_connect_to_outside_loopback_server_requires_network(plan, plan_factory, repo):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = build_python_command(f"socket.create_connection({server.getsockname()})")
        assert plan.run_command(connect).exit_code != 0
        assert plan.run_command(connect, network=True).exit_code == 0
        assert plan.run_command(connect).exit_code != 0
        assert plan_factory(repo, network=True).run_command(connect).exit_code == 0


def test_send_datagram_without_network_is_denied(plan):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        send = f"socket.socket(type=socket.SOCK_DGRAM).sendto(%r, {server.getsockname()})"
        plan.run_command(build_python_command(send % b"denied"))
        plan.get_output(build_python_command(send % b"allowed"), network=True)
        assert server.recv(100) == b"allowed"


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize("address_type", ["path", pytest.param("abstract", marks=linux_only)])
def test_connect_to_outside_unix_socket_is_denied(plan, backend, tmp_path_factory, network, address_type):
    is_shared_namespace = (backend, address_type, network) == ("bubblewrap", "abstract", True)
    if is_shared_namespace and landlock.get_abi_version() < landlock.MIN_SCOPES_ABI:
        pytest.skip("needs Linux 6.12")
    address = str(tmp_path_factory.mktemp("s") / "s") if address_type == "path" else f"\0test-{os.urandom(8).hex()}"
    with socket.create_server(address, family=socket.AF_UNIX):
        connect = build_python_command(f"socket.socket(socket.AF_UNIX).connect({address!r})")
        subprocess.run(connect, shell=True, check=True)
        assert plan.run_command(connect, network=network).exit_code != 0


@linux_only
def test_filter_for_older_kernels_denies_unix_sockets_except_stream_pairs():
    script = (
        "import socket, sys; from cleveragents.sandbox.backends import seccomp\n"
        "seccomp.enforce_filter(bytes.fromhex(sys.argv[1])); socket.socketpair(); socket.socket(); print('allowed')\n"
    )
    for denied_call in ("socket.socket(socket.AF_UNIX)", "socket.socketpair(type=socket.SOCK_DGRAM)"):
        argv = [
            sys.executable,
            "-c",
            script + denied_call,
            seccomp.build_filter(allow_inet=True, allow_unix=False).hex(),
        ]
        process = subprocess.run(argv, capture_output=True, text=True)
        assert process.stdout == "allowed\n"
        assert "Address family not supported" in process.stderr


def test_ordinary_failure_is_not_reported_as_denial(plan):
    result = plan.run_command(f"cat missing; echo x > ../escaped; {build_python_command('import missing')}")
    assert "ModuleNotFoundError" in result.output
    assert "network" not in result.output
    assert result.denial is None


def test_process_pool_and_event_loop_run_in_sandbox(plan):
    code = "import asyncio, multiprocessing as m; asyncio.run(asyncio.sleep(0)); print(m.Pool(1).map(abs, [-1]))"
    assert plan.get_output(build_python_command(code)) == "[1]"


def test_seatbelt_profile_passes_paths_as_parameters(backend):
    special_path = Path('/Users/me/a") (allow default) ("')
    _, _, profile, *definitions = seatbelt.build_arguments(AccessPolicy([Path("/usr")], [special_path], special_path))
    parameters = dict(definition.split("=", 1) for definition in definitions[1::2])
    (name,) = (name for name, path in parameters.items() if path == str(special_path))
    assert f'(allow file-write* (subpath (param "{name}")))' in profile
    assert "allow default" not in profile
    assert "(deny file-write*)" not in profile
    assert "remote ip" not in profile
    assert profile.count("(") == profile.count(")")
    assert (
        "remote ip" in seatbelt.build_arguments(AccessPolicy([], [special_path], special_path, allows_network=True))[2]
    )
