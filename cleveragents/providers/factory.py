"""Create a provider from a model name and the user's settings. Importing this module loads no SDK."""

import os
import re
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

from cleveragents.core import redaction
from cleveragents.core.errors import EXIT_USAGE, Error, NoKeyError
from cleveragents.core.imports import optimize_imports
from cleveragents.providers.endpoint import VENDORS, Endpoint
from cleveragents.providers.protocol import Provider
lazy from cleveragents.providers.sdk_provider import SdkProvider
lazy from cleveragents.providers.transport import SdkTransport

KEY_COMMAND_TIMEOUT_SECONDS = 120  # long enough to unlock a password manager
LOCAL_SERVER_HINT = "set OPENAI_BASE_URL (such as http://127.0.0.1:8080/v1) and pass --model openai/NAME"
NO_KEY_HINT = "Set {}, or provider.key_command. For a local server, " + LOCAL_SERVER_HINT + "."

_key_command_lock = threading.Lock()


@dataclass(frozen=True)
class NamedProvider:
    """An OpenAI-compatible server with its own name and API key."""

    base_url: str
    key_env: str | None = None
    key_command: str | None = None
    api: str | None = None  # "responses" or "chat"


PRESET_PROVIDERS = {
    "ollama": NamedProvider("http://127.0.0.1:11434/v1"),
    "openrouter": NamedProvider("https://openrouter.ai/api/v1", key_env="OPENROUTER_API_KEY"),
}


@dataclass(frozen=True)
class ProviderSettings:
    base_url: str | None = None
    api: str | None = None  # "responses" or "chat"
    key_command: str | None = None
    timeout: float = 300  # seconds without data before a request times out
    retries: int = 5
    max_output_tokens: int | None = None
    named_providers: Mapping[str, NamedProvider] = field(default_factory=dict)


def get_provider_names(settings: ProviderSettings) -> set[str]:
    """Return the valid values of `provider` in `provider/model`."""
    return {*VENDORS, *PRESET_PROVIDERS, *settings.named_providers}


def has_configured_vendor(settings: ProviderSettings) -> bool:
    """Return whether any vendor has an API key, a key command, or a base URL, which may need no key."""
    values = (_get_vendor_variable(vendor, "API_KEY") or _get_configured_url(vendor, settings) for vendor in VENDORS)
    return bool(settings.key_command) or any(values)


def select_model(model: str | None, settings: ProviderSettings) -> str:
    """Return `model`, or the default model, as `provider/name`. Raise if it has no API key or server."""
    if not model:
        vendor = _get_default_vendor(settings)
        model = f"{vendor}/{VENDORS[vendor].default_model}"
    _resolve_endpoint(model, settings)
    return model


def create_provider(model: str, settings: ProviderSettings, temperature: float | None = None) -> Provider:
    """Return a provider for a new conversation. It sends nothing before the first `generate_reply` call."""
    endpoint = _resolve_endpoint(model, settings)
    with optimize_imports():
        transport = SdkTransport(endpoint, settings.timeout, settings.retries)
    return SdkProvider(endpoint, transport, settings.max_output_tokens, temperature)


def find_api_key(vendor: str, settings: ProviderSettings) -> str | None:
    """Return the API key for requests to `vendor`, or None if there is none."""
    if provider := _find_named_provider(vendor, settings):
        if provider.key_env and (key := os.environ.get(provider.key_env, "").strip()):
            return _validate_key(key, provider.key_env)
        command = provider.key_command
        return _load_command_key(command, f"providers.{vendor}.key_command") if command else None
    if key := _get_vendor_variable(vendor, "API_KEY"):
        return _validate_key(key, f"{vendor.upper()}_API_KEY")
    if not settings.key_command:
        return None
    key = _load_command_key(settings.key_command, "provider.key_command")
    # The command prints one key, which must not be sent to the other vendor.
    return key if _get_custom_url(vendor, settings) or _detect_key_vendor(key) == vendor else None


def _resolve_endpoint(model: str, settings: ProviderSettings) -> Endpoint:
    vendor, _, name = model.partition("/")
    if vendor not in get_provider_names(settings) or not name.strip():
        formats = ", ".join(f"{provider}/NAME" for provider in sorted(get_provider_names(settings)))
        hint = f"Write one of {formats}. A [providers.NAME] table in your own config adds a server."
        raise Error("bad_model", f"{model!r} does not name a provider and a model.", hint, EXIT_USAGE)
    if named_provider := _find_named_provider(vendor, settings):
        return _create_named_endpoint(vendor, name, named_provider, find_api_key(vendor, settings))
    _validate_api(settings.api, "provider.api")
    url, key = _get_custom_url(vendor, settings), find_api_key(vendor, settings)
    if not url and not key:
        raise NoKeyError(f"There is no API key for {model}.", NO_KEY_HINT.format(f"{vendor.upper()}_API_KEY"))
    api = "messages" if vendor == "anthropic" else settings.api or ("chat" if url else "responses")
    url = url or _get_configured_url(vendor, settings) or VENDORS[vendor].url
    return Endpoint(vendor, name, api, url, key, key_settings=f"{vendor.upper()}_API_KEY or provider.key_command")


