"""The chat REPL: the prompt, streamed replies and slash commands."""

import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext, redirect_stdout, suppress
from functools import partial
from typing import Any, cast

import click
lazy from prompt_toolkit import PromptSession
lazy from prompt_toolkit.completion import WordCompleter
lazy from prompt_toolkit.history import InMemoryHistory
lazy from prompt_toolkit.key_binding import KeyBindings
lazy from prompt_toolkit.output import create_output
lazy from prompt_toolkit.shortcuts import CompleteStyle

from cleveragents.cli import base, output
from cleveragents.cli.interactive import get_pause_details, open_plan, open_with_ui
from cleveragents.cli.plan_runner import dispatch_plan
from cleveragents.cli.views import live, plans
from cleveragents.cli.views.sessions import print_messages
from cleveragents.core import signals
from cleveragents.core.errors import EXIT_INTERRUPTED, EXIT_USAGE, EXIT_WAITING, Error, NoSuchPlanError
from cleveragents.core.event_types import Event
from cleveragents.plans.local.options import MAX_TEXT_BYTES
from cleveragents.plans.review import PlanReview
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.chat import changes, chat_agent, store, turn
from cleveragents.services.chat.store import ChatSession
from cleveragents.services.plan_context import UserInterface
from cleveragents.tools.text import DecodedText

SLASH_COMMAND_PATTERN = re.compile(r"/([a-z]+)(\s.*)?", re.DOTALL)  # not a path, such as /etc/hosts
COMMAND_HELP = {
    "/diff": "Show the changes of this session's plan",
    "/apply": "Merge the plan into your branch",
    "/cancel": "Close the plan",
    "/status": "Show the plan's status",
    "/resume": "Resume the plan, if it has stopped",
    "/plans": "List this session's plans",
    "/model": "Show or set the model or actor that answers",
    "/usage": "Show the tokens used so far",
    "/help": "Show this help",
    "/exit": "Exit, as Ctrl-D does",
}
EXTRA_HELP = {
    "/...": "Any other `cleveragents plan` command, such as /log or /apply --squash",
    "Ctrl-C": "Stop a reply, or pause a plan",
    "Alt-Enter": "Start a new line",
    "Ctrl-R": "Search your messages",
}
DISPLAYED_EVENT_TYPES = ("tool_call", "tool_result", "retry", "compacting", "note", "undone")


class ReplyPrinter:
    """Prints the model's text to stdout, and its other events to stderr."""

    def __init__(self) -> None:
        # Text written to a pipe cannot be retracted if the request is retried.
        self._is_streaming = sys.stdout.isatty() and not output.is_structured()
        self._is_waiting = self._is_mid_line = False

    def __call__(self, event: Event) -> None:
        with suppress(OSError):  # a closed terminal or pipe must not lose the reply
            if event["type"] == "text" and self._is_streaming:
                self._write_text(event["text"])
            elif event["type"] == "reply":
                self._write_text("" if self._is_streaming or output.is_structured() else event["message"]["text"])
                self.close()
            elif event["type"] == "waiting" and self._is_streaming and output.get_format() == "rich":
                self.close()
                click.echo(output.style_cell(("thinking", "dim")), nl=False, color=True)
                self._is_waiting = True
            elif event["type"] in DISPLAYED_EVENT_TYPES and not event.get("interrupted"):
                self.close()
                for line in live.format_event(event):
                    output.print_status(*line)

    def close(self) -> None:
        self._write_text("\n" if self._is_mid_line else "")

    def _write_text(self, text: str) -> None:
        text = output.sanitize_text(text)
        click.echo(f"\r{' ' * 12}\r{text}" if self._is_waiting else text, nl=False)  # erases "thinking"
        self._is_waiting = False
        if text:
            self._is_mid_line = not text.endswith("\n")


def send_message(chat: ChatSession, text: str, in_repl: bool = False) -> dict[str, Any]:
    """Send `text` and run any changes that the model requests. Return the summary, the response and the last plan."""
    with closing(ReplyPrinter()) as printer:
        ask_approval = live.EventDisplay().ask_approval if base.is_interactive() else None
        answer = turn.send_message(chat, text, UserInterface(printer, choose=ask_approval))
    if not answer.text and not answer.change_requests:
        output.print_status(("The model's answer was empty.", "yellow"))
    results = [_execute_change(chat, change, in_repl) for change in answer.change_requests]
    return chat.build_summary() | {"response": answer.text, "plan": results[-1] if results else None}


