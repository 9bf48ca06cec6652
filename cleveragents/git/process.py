"""Run the git executable."""

import os
import re
import selectors
import subprocess
import threading
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from cleveragents.core import signals
from cleveragents.core.constants import DISABLE_PLUGINS_VARIABLE
from cleveragents.core.errors import Error
from cleveragents.git.supervision import POLL_SECONDS, GitSupervisor, has_controlling_terminal

# From `git rev-parse --local-env-vars`. Inside a git hook, these point to the user's repo and index.
REPO_ENV_VARIABLES = {
    "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_COMMON_DIR", "GIT_CONFIG", "GIT_DIR", "GIT_GRAFT_FILE",
    "GIT_IMPLICIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_INTERNAL_SUPER_PREFIX", "GIT_NO_REPLACE_OBJECTS",
    "GIT_OBJECT_DIRECTORY", "GIT_PREFIX", "GIT_REPLACE_REF_BASE", "GIT_SHALLOW_FILE", "GIT_WORK_TREE",
}  # fmt: skip
NON_INTERACTIVE_ENV = {"GIT_TERMINAL_PROMPT": "0", "GIT_FLUSH": "1", "LANGUAGE": "en"}
DEFAULT_ENV = {"GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1", **NON_INTERACTIVE_ENV}
NO_HOOK_SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=false")
NO_BACKGROUND_SETTINGS = ("gc.auto=0", "maintenance.auto=false")
REF_LOCK_SETTINGS = ("core.filesRefLockTimeout=3000", "core.packedRefsTimeout=5000", "reftable.lockTimeout=10000")
DEFAULT_SETTINGS = (*NO_HOOK_SETTINGS, *NO_BACKGROUND_SETTINGS, "submodule.recurse=false", *REF_LOCK_SETTINGS)


def get_clean_environment() -> dict[str, str]:
    excluded_names = {*REPO_ENV_VARIABLES, DISABLE_PLUGINS_VARIABLE}
    return {name: value for name, value in os.environ.items() if name not in excluded_names}


def join_with_nul(items: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(item) + b"\0" for item in items)


def get_failure_hint(stderr: str) -> str:
    if re.search(r"object file \S+ is empty|loose object .* is corrupt", stderr):
        return "An object in the repository is damaged. `cleveragents doctor` shows how to repair it."
    # git often omits the cause of a failed write.
    if re.search(r"(unable to|couldn't|could not|failed to) write|no space left", stderr, re.IGNORECASE):
        return "Check that the disk has free space and is writable, then run the command again."
    return "Fix the error that git reports, then run the command again."


def create_git_error(command: str, stderr: bytes) -> Error:
    message = stderr.decode(errors="replace").strip()
    return Error("git_failed", f"git {command} failed: {message}", get_failure_hint(message))


