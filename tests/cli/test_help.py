import re
import shlex

import click
import pytest
from support.cli_driver import Project
from support.fixtures import forked_project  # noqa: F401
from support.terminal import list_imported_modules, run_in_terminal, strip_color

from cleveragents.cli import help
from cleveragents.cli.main import cli


def iter_commands(command=cli, words=()):
    yield words, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_commands(subcommand, (*words, name))


def test_help_starts_with_five_commands_and_examples(project):
    start_section, examples = project.run_cli("--help").stdout.partition("Start here:\n")[2].split("\n\n")[:2]
    names = [re.split(r"  +", line)[1] for line in start_section.splitlines() if not line.startswith("   ")]
    assert names == ["run", "plan list", "plan status", "plan diff", "plan apply"]
    assert examples.startswith("Examples:\n  cleveragents run ")
    assert "Examples:\n  cleveragents plan " in project.run_cli("plan", "--help").stdout
    assert project.run_cli("help", "plan", "diff").stdout == project.run_cli("plan", "diff", "-h").stdout


@pytest.mark.parametrize("words", help.SECTIONS)
def test_help_assigns_every_command_to_a_section(words):
    assert help.DEFAULT_SECTION not in dict(help.iter_sections(cli.commands.get(words, cli), words))


def test_help_examples_parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "crash.log").touch()
    for words, examples in help.EXAMPLES.items():
        for example in examples:
            args, command = shlex.split(re.split("[<|]", example)[0]), cli
            while isinstance(command, click.Group):
                command = command.commands[args.pop(0)]
            assert example.startswith(words)
            assert not command.make_context(command.name, args).args


@pytest.mark.parametrize("columns", [50, 80])
def test_help_fits_terminal_width_without_truncation(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    for words, _ in iter_commands():
        context = cli.make_context("cleveragents", ["plan"])
        for word in words:
            command = context.command.commands[word]
            context = command.context_class(command, context, word)
        text = context.get_help()
        overlong_lines = [
            line for line in text.splitlines() if len(line) > columns and not line.startswith("  cleveragents")
        ]
        assert not overlong_lines, words
        assert not re.search(r"[a-z]\.\.\.\n", text), words


@pytest.mark.parametrize(("args", "hint"), [(["diff"], "`cleveragents plan diff`"), (["fix it"], 'run "GOAL"')])
def test_missing_command_prefix_is_named_in_the_hint(project, args, hint):
    assert hint in project.run_json(*args, exit_code=2)["error"]["hint"]


def test_help_imports_only_click(project):
    slow_modules = {"pydantic", "pygit2", "rich", "fastapi", "opentelemetry", "subprocess", "shutil"}
    assert list_imported_modules(project, "--help") & {"click", *slow_modules} == {"click"}


def test_table_in_narrow_terminal_wraps_without_truncation(project):
    description = "Teach the 解析器 to accept trailing commas in lists and in calls"
    project.write_files(
        {".cleveragents/actions/a.yaml": f"name: teach\ndescription: {description}\ndefinition_of_done: Taught\n"}
    )
    for columns in (24, 40, 80):
        for args in (["config", "list"], ["action", "list"]):
            screen = strip_color(run_in_terminal(project, *args, columns=columns)[1])
            assert max(len(line) + 3 * ("解析器" in line) for line in screen.splitlines()) <= columns
            assert args[0] != "action" or "NAME" in screen
            assert args[0] != "action" or {"local/teach", *description.split()} <= set(screen.split())


def test_error_wraps_between_words_and_keeps_command_on_one_line(project):
    screen = strip_color(run_in_terminal(project, "plan", "status", columns=40)[1])
    assert max(map(len, screen.splitlines())) <= 40
    assert '`cleveragents run "GOAL"`' in screen
    assert screen.split() == project.run_cli("plan", "status", exit_code=2).stderr.split()


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}, {"TERM": "dumb"}])
def test_color_is_disabled_by_no_color_or_dumb_terminal(project, env):
    for args in (["--help"], ["config", "list"], ["plan", "status"]):
        assert ("\x1b[" in run_in_terminal(project, *args, env=env)[1]) == (not env)


@pytest.mark.parametrize("args", [["--help"], ["config", "list"], ["config", "list", "--format", "table"]])
def test_closed_pipe_exits_without_a_message(project, args):
    with Project.start_cli(project, *args) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)