def run_repl(chat: ChatSession) -> None:
    # With a structured format, stdout has only the session's details, printed on exit.
    with redirect_stdout(sys.stderr) if output.is_structured() else nullcontext():
        if base.is_interactive():
            _run_interactive_loop(chat)
        else:
            while line := read_piped_text(sys.stdin.buffer.readline):
                if not _handle_line(chat, line):
                    break
    output.print_result(chat.build_details())


def read_piped_text(read_bytes: Callable[[int], bytes]) -> str:
    """Read only enough bytes to detect whether the text exceeds `MAX_TEXT_BYTES`."""
    if not (text := DecodedText.from_bytes(read_bytes(4 * MAX_TEXT_BYTES + 4))):
        raise Error("bad_message", "Standard input is not text.", "Send the message as UTF-8.", EXIT_USAGE)
    return text.content


def _run_interactive_loop(chat: ChatSession) -> None:
    """Handle input lines until EOF. An error is printed, and does not end the loop."""
    actor_name = chat_agent.resolve_chat_actor(chat.repo, chat.transcript.actor).name
    greeting = f"about {chat.repo.root.name}. /help lists commands; Ctrl-D exits."
    output.print_wrapped((f"Chatting with {actor_name} ", "bold"), greeting)
    print_messages(output.TextPrinter(), chat.build_details()["messages"][-2:])
    for line in _read_input_lines(chat):
        try:
            if not _handle_line(chat, line):
                break
        except (signals.SignalInterrupt, click.Abort, Error) as error:
            # A plan converts every signal to an `Error`. SIGTERM and SIGHUP must still end the process.
            cause = error if isinstance(error, signals.SignalInterrupt) else error.__context__
            if isinstance(cause, signals.SignalInterrupt) and cause.signal_number in (signal.SIGTERM, signal.SIGHUP):
                raise
            if isinstance(error, Error):
                details = base.serialize_error(error, command_prefix="/")["error"]
                base.print_error(details, is_waiting=error.exit_code in (EXIT_WAITING, EXIT_INTERRUPTED))
            else:
                click.echo("\r", nl=False, err=True)  # overwrite the ^C that the terminal echoed
                output.print_status(("Stopped.", "yellow"))
    if chat.is_stored:
        output.print_status(("To resume: ", "bold"), f"cleveragents chat --session {chat.short_id}")


