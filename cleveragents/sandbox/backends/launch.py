"""Execution of one shell command under a backend, through a reaper process."""

import contextlib
import marshal
import os
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE

from cleveragents.core.errors import Error
from cleveragents.sandbox.backends import bubblewrap, landlock, seatbelt, seccomp
from cleveragents.sandbox.backends.access import AccessPolicy
lazy from cleveragents.sandbox.backends import metadata

PACKAGE_PARENT = Path(__file__).parents[__name__.count(".")]
REAPER_SCRIPT = f"import sys; sys.path.append(sys.argv[1]); from {__package__} import reaper; reaper.serve_requests()"

_idle_reapers: list[subprocess.Popen[bytes]] = []
os.register_at_fork(after_in_child=_idle_reapers.clear)


def find_missing_requirement(backend: str) -> str | None:
    if backend == "seatbelt":
        return None if os.path.exists(seatbelt.SANDBOX_EXEC_PATH) else "Seatbelt needs macOS"
    if sys.platform != "linux":
        return f"{backend} needs Linux"
    if backend == "bubblewrap":
        return None if shutil.which("bwrap") else "bubblewrap (bwrap) is not installed"
    if landlock.get_abi_version() < landlock.MIN_TRUNCATE_ABI:
        return "Landlock needs Linux 6.2 or newer, with Landlock enabled"
    return None if os.uname().machine in seccomp.MACHINES else f"there is no socket filter for {os.uname().machine}"


def launch_command(
    backend: str, access: AccessPolicy, command: str, cwd: Path, env: dict[str, str], timeout: float
) -> tuple[int | None, str]:
    """Run `command`. Return its exit code, which is None after a timeout, and its output."""
    # Prefer the system shell, since one that is only on PATH may be unreadable in the sandbox.
    argv = [shutil.which("bash", path="/bin:/usr/bin") or shutil.which("bash") or "/bin/sh", "-c", command]
    rules, syscall_filter, supervised_paths = None, b"", None
    if backend == "bubblewrap":
        argv = [shutil.which("bwrap") or "/usr/bin/bwrap", *bubblewrap.build_arguments(access, cwd), *argv]
        rules = landlock.build_abstract_socket_rules() if access.allows_network else None
        syscall_filter = seccomp.build_filter(allow_inet=True, allow_unix=True)
    elif backend == "landlock":
        abi = landlock.get_abi_version()
        rules = landlock.build_file_rules([*map(str, access.readable)], [*map(str, access.writable)], abi)
        syscall_filter = build_landlock_filter(abi, network=access.allows_network)
        supervised_paths = [os.fsencode(os.path.realpath(path)) for path in access.writable]
    elif backend == "seatbelt":
        argv = [*seatbelt.build_arguments(access), *argv]
    elif backend != "off":
        raise ValueError(f"unknown backend: {backend}")
    return _send_reaper_request(marshal.dumps((timeout, supervised_paths, argv, str(cwd), env, rules, syscall_filter)))


def build_landlock_filter(abi: int, *, network: bool) -> bytes:
    """Return the seccomp program for the operations that Landlock version `abi` does not restrict."""
    allow_unix = abi >= landlock.MIN_UNIX_SOCKET_ABI
    return seccomp.build_filter(allow_inet=network, allow_unix=allow_unix, extra_rules=metadata.build_filter_rules())


def _send_reaper_request(request: bytes) -> tuple[int | None, str]:
    reaper = _acquire_reaper()
    assert reaper.stdin and reaper.stdout
    try:
        reaper.stdin.write(request)
        reaper.stdin.flush()
        # Not marshal.load: some Python versions turn an exception from a signal handler into EOFError there.
        size = int.from_bytes(reaper.stdout.read(4))
        exit_code, output = marshal.loads(reaper.stdout.read(size))
    except BaseException as error:
        # When its stdin closes, the reaper kills the command and exits.
        with contextlib.suppress(BrokenPipeError):
            reaper.stdin.close()
        reaper.stdout.close()
        reaper.wait()
        if isinstance(error, EOFError | BrokenPipeError):
            message = f"The process that supervises commands ended with code {reaper.returncode}."
            raise Error("command_lost", message, "Something killed it, perhaps the command. Try again.") from error
        raise
    _idle_reapers.append(reaper)
    return exit_code, output


def _acquire_reaper() -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while True:
            if (reaper := _idle_reapers.pop()).poll() is None:
                return reaper
    argv = [sys.executable, "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", "-c", REAPER_SCRIPT, str(PACKAGE_PARENT)]
    env = {name: value for name, value in os.environ.items() if name.startswith(("LD_LIBRARY", "LC_", "LANG"))}
    return subprocess.Popen(argv, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, cwd="/", env=env, start_new_session=True)