def _find_named_provider(provider_name: str, settings: ProviderSettings) -> NamedProvider | None:
    return settings.named_providers.get(provider_name) or PRESET_PROVIDERS.get(provider_name)


def _create_named_endpoint(alias: str, model: str, provider: NamedProvider, key: str | None) -> Endpoint:
    table = f"providers.{alias}"
    if alias in VENDORS:
        hint = "Give the table another name, or set provider.base_url instead."
        raise Error("bad_setting", f"[{table}] uses the name of a built-in provider.", hint, EXIT_USAGE)
    _validate_api(provider.api, f"{table}.api")
    _validate_url(provider.base_url, f"{table}.base_url")
    key_settings = f"{provider.key_env or f'{table}.key_env'} or {table}.key_command"
    if provider.key_env and not key:
        raise NoKeyError(f"There is no API key for {alias}/{model}.", f"Set {key_settings}.")
    return Endpoint("openai", model, provider.api or "chat", provider.base_url.rstrip("/"), key, alias, key_settings)


def _validate_api(api: str | None, setting: str) -> None:
    if api not in (None, "responses", "chat"):
        raise Error("bad_setting", f"{setting} is {api!r}.", "Set it to responses or chat.", EXIT_USAGE)


def _get_default_vendor(settings: ProviderSettings) -> str:
    for variable in ("API_KEY", "BASE_URL"):
        for vendor in VENDORS:
            if _get_vendor_variable(vendor, variable):
                return vendor
    if settings.key_command:
        return _detect_key_vendor(_load_command_key(settings.key_command, "provider.key_command"))
    if settings.base_url:
        return "openai"
    raise NoKeyError("No API key is set.", NO_KEY_HINT.format("ANTHROPIC_API_KEY or OPENAI_API_KEY"))


def _get_vendor_variable(vendor: str, name: str) -> str:
    return os.environ.get(f"{vendor.upper()}_{name}", "").strip()


def _get_configured_url(vendor: str, settings: ProviderSettings) -> str:
    return (settings.base_url or _get_vendor_variable(vendor, "BASE_URL")).rstrip("/")


def _get_custom_url(vendor: str, settings: ProviderSettings) -> str | None:
    """Return the configured URL, or None if it is the vendor's own, including regional hosts (eu.api.openai.com)."""
    if not (url := _get_configured_url(vendor, settings)):
        return None
    _validate_url(url, f"provider.base_url or {vendor.upper()}_BASE_URL")
    return None if f".{urlsplit(url).hostname}".endswith(f".{urlsplit(VENDORS[vendor].url).hostname}") else url


def _validate_url(url: str, setting: str) -> None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", url):
        hint = f"Set {setting} to an address such as http://127.0.0.1:8080/v1."
        raise Error("bad_setting", "The model's base URL is not an http or https address.", hint, EXIT_USAGE)


def _detect_key_vendor(key: str) -> str:
    return "anthropic" if key.startswith("sk-ant-") else "openai"


def _validate_key(key: str, source: str) -> str:
    """Return `key` if it is printable ASCII. Otherwise raise here, since the HTTP library's error would quote it."""
    if not re.fullmatch(r"[ -~]+", key):
        raise Error("bad_key", f"The key from {source} contains invalid characters.", "Copy it again.", EXIT_USAGE)
    return key


def _load_command_key(command: str, setting: str) -> str:
    with _key_command_lock:  # otherwise each thread would trigger a password manager prompt
        key = _run_key_command(command, setting)
        redaction.register_secret("API_KEY", key)
        return key


@cache
def _run_key_command(command: str, setting: str) -> str:
    def create_error(reason: str) -> Error:
        hint = "Run it in a shell: it must exit with 0 and print the key on its first line."
        return Error("key_command", f"{setting} {reason}.", hint)

    directory = Path.home() if Path.home().is_dir() else "/"  # so that no file in a repo affects what is executed
    run = partial(subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    try:
        process = run(command, shell=True, cwd=directory, timeout=KEY_COMMAND_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise create_error(f"did not finish in {KEY_COMMAND_TIMEOUT_SECONDS} seconds") from None
    key = process.stdout.partition("\n")[0].strip()
    if process.returncode:
        stderr = process.stderr.strip().rpartition("\n")[2]
        stderr = stderr.replace(key, "[key]") if key else stderr
        stderr = re.sub(r"sk-\S+|[\w-]{24,}", "[key]", stderr)[:300].rstrip(".")
        raise create_error(f"exited with {process.returncode}" + (f": {stderr}" if stderr else ""))
    if not key:
        raise create_error("printed no key")
    return _validate_key(key, setting)
