"""User-defined providers. The presets are only resolved, never contacted."""

import pytest
from support.model_server import ModelServer, build_http_error

from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.providers.factory import (
    NamedProvider,
    ProviderSettings,
    create_provider,
    find_api_key,
    get_provider_names,
    select_model,
)

LOCAL_URL = "http://127.0.0.1:1/v1"


def request_reply(model, settings):
    messages = [{"role": "user", "text": "Go"}]
    return create_provider(model, settings).generate_reply("", [], messages, on_text=len, on_retry=lambda *_: None)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("key_source", ["variable", "command", "none"])
def test_named_provider_receives_own_key_and_no_openai_credential(monkeypatch, api, key_source):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "planted")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer planted\nX-Gateway-Key: planted")
    monkeypatch.setenv("OPENAI_BASE_URL", LOCAL_URL)
    with ModelServer(api) as server:
        monkeypatch.setenv("LAB_KEY", server.key)
        key_settings = {
            "variable": ("LAB_KEY", "exit 1"),
            "command": ("UNSET", f"echo {server.key}"),
            "none": (None, None),
        }
        server.key = None if key_source == "none" else server.key
        provider = NamedProvider(f"{server.url}/", *key_settings[key_source], api=None if api == "chat" else api)
        settings = ProviderSettings(
            base_url=LOCAL_URL, api="responses", key_command="echo planted", named_providers={"lab": provider}
        )
        server.queue_turns("Done.")
        assert request_reply("lab/qwen/coder:30b", settings).message["text"] == "Done."
    assert server.requests[0].body["model"] == "qwen/coder:30b"
    assert "planted" not in str(server.requests[0].headers)


def test_presets_resolve_unless_overridden_by_user(monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "router-key")
    ollama = create_provider("ollama/qwen3:8b", ProviderSettings())
    assert ollama.identity == "ollama/qwen3:8b chat http://127.0.0.1:11434/v1"
    openrouter = create_provider("openrouter/a/b", ProviderSettings())
    assert openrouter.identity == "openrouter/a/b chat https://openrouter.ai/api/v1"
    assert find_api_key("openrouter", ProviderSettings()) == "router-key"

    user_settings = ProviderSettings(
        named_providers={"openrouter": NamedProvider(LOCAL_URL), "lab": NamedProvider(LOCAL_URL)}
    )
    assert create_provider("openrouter/a/b", user_settings).identity.endswith(LOCAL_URL)
    assert find_api_key("openrouter", user_settings) is None
    assert get_provider_names(user_settings) == {"anthropic", "openai", "ollama", "openrouter", "lab"}


@pytest.mark.parametrize(
    ("model", "named_providers", "expected"),
    [
        ("openrouter/a", {}, "OPENROUTER_API_KEY"),
        ("lab/a", {"lab": NamedProvider("localhost:1")}, "providers.lab.base_url"),
        ("lab/a", {"lab": NamedProvider(LOCAL_URL, api="messages")}, "providers.lab.api"),
        ("openai/a", {"openai": NamedProvider(LOCAL_URL)}, "another name"),
        ("lba/a", {"lab": NamedProvider(LOCAL_URL)}, "lab/NAME"),
    ],
)
def test_select_model_with_invalid_provider_names_setting(monkeypatch, model, named_providers, expected):
    monkeypatch.setenv("OPENAI_API_KEY", "some-key")
    with pytest.raises(Error) as raised:
        select_model(model, ProviderSettings(named_providers=named_providers))
    assert raised.value.exit_code == EXIT_USAGE
    assert expected in raised.value.message + raised.value.hint


def test_rejected_key_hint_names_providers_variable(monkeypatch):
    monkeypatch.setenv("LAB_KEY", "wrong-key")
    with ModelServer("chat") as server, pytest.raises(Error) as raised:
        server.queue_turns(build_http_error(401, "No"))
        request_reply("lab/a", ProviderSettings(named_providers={"lab": NamedProvider(server.url, "LAB_KEY")}))
    assert "LAB_KEY" in raised.value.hint
    assert "lab/a" in raised.value.hint
    assert "OPENAI" not in raised.value.hint
