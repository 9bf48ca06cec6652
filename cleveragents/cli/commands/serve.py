"""Commands that serve plans to other programs: serve and mcp."""

import os
import re
import sys
from contextlib import suppress
from typing import Any
lazy import secrets
lazy import threading
lazy import webbrowser

import click

from cleveragents.cli import base, output
from cleveragents.cli.options import add_options, parse_settings
from cleveragents.core import signals
from cleveragents.core.errors import EXIT_USAGE, Error
lazy from cleveragents.api import Client
lazy from cleveragents.core import redaction
lazy from cleveragents.server import app, guard, mcp

TOKEN_ENV_VAR = "CLEVERAGENTS_SERVE_TOKEN"
SERVER_PLAN_OPTIONS = (
    click.option("--sandbox", metavar="auto|off", help="How the plans that the server starts are confined."),
    click.option("--network/--no-network", default=None, help="Let their commands use the network."),
    click.option("--automation-profile", metavar="NAME", help="When those plans ask for approval."),
    click.option("--max-turns", metavar="N", help="The maximum model calls that a caller can allow a plan."),
    click.option("--max-cost", metavar="USD", help="The maximum cost that a caller can allow a plan."),
    click.option("--max-time", metavar="DURATION", help="The maximum run time that a caller can allow a plan."),
)


@click.command("serve", cls=base.CliCommand)
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="The default, 0, is any free port.")
@click.option("--open/--no-open", "opens", default=None, help="Open a browser.  [default: on a terminal]")
@add_options(*SERVER_PLAN_OPTIONS)
def serve_http(port: int, opens: bool | None, **options: Any) -> None:
    """Review plans in a browser, and serve the HTTP API.

    It listens on 127.0.0.1 only, and needs the token that it prints. To choose the token, set CLEVERAGENTS_SERVE_TOKEN.
    """
    user_token = os.environ.pop(TOKEN_ENV_VAR, "").strip()  # removed so that no plan inherits it
    if user_token and not re.fullmatch(r"[!-~]{16,500}", user_token):
        message = f"{TOKEN_ENV_VAR} must be 16 to 500 ASCII characters, with no spaces."
        raise Error("bad_token", message, "Generate one with `openssl rand -hex 24`, or unset it.", EXIT_USAGE)
    client, credentials = _create_client(options), guard.ServerCredentials(user_token or secrets.token_urlsafe(32))
    redaction.register_secret(TOKEN_ENV_VAR, credentials.token)
    listener = app.create_listener(port)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    link = f"{url}/#code={credentials.create_login_code()}"
    result = {"url": url, "link": link, "token": None if user_token else credentials.token}
    token_text = f"as in {TOKEN_ENV_VAR}" if user_token else credentials.token
    note = "The link signs one browser in, once. Ctrl-C stops the server; plans keep running."
    output.print_text_result(result, "Review page: ", (link, "cyan"), f"\nToken:       {token_text}\n", (note, "dim"))
    sys.stdout.flush()
    # Without a desktop, `webbrowser` would start a text browser in this terminal.
    has_desktop = sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if opens or (opens is None and has_desktop and sys.stdout.isatty()):
        browser_link = f"{url}/#code={credentials.create_login_code()}"
        threading.Thread(target=webbrowser.open, args=[browser_link], daemon=True).start()
    with suppress(signals.SignalInterrupt):
        app.serve_http(client, listener, credentials)


@click.command("mcp", cls=base.CliCommand)
@click.option("--repo", type=click.Path(exists=True, file_okay=False), help="The repo, if not the current one.")
@click.option("--allow-apply", is_flag=True, help="Let the client apply plans that are not flagged.")
@click.option("--allow-approvals", is_flag=True, help="Let the client approve and deny requests on your behalf.")
@add_options(*SERVER_PLAN_OPTIONS)
def serve_mcp(repo: str | None, allow_apply: bool, allow_approvals: bool, **options: Any) -> None:
    """Serve plans over MCP on standard input and output, for an editor or another agent."""
    os.chdir(repo or ".")
    client = _create_client(options, may_apply=allow_apply, may_approve=allow_approvals)
    with suppress(signals.SignalInterrupt):
        mcp.serve_mcp(client)


def _create_client(options: dict[str, Any], **permissions: bool) -> Client:
    settings = parse_settings(options)
    return Client(base.open_repo(show_notices=False).root, settings, **permissions)
