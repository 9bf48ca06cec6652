"""Terminate a git process on timeout, after a deferred signal or, if it is abortable, when its parent is killed."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

lazy import psutil

from cleveragents.core import signals
from cleveragents.core.errors import Error

POLL_SECONDS = 0.2
DEFAULT_TIMEOUT_SECONDS = 3600  # a push runs the user's pre-push hook, which may be a whole test suite
# The commands that wait for a server or run a model's regular expression. Stopping one changes no checkout.
ABORTABLE_TIMEOUT_SECONDS = {"grep": 30, "credential": 600, "ls-remote": 600, "fetch": 1800}
ABORTABLE_TIMEOUT_SECONDS |= dict.fromkeys(("clone", "pull", "push"), DEFAULT_TIMEOUT_SECONDS)
ABORTABLE_GRACE_SECONDS = 2
DEFAULT_GRACE_SECONDS = 20
# Reads a pipe that only this process holds open. EOF without a line means that this process was killed.
WATCHDOG_SCRIPT = 'read -r line || kill -s TERM -- "-$1" || kill -s TERM "$1"'


class GitSupervisor:
    """Enforces the limits of one git command. The caller defers signals, and calls `enforce_limits` while it waits."""

    def __init__(self, process: subprocess.Popen[bytes], command: str) -> None:
        self._process, self._command, self._start_time = process, command, time.monotonic()

    def enforce_limits(self) -> None:
        """Terminate the process and raise if its timeout, or the grace period of a deferred signal, has expired."""
        timeout = ABORTABLE_TIMEOUT_SECONDS.get(self._command, DEFAULT_TIMEOUT_SECONDS)
        grace = ABORTABLE_GRACE_SECONDS if self._command in ABORTABLE_TIMEOUT_SECONDS else DEFAULT_GRACE_SECONDS
        if signals.is_overdue(self._start_time, grace):
            cause = "was interrupted"
        elif time.monotonic() - self._start_time > timeout:
            cause = f"did not finish in {timeout} s"
        else:
            return
        terminate_process_tree(self._process)
        raise Error("git_failed", f"git {self._command} {cause}.", "Run the command again.")

    @contextmanager
    def bind_to_parent(self) -> Iterator[None]:
        """Terminate an abortable command if this process is killed. Any other command runs to completion."""
        if self._command not in ABORTABLE_TIMEOUT_SECONDS:
            yield
            return
        arguments = ["/bin/sh", "-c", WATCHDOG_SCRIPT, "sh", str(self._process.pid)]
        null = subprocess.DEVNULL
        watchdog = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=null, stderr=null, start_new_session=True)
        try:
            yield
        finally:
            watchdog.communicate(b"\n")


def terminate_process_tree(process: subprocess.Popen[bytes]) -> None:
    """Terminate `process` and its descendants. Send SIGTERM first, so that git removes its lock files."""
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(ABORTABLE_GRACE_SECONDS)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()


def has_controlling_terminal() -> bool:
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return False
