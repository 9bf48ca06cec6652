"""A small process that runs commands for its parent, one at a time, and kills their remaining descendants.

It outlives a killed parent and adopts detached children. It has no threads between commands, so it can safely fork and
confine. It starts once, without `site`: keep its imports minimal.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` only adds enums, and costs a third of startup.
import marshal
import os
import select
import sys
import time

from cleveragents.sandbox.backends import landlock, seccomp
from cleveragents.sandbox.backends.output import OutputBuffer
lazy from cleveragents.sandbox.backends.supervisor import MetadataSupervisor

EXEC_FAILED_EXIT_CODE = 126
REQUEST_FD = 0
PR_SET_CHILD_SUBREAPER = 36


def serve_requests() -> None:
    if sys.platform == "linux":
        seccomp.call_prctl(PR_SET_CHILD_SUBREAPER, 1)
    sigchld_fd, wakeup_fd = os.pipe()
    os.set_blocking(wakeup_fd, False)
    signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    while True:
        try:
            timeout, writable_paths, *exec_arguments = marshal.load(sys.stdin.buffer)
        except EOFError:
            return
        read_fd, write_fd = os.pipe()
        supervisor = None if writable_paths is None else MetadataSupervisor(writable_paths)
        if (pid := os.fork()) == 0:
            _exec_command(write_fd, supervisor, *exec_arguments)
        os.close(write_fd)
        output = OutputBuffer()
        try:
            if supervisor:
                supervisor.start_thread()
            exit_code = _wait_for_command(pid, read_fd, sigchld_fd, output, time.monotonic() + timeout)
        finally:
            _kill_descendants(pid, sigchld_fd)
        if supervisor:
            supervisor.join_thread()
        # Drain a limited number of chunks, since a process that could not be killed may still be writing.
        for _ in range(32):
            if not (select.select([read_fd], [], [], 0)[0] and (chunk := os.read(read_fd, 1 << 16))):
                break
            output.add_chunk(chunk)
        os.close(read_fd)
        reply = marshal.dumps((exit_code, output.get_text()))
        sys.stdout.buffer.write(len(reply).to_bytes(4) + reply)
        sys.stdout.buffer.flush()


def _exec_command(
    output_fd: int,
    supervisor: MetadataSupervisor | None,
    argv: list[str],
    cwd: str,
    env: dict[str, str],
    rules: landlock.Ruleset | None,
    syscall_filter: bytes,
) -> None:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output_fd, 1)
        os.dup2(output_fd, 2)
        os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        os.chdir(cwd)
        if rules:
            landlock.enforce_rules(rules)
        if supervisor:
            supervisor.install_filter(syscall_filter)
        elif syscall_filter:
            seccomp.enforce_filter(syscall_filter)
        os.execve(argv[0], argv, env)
    except (OSError, ValueError) as error:
        os.write(2, f"The command could not start: {error}\n".encode(errors="replace"))
    finally:
        os._exit(EXEC_FAILED_EXIT_CODE)


def _wait_for_command(pid: int, output_fd: int, sigchld_fd: int, output: OutputBuffer, deadline: float) -> int | None:
    """Return the exit code of `pid`, or None if `deadline` passes first."""
    watched_fds = [REQUEST_FD, output_fd, sigchld_fd]
    while (remaining := deadline - time.monotonic()) > 0:
        ready_fds = select.select(watched_fds, [], [], min(remaining, 3600))[0]
        if REQUEST_FD in ready_fds:  # The parent sends nothing during a command, so it has closed the pipe or died.
            sys.exit(0)
        if output_fd in ready_fds:
            if chunk := os.read(output_fd, 1 << 16):
                output.add_chunk(chunk)
            else:
                watched_fds.remove(output_fd)
        if sigchld_fd in ready_fds:
            os.read(sigchld_fd, 1 << 16)
            while (wait_result := os.waitpid(-1, os.WNOHANG))[0]:
                if wait_result[0] == pid:
                    exit_code = os.waitstatus_to_exitcode(wait_result[1])
                    return exit_code if exit_code >= 0 else 128 - exit_code
    return None


def _kill_descendants(group_id: int, sigchld_fd: int) -> None:
    """Kill the process group, then all children. On Linux, orphans are reparented here, so none is missed."""
    _kill_process(-group_id)
    deadline = time.monotonic() + 5  # A process that is another user's, or stuck in the kernel, may never end.
    try:
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if select.select([sigchld_fd], [], [], 0.005)[0]:
                os.read(sigchld_fd, 1 << 16)
            else:
                for child in _list_child_pids():
                    _kill_process(child)
    except ChildProcessError:
        return


def _kill_process(pid: int) -> None:
    try:
        os.kill(pid, signal.SIGKILL)
    except ProcessLookupError, PermissionError:
        return


def _list_child_pids() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    children.append(int(name))
        except OSError, IndexError:
            continue
    return children
