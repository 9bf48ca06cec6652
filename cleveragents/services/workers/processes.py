"""The child processes of a batch. Each has a timeout, and is stopped when the batch is interrupted."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cleveragents.core import signals
from cleveragents.git.process import get_clean_environment
from cleveragents.plans.local import notices

LEFT_QUEUED_PREFIX = "left queued:"  # starts the `outcome` of a plan that `worker` could not run
POLL_SECONDS = 0.02
STOP_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class ChildCommand:
    directory: Path
    arguments: list[str]  # of `cleveragents`
    timeout_seconds: float


class ChildProcess:
    def __init__(self, command: ChildCommand) -> None:
        self.command, self.deadline = command, time.monotonic() + command.timeout_seconds
        self.stdout = tempfile.TemporaryFile()  # noqa: SIM115 - `read_error` closes it
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "cleveragents", "--format", "json", *command.arguments],
            cwd=command.directory,
            env=get_clean_environment() | {notices.BACKGROUND_VARIABLE: "1"},
            stdin=subprocess.DEVNULL,
            stdout=self.stdout,
            stderr=subprocess.DEVNULL,
        )

    def read_error(self) -> str:
        """Return the error message that the ended process printed, or an empty string."""
        with self.stdout:
            self.stdout.seek(0)
            try:
                output = json.load(self.stdout)
            except ValueError:
                return f"Its process ended with code {self.process.returncode}."
        if isinstance(output, list):
            return " ".join(item["outcome"] for item in output if item["outcome"].startswith(LEFT_QUEUED_PREFIX))
        return str(output.get("error", {}).get("message", ""))


def run_commands(commands: Sequence[ChildCommand], max_parallel: int) -> Generator[tuple[int, str]]:
    """Yield the index and the error message of each command as it ends."""
    running: dict[int, ChildProcess] = {}
    next_index = 0
    try:
        while running or next_index < len(commands):
            while next_index < len(commands) and len(running) < max_parallel:
                with signals.defer_signals():
                    running[next_index] = ChildProcess(commands[next_index])
                next_index += 1
            time.sleep(POLL_SECONDS)
            for index, child in list(running.items()):
                if child.process.poll() is not None:
                    yield index, running.pop(index).read_error()
                elif time.monotonic() > child.deadline:
                    _stop_processes([running.pop(index)])
                    yield index, f"Its process was stopped after {child.command.timeout_seconds:g} s."
    finally:
        _stop_processes(list(running.values()))


def _stop_processes(children: list[ChildProcess]) -> None:
    """Send SIGTERM, which pauses a plan. Kill each process that is still alive after `STOP_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    try:
        for child in children:
            child.process.terminate()
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0, deadline - time.monotonic()))
    finally:
        for child in children:
            child.process.kill()
            child.process.wait()
            child.stdout.close()
