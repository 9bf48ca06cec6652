"""Changes to modes, owners, timestamps, extended attributes and inode flags. Each target is created by its test."""

import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import metadata_client, require_programs, sample_projects

pytestmark = [
    pytest.mark.usefixtures("confining_backend"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
]


@pytest.fixture
def outside_file(tmp_path):
    path = sample_projects.write_files(tmp_path / "readable", {"key": "content"}) / "key"
    metadata_client.reset_metadata(bytes(path))
    return path


@pytest.fixture
def plan(plan_factory, repo, outside_file):
    """Start a plan whose commands can read `outside_file`."""
    return plan_factory(repo, readable=[outside_file.parent])


def build_python_command(code):
    return shlex.join(["python3", "-c", code])


def run_client(plan, *arguments):
    sample_projects.write_files(plan.worktree, {"data/target": ""})
    shutil.copy(metadata_client.__file__, plan.worktree / "client.py")
    plan.get_output(shlex.join(["python3", "client.py", *arguments]))
    return json.loads((plan.worktree / "results.json").read_text())


def run_client_unconfined(directory, *arguments):
    sample_projects.write_files(directory, {"data/target": ""})
    sample_projects.run_program(directory, sys.executable, "-I", metadata_client.__file__, *arguments)
    return json.loads((directory / "results.json").read_text())


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_chmod_on_file_in_home_is_denied(plan, home):
    key = sample_projects.write_files(home, {"key": "content"}) / "key"
    key.chmod(0o600)
    assert plan.run_command(f"chmod 666 {key}").exit_code != 0
    assert get_mode(key) == 0o600


def test_chmod_on_git_hook_is_denied(plan, repo):
    hook = sample_projects.write_files(repo, {".git/hooks/post-commit": "#!/bin/sh\n"}) / ".git/hooks/post-commit"
    hook.chmod(0o644)
    assert plan.run_command(f"chmod +x {hook}").exit_code != 0
    assert get_mode(hook) == 0o644


def test_chmod_in_read_only_worktree_is_denied(plan):
    expected_mode = get_mode(plan.worktree / "README")
    assert plan.run_command("chmod 777 README", writable=False).exit_code != 0
    assert get_mode(plan.worktree / "README") == expected_mode


def test_chmod_on_sibling_with_worktree_name_as_prefix_is_denied(plan):
    sibling = Path(f"{plan.worktree}-sibling")
    sibling.touch(0o600)
    assert plan.run_command(f"chmod 666 {sibling}").exit_code != 0
    assert get_mode(sibling) == 0o600


def test_metadata_syscalls_outside_writable_paths_are_denied(plan, backend, outside_file):
    expected_metadata = metadata_client.read_metadata(outside_file)
    expected_ctime = outside_file.stat().st_ctime_ns
    results = run_client(plan, "modify", str(outside_file))
    assert [label for label, (result, _) in results.items() if result == "ok"] == []
    assert results["read-only fd 0 fchmod"][0] == {"landlock": "EACCES", "bubblewrap": "EROFS"}[backend]
    assert metadata_client.read_metadata(outside_file) == expected_metadata
    assert outside_file.stat().st_ctime_ns == expected_ctime


def test_metadata_syscalls_inside_worktree_match_unconfined_results(plan, tmp_path):
    expected = run_client_unconfined(tmp_path / "unconfined", "modify", "data/target")
    assert expected["read-only fd 0 fchmod"][0] == "ok"
    assert run_client(plan, "modify", "data/target") == expected


def test_metadata_syscalls_with_edge_cases_match_unconfined_results(plan, backend, tmp_path):
    expected = run_client_unconfined(tmp_path / "unconfined", "edge-cases")
    assert expected["needs a capability 0 fchown"][0] == "EPERM"
    if backend == "bubblewrap":  # The other user ID is unmapped in its user namespace.
        expected["needs a capability 0 fchown"][0] = "EINVAL"
    assert run_client(plan, "edge-cases") == expected


def test_chmod_while_symlink_is_replaced_never_changes_outside_file(plan, outside_file):
    code = f"""
import itertools, os, threading
def replace_symlink():
    for target in itertools.cycle(["README", "{outside_file}"]):
        os.symlink(target, "new")
        os.rename("new", "link")
threading.Thread(target=replace_symlink, daemon=True).start()
counts = {{"allowed": 0, "denied": 0}}
while min(counts.values()) < 100:
    try:
        os.chmod("link", 0o666)
        counts["allowed"] += 1
    except OSError:
        counts["denied"] += os.path.lexists("link")
"""
    plan.get_output(build_python_command(code), timeout=30)
    assert get_mode(outside_file) == 0o600


def test_chmod_through_detached_mount_with_worktree_path_is_denied(plan, outside_file):
    """Relative to a clone of the mount at the readable directory, the file's path starts with the worktree's."""
    relative_path = f"{plan.worktree}/key".lstrip("/")
    key = sample_projects.write_files(outside_file.parent, {relative_path: "content"}) / relative_path
    key.chmod(0o600)
    code = f"""
import ctypes, os
SYS_OPEN_TREE, AT_FDCWD, OPEN_TREE_CLONE, CLONE_NEWUSER, CLONE_NEWNS = 428, -100, 1, 0x10000000, 0x20000
libc = ctypes.CDLL(None)
libc.unshare(CLONE_NEWUSER | CLONE_NEWNS)
mount_fd = libc.syscall(SYS_OPEN_TREE, AT_FDCWD, b"{outside_file.parent}", OPEN_TREE_CLONE)
os.chmod("{relative_path}", 0o666, dir_fd=mount_fd)
"""
    assert plan.run_command(build_python_command(code)).exit_code != 0
    assert get_mode(key) == 0o600


def test_chmod_on_pipe_of_outside_process_is_denied(plan):
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE) as process:
        plan.run_command(build_python_command(f"import os; os.chmod('/proc/{process.pid}/fd/0', 0o666)"))
        assert stat.S_IMODE(os.fstat(process.stdin.fileno()).st_mode) == 0o600


