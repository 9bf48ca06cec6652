"""The `completion` command, which prints a shell completion script."""

import click
lazy from click.shell_completion import get_completion_class

from cleveragents.cli import base, output

PROGRAM_NAMES = ("cleveragents", "agents")
# Each shell's git completion delegates an unknown subcommand to a function or program with this name.
GIT_COMPLETION_SCRIPTS = {
    "bash": """
_git_agents() {
    local at=${__git_cmd_idx:-1}
    local COMP_WORDS=("${COMP_WORDS[@]:at}") COMP_CWORD=$((COMP_CWORD - at))
    compopt +o nospace
    _cleveragents_completion cleveragents
}""",
    "zsh": "\n_git-agents() { _cleveragents_completion }",
    "fish": """
complete --no-files --command git-agents --wraps cleveragents
# Some versions of fish fail to find git's other commands by themselves.
complete --no-files --command git --condition '__fish_git_using_command agents' \\
    --arguments '(__fish_git_complete_custom_command agents)'""",
}


@click.command("completion", cls=base.CliCommand)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(context: click.Context, shell: str) -> None:
    """Print the script that enables tab completion in your shell.

    \b
    In ~/.bashrc:
      eval "$(cleveragents completion bash)"
    In ~/.zshrc, after compinit:
      eval "$(cleveragents completion zsh)"
    In ~/.config/fish/config.fish:
      cleveragents completion fish | source
    """
    completion_class, root_command = get_completion_class(shell), context.find_root().command
    assert completion_class
    completers = (completion_class(root_command, {}, name, f"_{name.upper()}_COMPLETE") for name in PROGRAM_NAMES)
    script = "\n".join(completer.source() for completer in completers)
    # click's fish script truncates a description at its first comma.
    script = script.replace('string split ","', 'string split --max 1 ","') + GIT_COMPLETION_SCRIPTS[shell]
    output.print_text_result({"shell": shell, "script": script}, script)