def _read_input_lines(chat: ChatSession) -> Iterator[str]:
    # The history is built from stored sessions, so it is redacted, and is deleted with them.
    history = InMemoryHistory()
    for other in [*(other for other in store.list_sessions(chat.repo)[-5:] if other.id != chat.id), chat]:
        with suppress(Error):
            for message in other.read_journal().transcript.messages:
                if message["role"] == "user":
                    history.append_string(output.sanitize_text(message["text"]))
    key_bindings = KeyBindings()
    key_bindings.add("escape", "enter")(lambda key_event: key_event.current_buffer.insert_text("\n"))
    prompt: PromptSession[str] = PromptSession(
        [("bold", "> ")],
        history=history,
        key_bindings=key_bindings,
        completer=WordCompleter(list(COMMAND_HELP), meta_dict=COMMAND_HELP, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_suspend=True,
        output=create_output(sys.stderr),
    )
    while True:
        output.print_status()
        try:
            yield prompt.prompt(handle_sigint=False)
        except KeyboardInterrupt:
            output.print_status(("Ctrl-D exits.", "dim"))
        except EOFError:
            return


def _handle_line(chat: ChatSession, line: str) -> bool:
    """Run a slash command or send a message. Return False if the REPL should exit."""
    base.ErrorContext.plan = None
    if command := SLASH_COMMAND_PATTERN.fullmatch(line.rstrip()):
        if command[1] in ("exit", "quit"):
            return False
        _run_slash_command(chat.read_journal(), command[1], command[2] or "")
    elif line.strip():
        send_message(chat, line, in_repl=True)
    return True


def _run_slash_command(chat: ChatSession, name: str, argument_text: str) -> None:
    try:
        args = shlex.split(argument_text)
    except ValueError as error:
        raise base.UsageError(f"/{name}: {error}.", "Quote its arguments as in a shell.") from None
    printer = output.TextPrinter()
    if name == "help":
        printer.print_table([], (COMMAND_HELP | EXTRA_HELP).items())
    elif name == "plans":
        if summaries := [PlanReview(plan).build_summary() for plan in changes.list_session_plans(chat)]:
            plans.print_plan_table(printer, summaries)
        else:
            printer.print_line("No plans yet. Ask for a change to start one.")
    elif name == "usage":
        printer.print_line(plans.format_usage(chat.transcript.agent_state.usage))
    elif name == "model":
        if args:
            chat_agent.configure_session(chat, actor=argument_text.strip())
        printer.print_line(chat_agent.resolve_chat_actor(chat.repo, chat.transcript.actor).name)
    else:
        _run_plan_command(chat, name, args)


def _run_plan_command(chat: ChatSession, name: str, args: list[str]) -> None:
    """Run `cleveragents plan <name>` on the session's plan, unless `args` names another."""
    root = click.get_current_context().find_root()
    group = cast(click.Group, cast(click.Group, root.command).commands["plan"])
    if not (command := group.get_command(root, name)):
        hint = "/help lists them. To send that as a message, start it with a space."
        raise base.UsageError(f"There is no command /{name}.", hint)
    parse = partial(command.make_context, f"/{name}", help_option_names=root.help_option_names)
    settings = output.OutputSettings.format, output.OutputSettings.trace_json
    try:
        if _is_plan_omitted(chat, command, args, parse):
            if not (plan := changes.find_current_plan(chat)):
                raise NoSuchPlanError("This session has no plan yet.", f"Ask for a change, or name one: /{name} PLAN.")
            args = [plan.name, *args]
        with parse(args) as context:
            exit_code = command.invoke(context)
    except click.exceptions.Exit as exit_request:
        exit_code = exit_request.exit_code
    except click.ClickException as error:
        raise base.UsageError(error.format_message(), f"See /{name} --help.") from None
    finally:
        output.OutputSettings.format, output.OutputSettings.trace_json = settings
    if exit_code and not base.is_interactive():
        raise click.exceptions.Exit(exit_code)


def _is_plan_omitted(chat: ChatSession, command: click.Command, args: list[str], parse: Callable[..., Any]) -> bool:
    """Return whether `args` omits PLAN. Its default, the repo's only open plan, may not be this session's."""
    arguments = [param for param in command.params if isinstance(param, click.Argument)]
    if not arguments or not (arguments[0].metavar or "").startswith(("[PLAN", "PLAN")):
        return False
    try:
        params = parse(args[: args.index("--")] if "--" in args and arguments[1:] else [*args]).params
    except click.MissingParameter:
        return True
    if not (first_value := params[str(arguments[0].name)]) or not arguments[1:]:
        return not first_value
    try:
        return not PlanStore(chat.repo).find_plan(first_value)
    except Error as error:
        return isinstance(error, NoSuchPlanError)  # the value is the next argument, such as a path


def _execute_change(chat: ChatSession, change: changes.ChangeRequest, in_repl: bool) -> dict[str, Any]:
    if (plan := changes.send_to_open_plan(chat, change)) and plan.is_running:
        output.print_status(f"Plan {plan.name} is running, and will get this at its next turn.")
    else:
        manager = open_plan(plan) if plan else open_with_ui(partial(changes.start_plan, chat, change))
        plan = dispatch_plan(manager, lambda context: None, {})
    details = PlanReview(plan).build_details() | get_pause_details(plan)
    if not output.is_structured():
        plans.print_plan(printer := output.TextPrinter(), details, show_next_steps=not in_repl)
        if in_repl and plan.state == "complete":
            printer.print_line("\n", ("Next: ", "bold"), "/diff, then /apply or /cancel. Or describe what to change.")
    return details
