"""Replacement of each `{{ name }}` in a shell command with a variable reference, quoted for its context."""

import re

from cleveragents.tools.permissions.paths import ToolCallError

PLACEHOLDER_PATTERN = re.compile(r"\{\{\s*(\w+)\s*\}\}")
HEREDOC_PATTERN = r"<<-?[ \t]*(?P<quoted>['\"\\]?)(?P<end>\w+)['\"]?"
EXPANSION_PATTERN = r"\\.|\$\(\(|\$\(|`"
COMMAND_TOKEN_PATTERN = rf"{EXPANSION_PATTERN}|\(\(|[()'\"\n]|(?<![^\s;])#[^\n]*|<<<|{HEREDOC_PATTERN}"
# By opening token: the pattern of special tokens, the closing token, and the format of a variable reference.
QUOTING_CONTEXTS = {
    "": (COMMAND_TOKEN_PATTERN, None, '"${%s}"'),
    "(": (COMMAND_TOKEN_PATTERN, ")", '"${%s}"'),
    "`": (COMMAND_TOKEN_PATTERN, "`", '"${%s}"'),
    "'": ("'", "'", "'\"${%s}\"'"),
    '"': (rf'{EXPANSION_PATTERN}|"', '"', "${%s}"),
    "((": (rf"{EXPANSION_PATTERN}|\)\)", "))", "${%s}"),
    "<<": (EXPANSION_PATTERN, None, "${%s}"),
}


def substitute_placeholders(command: str, env: dict[str, str], quoting_context: str = "") -> str:
    pieces: list[str] = []
    context_stack, position = [quoting_context], 0
    pending_heredocs: list[re.Match[str]] = []  # their bodies start on the next line
    while True:
        token_pattern, closing_token, variable_format = QUOTING_CONTEXTS[context_stack[-1]]
        pattern = re.compile(f"{PLACEHOLDER_PATTERN.pattern}|{token_pattern}", re.DOTALL)
        if not (match := pattern.search(command, position)):
            return "".join([*pieces, command[position:]])
        token = match[0]
        replacement = variable_format % _get_variable_name(match[1], env, context_stack[-1]) if match[1] else token
        pieces += [command[position : match.start()], replacement]
        position = match.end()
        if token == closing_token:
            context_stack.pop()
        elif token.removeprefix("$") in QUOTING_CONTEXTS:
            context_stack.append(token.removeprefix("$"))
        elif match.groupdict().get("end"):
            pending_heredocs.append(match)
        while token == "\n" and pending_heredocs:
            opening = pending_heredocs.pop(0)
            end = re.compile(rf"^\t*{opening['end']}$\n?|\Z", re.MULTILINE).search(command, position)
            assert end
            body, position = command[position : end.start()], end.end()
            if opening["quoted"] and PLACEHOLDER_PATTERN.search(body):
                raise ToolCallError(f"Placeholders do not expand inside {opening[0]}. Read $ARG_NAME there instead.")
            pieces += [substitute_placeholders(body, env, "<<"), end[0]]


def _get_variable_name(argument: str, env: dict[str, str], quoting_context: str) -> str:
    if (name := f"ARG_{argument.upper()}") not in env:
        raise ToolCallError(f"The command needs {argument}, which is missing or too long.")
    # In an arithmetic context, the shell evaluates a variable's text as an expression.
    if quoting_context == "((" and not re.fullmatch(r"-?\d+", env[name], re.ASCII):
        raise ToolCallError(f"The command calculates with {argument}, which must be an integer.")
    return name
