import os
import sys

import pexpect
import pytest
from support import require_programs
from support.fixtures import forked_project  # noqa: F401
from support.terminal import list_imported_modules

LOCAL_PLAN, REMOTE_PLAN = "fix-the-parser-k3f9ab", "write-docs-77xq2m"
GIT_BASH_COMPLETION = "/usr/share/bash-completion/completions/git"
SHELLS = {
    "bash": ("bash --norc", f'source {GIT_BASH_COMPLETION}; eval "$(cleveragents completion bash)"'),
    "zsh": ("zsh -f", 'autoload -U compinit; compinit -u -D; eval "$(cleveragents completion zsh)"'),
    "fish": ("fish", "set fish_autosuggestion_enabled 0; cleveragents completion fish | source"),
}


@pytest.fixture(autouse=True)
def completion_sources(project):
    project.commit_files(
        {
            ".cleveragents/actions/a.yaml": "\ufeffname: tidy-imports # why\r\ndescription: Tidy, then sort\r\n",
            ".cleveragents/actions/b.yml": "name: 'team/release'\n",
            ".cleveragents/actions/c.yaml": "name: x$(reboot)\n",
            ".cleveragents/plans/long-gone-0a1b2c.yaml": "",
            "src/code.py": "",
        }
    )
    project.run_git("branch", f"cleveragents/{LOCAL_PLAN}")
    project.run_git("branch", "cleveragents/$(reboot)-abcdef")
    project.run_git("update-ref", f"refs/remotes/origin/cleveragents/{REMOTE_PLAN}", "HEAD")


def build_completion_env(line):
    words = {"COMP_WORDS": f"cleveragents {line}", "COMP_CWORD": str(line.count(" ") + 1)}
    return {"_CLEVERAGENTS_COMPLETE": "bash_complete", **words}


def test_completion_lists_the_values_of_each_parameter(project):
    for line, expected in {
        "plan ap": ["apply", "approve"],
        "plan diff ": [LOCAL_PLAN, REMOTE_PLAN],
        f"plan apply {LOCAL_PLAN} w": [REMOTE_PLAN],
        "plan prompt k3": ["k3f9ab"],
        "plan revert lo": ["long-gone-0a1b2c"],
        "validation attach x --plan f": [LOCAL_PLAN],
        "plan execute .cl": ["file,.cl"],
        f"plan diff {LOCAL_PLAN} s": ["file,s"],
        "plan diff -- sr": ["file,sr"],
        "plan use t": ["tidy-imports", "team/release", "task", "triage-issues"],
        "plan use x": [],
        "plan use builtin/ad": ["builtin/add-tests"],
        "action show local/t": ["local/tidy-imports"],
        "run --automation-profile ma": ["manual"],
        "run --sandbox ": ["auto", "off"],
        "run --base ma": ["main"],
        "config set plan.max_c": ["plan.max_cost"],
        "run ": [],
    }.items():
        completions = project.run_cli(env=build_completion_env(line), cwd=project.root / "src").stdout.split()
        assert [word.removeprefix("plain,") for word in completions] == expected, line


def test_completion_lists_sessions_with_their_titles(project, model):
    session = project.run_json("session", "create")["short_id"]
    model.queue_turns("Nothing.")
    project.run_cli("session", "tell", session, "What is new?")
    for line in ("session show ", f"chat --session {session[:2]}"):
        assert project.run_cli(env=build_completion_env(line), cwd=project.root / "src").stdout.split() == [
            f"plain,{session}"
        ]
    zsh_env = build_completion_env("session tell ") | {"_CLEVERAGENTS_COMPLETE": "zsh_complete"}
    assert project.run_cli(env=zsh_env).stdout.splitlines() == ["plain", session, "What is new?"]


def test_completion_outside_a_repo_prints_nothing(project, home):
    result = project.run_cli(env=build_completion_env("plan status "), cwd=home)
    assert (result.stdout.strip(), result.stderr) == ("", "")


@pytest.mark.parametrize("line", ["plan diff ", "plan use ", "session show "])
def test_completion_imports_only_click(project, line):
    modules = list_imported_modules(project, env=build_completion_env(line))
    assert modules & {"click", "pydantic", "pygit2", "ruamel", "rich"} == {"click"}


@pytest.mark.parametrize("shell", SHELLS)
def test_completion_in_a_real_shell_expands_on_tab(project, shell):
    require_programs(shell)
    command, setup = SHELLS[shell]
    env = {**os.environ, "TERM": "xterm", "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    with pexpect.spawn(command, cwd=project.root, env=env, encoding="utf-8", dimensions=(24, 200)) as tty:
        tty.sendline(f"{setup}; echo rea''dy")
        tty.expect_exact("ready")
        for keystrokes, expected_suffix in (
            ("cleveragents plan diff fix\t", "parser-k3f9ab"),
            ("agents plan use tid\t", "imports"),
        ):
            tty.send(keystrokes)
            tty.expect_exact(expected_suffix)
            tty.sendcontrol("u")
        if shell != "bash" or os.path.exists(GIT_BASH_COMPLETION):
            tty.send("git -C . agents plan diff wri\t")
            tty.expect_exact("docs-77xq2m")
            tty.sendcontrol("u")
        if shell != "bash":
            tty.send("cleveragents plan use t\t")
            tty.expect_exact("Tidy, then sort")
