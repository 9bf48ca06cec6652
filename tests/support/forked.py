"""Run the CLI in processes forked from a server with preloaded imports, which saves about a second per command.

A forked command can also be killed just before its n-th write, without test hooks in the product.
"""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support.cli_driver import Project

WRITE_AUDIT_EVENTS = {"os.rename", "os.remove", "os.truncate", "os.symlink", "subprocess.Popen"}
GIT_WRITE_COMMANDS = {"merge", "reset", "read-tree", "checkout-index", "update-index", "update-ref", "add", "remove"}

FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(["support.preload"], on_error="fail")


class ForkedProcess:
    """A forked CLI process, with the subset of the `Popen` interface that the tests use."""

    def __init__(self, args, cwd, env, prepare):
        self._output_directory = tempfile.TemporaryDirectory()
        self._process = FORK_CONTEXT.Process(
            target=_run_main, args=(args, cwd, env, self._output_directory.name, prepare)
        )
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self, input=b"", timeout=300):
        assert not input, "a forked command does not support stdin"
        self._process.join(timeout)
        assert self.returncode is not None, f"the command did not exit within {timeout} seconds"
        return tuple(Path(self._output_directory.name, name).read_bytes() for name in ("stdout", "stderr"))

    def read_stdout(self):
        return b"".join(path.read_bytes() for path in Path(self._output_directory.name).glob("stdout"))

    def kill(self):
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._process.join()
        self._output_directory.cleanup()


class ForkedProject(Project):
    def start_cli(self, *args, cwd=None, env=None, stdin=None, prepare=None):
        """Start a forked command. Call `prepare` in the child process before the command runs."""
        environment = {**os.environ, **self.server.env, **(env or {})}
        environment = {name: str(value) for name, value in environment.items() if value is not None}
        return ForkedProcess(list(map(str, args)), cwd or self.root, environment, prepare)

    def with_root(self, root):
        return ForkedProject(root, self.server)

    def copy_to(self, root):
        return self.with_root(shutil.copytree(self.root, root, symlinks=True))

    def move_to(self, root):
        moved_project = self.with_root(shutil.move(self.root, root))
        self.root.mkdir()  # The `git_repo` fixture removes this directory on teardown.
        return moved_project

    def open_worktree(self, plan):
        """Return a project rooted at the user worktree of `plan`."""
        return self.with_root(self.run_json("plan", "path", plan["id"])["path"])

    def apply_plan(self, plan, *args, **options):
        return self.run_json("plan", "apply", plan["id"], *args, **options)

    def get_status(self, plan):
        return self.run_json("plan", "status", plan["id"])

    def read_code_tree(self, revision="HEAD"):
        """Return the mode, type and object id of each path in `revision`, excluding plan records."""
        rows = (row.split("\t", 1) for row in self.run_git("ls-tree", "-r", "-z", revision).split("\0")[:-1])
        return {path: entry for entry, path in rows if not path.startswith(".cleveragents/plans/")}

    def list_dirty_paths(self):
        return self.run_git("status", "--porcelain", "--untracked-files=all").splitlines()

    def list_rescue_refs(self):
        return self.run_git("for-each-ref", "--format=%(refname)", "refs/cleveragents/").split()

    def write_script(self, path, body):
        self.write_files({path: f"#!/bin/sh\n{body}\n"})
        (self.root / path).chmod(0o755)
        return self.root / path

    def run_fsck(self):
        command = ["git", "-c", "advice.sparseIndexExpanded=false", "fsck", "--strict", "--no-dangling"]
        process = subprocess.run(command, cwd=self.root, capture_output=True)
        assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")


class HybridProject(Project):
    """`run_cli` forks unless it receives stdin or `Popen` options. `start_cli` starts a new interpreter."""

    def run_cli(self, *args, **options):
        if options.keys() <= {"exit_code", "cwd", "env"}:
            return ForkedProject(self.root, self.server).run_cli(*args, **options)
        return super().run_cli(*args, **options)


def kill_at_write(number):
    """Send SIGKILL to this process before write `number` to a file, the journal, an object or a ref.

    Starting a subprocess counts as a write. So does waiting for a writing git command, which outlives this process.
    """
    from cleveragents.git.objects import ObjectStore
    from cleveragents.git.repo import Repo

    write_counter = itertools.count(1)

    def count_write():
        if next(write_counter) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit_write(event, details):
        if event in WRITE_AUDIT_EVENTS or (event == "open" and _is_for_writing(*details)):
            count_write()

    def wrap_with_counter(function, is_write=lambda first: True):
        def call_counted(first, *args, **options):
            if is_write(first):
                count_write()
            return function(first, *args, **options)

        return call_counted

    sys.addaudithook(audit_write)
    # These functions raise no audit event.
    os.write, ObjectStore.write_object, Repo.update_ref = map(
        wrap_with_counter, (os.write, ObjectStore.write_object, Repo.update_ref)
    )
    subprocess.Popen.communicate = wrap_with_counter(
        subprocess.Popen.communicate, lambda git: GIT_WRITE_COMMANDS.intersection(git.args)
    )


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _is_for_writing(path, _mode, flags):
    return not isinstance(path, int) and path != os.devnull and flags & (os.O_WRONLY | os.O_RDWR)


def _run_main(args, cwd, env, output_directory, prepare):
    from cleveragents.cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate((os.devnull, f"{output_directory}/stdout", f"{output_directory}/stderr")):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), number)
    sys.argv = ["cleveragents", *args]
    if prepare:
        prepare()
    main()
