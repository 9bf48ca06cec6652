"""Run the installed CLI in a real repo, and build the tool calls of scripted model turns."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from support import skip_unavailable
from support.model_server import call_tool
lazy from cleveragents.core.files import TEMPLATES_DIR

CLI_COMMAND = [sys.executable, "-P", "-m", "cleveragents"]
APP_SOURCE = "VALUE = 0\n"


def submit_strategy():
    return call_tool("submit_strategy", summary="Edit what the goal names.", steps=["Edit", "Report"])


def report_done(summary="Changed it."):
    return call_tool("report", status="done", summary=summary, evidence=["Read the result"])


def write_file(path, content):
    return call_tool("write_file", path=path, content=content)


def edit_file(path, old, new):
    return call_tool("edit_file", path=path, old_text=old, new_text=new)


def run_command(command, **options):
    return call_tool("run_command", command=command, **options)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} seconds"
        time.sleep(0.03)
    return result


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def error(self):
        return self.json["error"]


class Project:
    """A checkout at `root`, and the scripted model `server` that its plans use."""

    def __init__(self, root, server):
        self.root, self.server = Path(root).resolve(), server

    def run_git(self, *args, cwd=None, check=True):
        process = subprocess.run(["git", *map(str, args)], cwd=cwd or self.root, capture_output=True)
        assert not (check and process.returncode), process.stderr.decode(errors="replace")
        return os.fsdecode(process.stdout).removesuffix("\n")

    def write_files(self, files, root=None):
        """Write `files`, a mapping of path to content, below `root`. A content of None deletes the file."""
        for name, content in files.items():
            path = Path(root or self.root) / name
            if content is None:
                path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def commit_files(self, files, message="A change by the user", root=None):
        self.write_files(files, root)
        self.run_git("--literal-pathspecs", "add", "--force", "--", *files, cwd=root)
        self.run_git("commit", "--quiet", "--allow-empty", "--message", message, cwd=root)
        return self.run_git("rev-parse", "HEAD", cwd=root)

    def read_file(self, path):
        return (self.root / path).read_text()

    def read_blob(self, plan, path):
        return subprocess.check_output(["git", "cat-file", "blob", f"{plan['branch']}:{path}"], cwd=self.root)

    def list_files(self, revision):
        paths = self.run_git("ls-tree", "-r", "-z", "--name-only", revision).split("\0")[:-1]
        return [path for path in paths if not path.startswith(".cleveragents/plans/")]

    def snapshot_checkout(self):
        """Return the state that a plan must not change: files, HEAD, the index, stashes and local config."""
        files = {
            str(path.relative_to(self.root)): (path.lstat().st_mode, path.is_symlink() or path.read_bytes())
            for path in self.root.rglob("*")
            if ".git" not in path.relative_to(self.root).parts and (path.is_symlink() or path.is_file())
        }
        git_queries = (
            ("rev-parse", "HEAD"),
            ("ls-files", "--stage"),
            ("stash", "list"),
            ("config", "--local", "--list"),
        )
        return files, *(self.run_git(*args) for args in git_queries)

    def start_cli(self, *args, cwd=None, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        environment = {**os.environ, **self.server.env, **(env or {})}
        environment = {name: value for name, value in environment.items() if value is not None}
        return subprocess.Popen([*CLI_COMMAND, *map(str, args)], cwd=cwd or self.root, env=environment, **options)

    def run_cli(self, *args, exit_code=0, input=b"", **options):
        """Run a command and return its result. Assert that it exits with `exit_code`, unless that is None."""
        with self.start_cli(*args, stdin=subprocess.PIPE, **options) as process:
            try:
                stdout, stderr = (os.fsdecode(text) for text in process.communicate(input, timeout=300))
            finally:
                process.kill()
        assert "Traceback" not in stderr, stderr
        if exit_code not in (None, process.returncode) and "No sandbox works on this machine" in stderr:
            skip_unavailable("neither bubblewrap, Landlock nor Seatbelt works here")
        assert exit_code in (None, process.returncode), f"exit code {process.returncode}\n{stdout}\n{stderr}"
        assert not self.server.rejections
        return CommandResult(process.returncode, stdout, stderr)

    def run_json(self, *args, **options):
        return self.run_cli("--format", "json", *args, **options).json

    def run_plan(self, *turns, check=None, goal="Change the value", args=(), **options):
        """Run a plan with a script of a strategy, `turns` and a completion report. Return the JSON output."""
        self.server.queue_turns(submit_strategy(), *turns, *[report_done()] * (1 if check else 2))
        return self.run_json("run", goal, *(["--check", check] if check else []), *args, **options)

    def list_tool_results(self):
        """Return the text of each tool result in the latest model request."""
        return [message["text"] for message in self.server.requests[-1].messages if message["role"] == "tool"]

    def read_record(self, plan):
        from ruamel.yaml import YAML

        return YAML(typ="safe").load(self.read_blob(plan, plan["file"]))

    def get_journal_path(self, plan):
        return self.root / ".git/cleveragents/plans" / plan["id"] / "journal.jsonl"


def read_prompt_start(name):
    """Return the first words of a prompt template, so that tests do not duplicate its wording."""
    return (TEMPLATES_DIR / "prompts" / f"{name}.md").read_text().partition("\n")[0][:60]
