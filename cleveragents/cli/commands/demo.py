"""The `demo` command, which runs a plan's whole life cycle on a sample repo with the same commands as a user."""

import os
import sys
lazy import json
lazy import shlex
lazy import shutil
lazy import subprocess
lazy import tempfile
lazy from pathlib import Path

import click

from cleveragents.cli import base, output
from cleveragents.core.errors import Error
lazy from cleveragents.core import files
lazy from cleveragents.core.config import Config
lazy from cleveragents.git.process import Git, get_clean_environment
lazy from cleveragents.providers.factory import has_configured_vendor
lazy from cleveragents.sandbox import pool, runner
lazy from cleveragents.services.execution.actor_factory import build_provider_settings

DEMO_GOAL = "Make the parser accept a trailing comma"


@click.command("demo", cls=base.CliCommand)
@click.option("--keep", is_flag=True, help="Keep the sample repo, so that you can inspect it.")
def run_demo(keep: bool) -> None:
    """Show the whole life cycle on a small sample repo."""
    directory = Path(tempfile.mkdtemp(prefix="cleveragents-demo-")).resolve()
    repo = directory / "sample"
    environment = get_clean_environment() | {"XDG_STATE_HOME": str(directory / "state"), "GIT_PAGER": "cat"}
    programs = {"cleveragents": [sys.executable, "-P", "-m", "cleveragents"], "git": ["git"]}
    python = "python3" if shutil.which("python3") else shlex.quote(os.path.realpath(sys.executable))
    check = f"{python} -m unittest -q"
    stream = sys.stderr if output.is_structured() else sys.stdout

    def print_text(text: str, color: str = "bold") -> None:
        click.echo(output.style_cell((text, color), stream), file=stream, color=True)

    def run_step(explanation: str, program: str, *args: str) -> None:
        print_text(f"\n{explanation}")
        print_text(f"$ {shlex.join([program, *args])}", "cyan")
        if subprocess.run([*programs[program], *args], cwd=repo, env=environment, stdout=stream).returncode:
            hint = "Its message is above. `cleveragents doctor` checks this machine."
            raise Error("demo_failed", "That step failed.", hint)

    try:
        shutil.copytree(files.TEMPLATES_DIR / "demo", repo, ignore=shutil.ignore_patterns("__pycache__"))
        git = Git(repo)
        git("init", "--quiet", "--initial-branch=main", "--object-format=sha1", "--template=")
        git("config", "user.name", "Demo")
        git("config", "user.email", "demo@example.invalid")
        git("config", "commit.gpgSign", "false")
        git("config", "core.hooksPath", os.devnull)
        git("add", "--all", "--force")
        git("commit", "--quiet", "--message=Add a parser for lists of numbers")
        if uses_model := has_configured_vendor(build_provider_settings(Config(None))):
            print_text("An API key or a server is set, so a model does the work.")
            start_args = ["run", DEMO_GOAL, "--check", check]
        else:
            print_text("No API key is set, so no model is used: a tool actor takes fixed steps through the same tools.")
            start_args = ["plan", "use", "local/trailing-comma", "--check", check]
            if not runner.choose_backend():
                print_text("No sandbox works here. These steps ship with CleverAgents, so they run unconfined.")
                start_args += ["--sandbox", "off"]
        run_step("1. The plan runs in a worktree of its own, and its check must pass.", "cleveragents", *start_args)
        status_command = [*programs["cleveragents"], "plan", "status", "--format", "json"]
        plan = json.loads(subprocess.check_output(status_command, cwd=repo, env=environment))
        run_step("2. The plan is a file on its own branch.", "git", "show", f"{plan['branch']}:{plan['file']}")
        run_step("3. Each edit is a commit.", "cleveragents", "plan", "log")
        run_step("4. The ChangeSet is the branch's diff.", "cleveragents", "plan", "diff")
        run_step("5. Apply is a merge.", "cleveragents", "plan", "apply", "--yes")
        run_step("6. The history keeps all of it.", "git", "log", "--graph", "--oneline")
        plan = json.loads(subprocess.check_output(status_command, cwd=repo, env=environment))
    finally:
        if not keep:
            pool.delete_directory(directory)
    result = {"used_model": uses_model, "repo": str(repo) if keep else None, "plan": plan}
    location = f"The sample repo is in {repo}. " if keep else ""
    output.print_text_result(result, f'\n{location}In a repo of your own, try: cleveragents run "GOAL" --check "CMD"')
