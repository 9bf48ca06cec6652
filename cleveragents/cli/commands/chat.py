"""Chat commands: chat and session."""

import sys
from typing import Any, BinaryIO
lazy import json

import click

from cleveragents.cli import base, output
from cleveragents.cli.options import add_options
from cleveragents.core.errors import EXIT_USAGE, Error
lazy from cleveragents.cli import chat_repl
lazy from cleveragents.cli.views.sessions import print_session
lazy from cleveragents.services.chat import chat_agent, store, transfer
lazy from cleveragents.services.chat.store import ChatSession

session_argument = click.argument("name", metavar="SESSION")
add_chat_options = add_options(
    click.option("--model", metavar="P/M", help="The model that answers and runs the session's plans."),
    click.option("--actor", metavar="NAME", help="The actor that answers and runs the session's plans."),
    click.option("--check", "checks", metavar="CMD", multiple=True, help="A command that plans must pass. Repeatable."),
)


@click.command("chat", cls=base.CliCommand)
@click.option("--session", "name", metavar="SESSION", help="Resume this session.")
@click.option("--continue", "-c", "latest", is_flag=True, help="Resume the most recently used session.")
@add_chat_options
def start_chat(name: str | None, latest: bool, **settings: Any) -> None:
    """Chat about the repo. Each change is a plan, which you can diff and apply from the chat.

    With no terminal, each line of standard input is a message or a /command.
    """
    if name is not None and latest:
        raise base.UsageError("--session and --continue cannot be used together.", "Choose one.")
    repo = base.open_repo()
    if latest:
        chat = store.get_latest_session(repo)
    else:
        chat = ChatSession(repo) if name is None else store.find_session(repo, name)
    _configure_chat(chat.read_journal(), **settings)
    chat_repl.run_repl(chat)


@click.group("session", cls=base.CliGroup)
def session_group() -> None:
    """Manage, script and share chat sessions.

    SESSION is an id, a short id, or a unique prefix of one.
    """


@session_group.command("create")
@add_chat_options
def create_session(**settings: Any) -> None:
    """Start a session with no messages, and print its id."""
    _configure_chat(chat := ChatSession(base.open_repo()), **settings)
    with chat.lock_journal() as events:
        chat.emit_settings(events)
    output.print_text_result(chat.build_summary(), chat.id)


@session_group.command("tell")
@session_argument
@click.argument("text")
@add_chat_options
def send_session_message(name: str, text: str, **settings: Any) -> None:
    """Send one message, and print the answer. With -, TEXT is read from standard input."""
    _configure_chat(chat := _find_session(name).read_journal(), **settings)
    message = chat_repl.read_piped_text(sys.stdin.buffer.read) if text == "-" else text
    output.print_result(chat_repl.send_message(chat, message))


@session_group.command("list")
def list_sessions() -> None:
    """List sessions, with the most recently used last."""
    summaries, rows = [], []
    for chat in store.list_sessions(base.open_repo()):
        try:
            summaries.append(chat.load_summary())
        except Error as error:
            output.print_status((f"Session {chat.short_id} cannot be read. {error.message} {error.hint}", "yellow"))
    for summary in summaries:
        token_count = summary["usage"]["input_tokens"] + summary["usage"]["output_tokens"]
        counts = [f"{count:,}" for count in (summary["message_count"], token_count, len(summary["plans"]))]
        rows.append([summary["short_id"], summary["updated"][:10], *counts, summary["title"]])
    headers = ["ID", "UPDATED", "MESSAGES", "TOKENS", "PLANS", "TITLE"]
    output.print_table_result(summaries, headers, rows, "No sessions. Start one with: cleveragents chat")


@session_group.command("show")
@session_argument
def show_session(name: str) -> None:
    """Show a session's messages in order, and the tokens that it has used."""
    details = _find_session(name).read_journal().build_details()
    output.print_result(details, lambda printer: print_session(printer, details))


@session_group.command("export")
@session_argument
@click.option("--output", "-o", "file", type=click.Path(dir_okay=False), help="Write this file, not standard output.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
def export_session(name: str, file: str | None, force: bool) -> None:
    """Write a session as JSON, with a schema version and a checksum. Credentials and tool output are omitted."""
    data = transfer.export_session(chat := _find_session(name).read_journal())
    if file in (None, "-"):
        output.print_json(data, indent=2)
        return
    try:
        with open(str(file), "w" if force else "x", encoding="utf-8") as stream:
            stream.write(json.dumps(data, indent=2) + "\n")
    except FileExistsError:
        raise Error("file_exists", f"{file} exists.", "Name another file, or add --force.", EXIT_USAGE) from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise base.UsageError(f"{file} cannot be written: {error.strerror}.", "Name another file.") from None
    output.print_text_result({"id": chat.id, "file": file, "checksum": data["checksum"]}, f"Wrote {file}.")


@session_group.command("import")
@click.argument("file", type=click.File("rb"))
def import_session(file: BinaryIO) -> None:
    """Create a session from an exported one, and print its id. With -, FILE is standard input."""
    chat = transfer.import_session(base.open_repo(), file, file.name)
    output.print_text_result(chat.build_summary(), chat.id)


@session_group.command("delete")
@session_argument
def delete_session(name: str) -> None:
    """Delete a session. Its plans are kept."""
    (chat := _find_session(name)).delete_session()
    output.print_text_result({"id": chat.id, "deleted": True}, f"Deleted session {chat.short_id}.")


def _find_session(name: str) -> ChatSession:
    return store.find_session(base.open_repo(), name)


def _configure_chat(chat: ChatSession, model: str | None, actor: str | None, checks: tuple[str, ...]) -> None:
    if model is not None and actor is not None:
        raise base.UsageError("--model and --actor cannot be used together.", "An actor names its own model.")
    if "" in (model, actor):
        raise base.UsageError(f"{'--model' if model == '' else '--actor'} is empty.", "Name one, or omit the option.")
    if model or actor or checks:
        chat_agent.configure_session(chat, model, actor, list(checks))