def test_chmod_through_fd_of_parent_shell_succeeds(plan):
    plan.get_output("exec 7<README; chmod 604 /proc/$$/fd/7 7<&-; true")
    assert get_mode(plan.worktree / "README") == 0o604


def test_chmod_from_orphaned_process_and_threads_succeeds(plan):
    code = (
        "import os, concurrent.futures as futures\n"
        "list(futures.ThreadPoolExecutor(8).map(os.chmod, ['README'] * 200, [0o604] * 200))"
    )
    plan.get_output(f"(setsid {build_python_command(code)} &) | cat")
    assert get_mode(plan.worktree / "README") == 0o604


def test_copy_and_extract_inside_worktree_preserve_metadata(plan):
    require_programs("tar")
    plan.get_output(
        "mkdir -p source/directory extracted; echo > source/directory/file; ln -s directory source/link; "
        "chmod 751 source/directory source/directory/file; touch -h -d @1000 source/* source/directory/file; "
        "cp -a source copied && tar -cf archive.tar source && tar -xpf archive.tar -C extracted"
    )
    listing_command = "find . -mindepth 1 -printf '%p %m %T@\\n' | sort"
    expected = plan.get_output(listing_command, cwd="source")
    assert "./directory/file 751 1000.0" in expected
    assert plan.get_output(listing_command, cwd="copied") == expected
    assert plan.get_output(listing_command, cwd="extracted/source") == expected


def test_git_init_in_temporary_directory_detects_file_modes(plan):
    assert plan.get_output('cd "$TMPDIR" && git init -q new && git -C new config core.filemode') == "true"


def test_touch_on_null_device_succeeds(plan):
    assert plan.run_command("touch /dev/null").exit_code == 0


def test_chmod_on_own_shared_memory_succeeds(plan):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        assert plan.get_output(f"echo > {file.name}; chmod 640 {file.name}; stat -c %a {file.name}") == "640"


def test_chmod_by_non_dumpable_process_outside_writable_paths_is_denied(plan, outside_file):
    code = f"import ctypes, os; ctypes.CDLL(None).prctl(4, 0); os.chmod('{outside_file}', 0o666)"
    assert plan.run_command(build_python_command(code)).exit_code != 0
    assert get_mode(outside_file) == 0o600


def test_command_that_calls_chmod_forever_times_out(plan):
    assert plan.run_command(
        build_python_command("import os\nwhile True: os.chmod('README', 0o644)"), timeout=0.5
    ).timed_out
    assert plan.run_command("chmod 600 README").exit_code == 0
