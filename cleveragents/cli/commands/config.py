"""Commands for settings: config and trust."""

import os
from typing import Any

import click
lazy import tomlkit

from cleveragents.cli import base, output
from cleveragents.core.errors import EXIT_USAGE, Error, UntrustedError
lazy from cleveragents.core import config, files
lazy from cleveragents.core.config import SETTING_SPECS, Config
lazy from cleveragents.definitions import trust
lazy from cleveragents.definitions.registry import DefinitionRegistry
lazy from cleveragents.services.maintenance.setup import initialize_config
lazy from cleveragents.services.workers.worker import write_workflow

repo_option = click.option("--repo", "in_repo", is_flag=True, help="Use the repo's .cleveragents/config.toml.")


@click.group("config", cls=base.CliGroup)
def config_group() -> None:
    """Read and change settings."""


@config_group.command("list")
def list_settings() -> None:
    """Show every setting, and where its value comes from."""
    settings, entries = _load_config(), []
    for key in dict.fromkeys([*SETTING_SPECS, *settings.user_values]):
        source, value = next(settings.iter_sources(key))
        entries.append({"key": key, "source": source, "value": value})
    rows = [[entry["key"], _format_value(entry["value"]), entry["source"]] for entry in entries]
    output.print_table_result(entries, ["KEY", "VALUE", "FROM"], rows)


@config_group.command("get")
@click.argument("key")
@click.option("--verbose", "-v", is_flag=True, help="Show each source that sets it. The first takes precedence.")
def get_setting(key: str, verbose: bool) -> None:
    """Print one setting."""
    config.require_setting(key, "config get")
    sources = [{"source": source, "value": value} for source, value in _load_config().iter_sources(key)]
    rows = [[item["source"], _format_value(item["value"])] for item in sources]
    if verbose:
        output.print_table_result({"key": key, **sources[0], "chain": sources}, [], rows)
    else:
        output.print_text_result({"key": key, **sources[0]}, rows[0][1])


@config_group.command("set")
@click.argument("key")
@click.argument("value")
@repo_option
def set_setting(key: str, value: str, in_repo: bool) -> None:
    """Set a key in your user config file."""
    _write_setting(key, value, in_repo)


@config_group.command("unset")
@click.argument("key")
@repo_option
def unset_setting(key: str, in_repo: bool) -> None:
    """Remove a key from your user config file."""
    _write_setting(key, None, in_repo)


@click.command("trust", cls=base.CliCommand)
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def trust_repo(yes: bool) -> None:
    """Grant the permissions that this repo's config and definitions request, for their current contents only."""
    repo = base.open_repo()
    config_requests = trust.list_config_requests(Config(repo.root))
    requests = trust.filter_untrusted(repo, [*config_requests, *trust.list_registry_requests(DefinitionRegistry(repo))])
    listing = trust.format_requests(requests)
    if requests and not yes and not base.ask_confirmation(f"This repo asks for:{listing}\nAllow it?"):
        raise UntrustedError(f"This repo asks for:{listing}", "Allow it with `cleveragents trust --yes`.")
    trust.grant_trust(repo, (request.digest for request in requests))
    trusted = [{"source": request.source, "powers": request.permissions} for request in requests]
    output.print_text_result({"trusted": trusted}, f"Trusted:{listing}" if requests else "Nothing needs trust.")


@click.command("init", cls=base.CliCommand)
@click.option("--ci", type=click.Choice(["github", "gitea", "gitlab"]), help="Also write a CI job that runs a worker.")
def init_repo(ci: str | None) -> None:
    """Write .cleveragents/config.toml, so that this repo's tests check every plan."""
    path, checks, is_new = initialize_config(root := base.open_repo().root)
    workflow = str(write_workflow(root, ci)) if ci else None
    file = os.path.relpath(path)
    lines = [f"Wrote {file}. Commit it to share it." if is_new else f"{file} exists, and was left as it is."]
    hint = "It sets no checks. Add your test command: cleveragents config set --repo plan.checks 'CMD'"
    lines.append(f"Plans must pass: {'; '.join(checks)}" if checks else hint)
    if workflow:
        lines.append(f"The worker is {os.path.relpath(workflow)}. Its first lines say what to set.")
    result = {"file": str(path), "checks": checks, "created": is_new, "workflow": workflow}
    output.print_text_result(result, "\n".join(lines))


def _load_config() -> Config:
    try:
        root = base.open_repo().root
    except Error:
        root = None
    return Config(root)


def _write_setting(key: str, text: str | None, in_repo: bool) -> None:
    value = None if text is None else config.parse_setting(key, text, "config set")
    repo = base.open_repo() if in_repo else None
    if repo and text is not None and config.require_setting(key, "").allowed_in_repo == "never":
        raise Error("bad_config", f"A repo's config cannot set {key}.", "Omit --repo.", EXIT_USAGE)
    path = repo.root / config.REPO_CONFIG_PATH if repo else config.get_user_config_path().resolve()
    if repo and path.resolve() != path:
        raise Error("bad_config", f"{path} is reached through a link.", "Make it a regular file.", EXIT_USAGE)
    try:
        document: Any = tomlkit.parse(config.read_text(path) if path.exists() else "")
    except tomlkit.exceptions.TOMLKitError as error:
        raise Error("bad_config", f"{path}: {error}", "Correct the TOML there.", EXIT_USAGE) from None
    # The file may spell the key differently, as in `[Plan] max-turns`.
    spellings = [names for names, _ in config.walk_table(document.unwrap()) if config.normalize_key(names) == key]
    if not spellings:
        config.require_setting(key, "config unset")
    for *sections, name in spellings or ([] if text is None else [tuple(key.split("."))]):
        table = document
        for section in sections:
            if not isinstance(table := table.setdefault(section, {}), dict):
                raise Error("bad_config", f"{path}: {section} is not a table.", "Correct the TOML there.", EXIT_USAGE)
        if text is None:
            del table[name]
        else:  # a duration is more readable as typed than in seconds
            table[name] = text if config.require_setting(key, "").parser is config.parse_seconds else value
    if not repo and not path.exists():  # it can contain an API key command, so only its owner may read it
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    newline = "\r\n" if path.exists() and b"\r\n" in path.read_bytes() else "\n"
    files.write_atomically(path, tomlkit.dumps(document).replace("\n", newline).encode())
    if repo and text is not None:
        trust.grant_trust(repo, [trust.create_setting_request(key, value).digest])
    message = f"Removed {key} from {path}." if text is None else f"Set {key} in {path}."
    output.print_text_result({"key": key, "value": value, "file": str(path)}, message)


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    return "" if value is None else str(value)