@dataclass(frozen=True)
class Git:
    cwd: Path
    env: Mapping[str, str] = field(default_factory=dict)
    settings: tuple[str, ...] = DEFAULT_SETTINGS
    lock_fds: tuple[int, ...] = ()  # inherited by git, so that the locks stay held if it outlives this process

    def with_env(self, **env: str) -> Git:
        return replace(self, env={**self.env, **env})

    def with_settings(self, *settings: str) -> Git:
        return replace(self, settings=self.settings + settings)

    def with_index(self, index: Path) -> Git:
        """Return a copy that uses the index file `index`, which is never split or sparse."""
        settings = ("core.splitIndex=false", "index.sparse=false", "core.ignoreStat=false")
        return self.with_env(GIT_INDEX_FILE=str(index)).with_settings(*settings)

    def start_process(self, *args: str, **options: Any) -> subprocess.Popen[bytes]:
        # In its own session, git finishes even if SIGINT or SIGKILL is sent to this process group.
        # It stays in this session only on request, and only if there is a terminal for a passphrase prompt.
        options["start_new_session"] = options.get("start_new_session", True) or not has_controlling_terminal()
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        command = ["git", *(word for setting in self.settings for word in ("-c", setting)), *args]
        env = {**get_clean_environment(), **DEFAULT_ENV, **self.env}
        try:
            return subprocess.Popen(command, cwd=self.cwd, env=env, pass_fds=self.lock_fds, **options)
        except FileNotFoundError as error:
            if error.filename != "git":
                raise
            raise Error("no_git", "git is not on the PATH.", "Install git 2.38 or newer.") from None

    def run_command(
        self, *args: str, input: bytes = b"", ok_codes: tuple[int, ...] | None = (0,), **options: Any
    ) -> subprocess.CompletedProcess[bytes]:
        """Run `git args`. Raise `git_failed` if the exit code is not in `ok_codes`; None accepts any."""
        with signals.defer_signals(), self.start_process(*args, **options) as process:
            supervisor, unsent_input = GitSupervisor(process, args[0]), input
            with supervisor.bind_to_parent():
                while True:
                    try:
                        stdout, stderr = process.communicate(unsent_input, POLL_SECONDS)
                        break
                    except subprocess.TimeoutExpired:
                        unsent_input = b""  # `communicate` continues with the input of its first call
                        supervisor.enforce_limits()
        if ok_codes is not None and process.returncode not in ok_codes:
            raise create_git_error(args[0], stderr)
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def stream_output(self, *args: str) -> Generator[bytes]:
        """Yield the output of `git args` in chunks. Closing the generator kills git. Exit code 1 is not a failure."""
        with signals.defer_signals(), self.start_process(*args) as process:
            assert process.stdout and process.stderr
            supervisor, stderr = GitSupervisor(process, args[0]), b""
            open_pipes = [process.stdout, process.stderr]
            with supervisor.bind_to_parent():
                try:
                    while open_pipes:
                        supervisor.enforce_limits()
                        for pipe in _wait_for_output(open_pipes):
                            if not (chunk := os.read(pipe.fileno(), 2**16)):
                                open_pipes.remove(pipe)
                            elif pipe is process.stderr:
                                stderr += chunk
                            else:
                                yield chunk
                    process.wait()
                finally:
                    process.kill()
        if process.returncode not in (0, 1):
            raise create_git_error(args[0], stderr)

    def __call__(self, *args: str, input: bytes = b"", ok_codes: tuple[int, ...] | None = (0,)) -> str:
        return os.fsdecode(self.run_command(*args, input=input, ok_codes=ok_codes).stdout).removesuffix("\n")

    def read_fields(self, *args: str, input: bytes = b"", ok_codes: tuple[int, ...] | None = (0,)) -> list[str]:
        """Return the NUL-terminated fields that `git args` prints. `args` must include `-z`."""
        return os.fsdecode(self.run_command(*args, input=input, ok_codes=ok_codes).stdout).split("\0")[:-1]


class Coprocess:
    """A long-running git command that handles requests in sequence, to avoid starting a process for each."""

    def __init__(self, git: Git, *args: str) -> None:
        self.git, self.args = git, args
        self.process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def send_request(self, request: bytes, response_count: int, separator: bytes = b"\0") -> list[str]:
        with signals.defer_signals(), self._lock:
            self.process = process = self.process or self.git.start_process(*self.args, bufsize=0)
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(request)
            output, supervisor = b"", GitSupervisor(process, self.args[0])
            while output.count(separator) < response_count:
                while not _wait_for_output([process.stdout]):
                    self.process = None  # do not reuse it if `enforce_limits` terminates it
                    supervisor.enforce_limits()
                    self.process = process
                if not (chunk := process.stdout.read(65536)):
                    raise create_git_error(self.args[0], self.close())
                output += chunk
        return [os.fsdecode(response) for response in output.split(separator)[:-1]]

    def close(self) -> bytes:
        """End the process and return its standard error. The next request starts a new one."""
        process, self.process = self.process, None
        return process.communicate()[1] if process else b""


def _wait_for_output(pipes: list[IO[bytes]]) -> list[IO[bytes]]:
    """Return the pipes that can be read, after at most `POLL_SECONDS`."""
    with selectors.PollSelector() as selector:
        for pipe in pipes:
            selector.register(pipe, selectors.EVENT_READ, pipe)
        return [key.data for key, _ in selector.select(POLL_SECONDS)]
