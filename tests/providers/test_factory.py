import os
import typing

import pytest
from support.model_server import ModelServer

from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.providers.factory import ProviderSettings, create_provider, has_configured_vendor, select_model

LOCAL_URL = "http://127.0.0.1:1/v1"


def get_selection_error(model_name, **settings):
    with pytest.raises(Error) as raised:
        select_model(model_name, ProviderSettings(**settings))
    return raised.value


def list_sdk_models(vendor):
    if vendor == "openai":
        from openai.types import ChatModel

        return typing.get_args(ChatModel)
    from anthropic.types import Model

    return typing.get_args(typing.get_args(Model)[0])


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
def test_select_model_by_default_returns_sdk_model_of_keys_vendor(monkeypatch, vendor):
    monkeypatch.setenv(f"{vendor.upper()}_API_KEY", "some-key")
    selected_vendor, name = select_model(None, ProviderSettings()).split("/")
    assert has_configured_vendor(ProviderSettings())
    assert selected_vendor == vendor
    assert name in list_sdk_models(vendor)


def test_default_model_has_price_and_context_window(server, conversation):
    server.model = select_model(None, ProviderSettings())
    server.queue_turns("Done.")
    conversation.create_provider()
    assert conversation.send_messages("Go").cost_usd > 0
    assert conversation.provider.context_window >= 200_000


@pytest.mark.parametrize("model_name", [None, "openai/gpt-5", "anthropic/claude-opus-5"])
def test_select_model_without_key_hints_at_variables(monkeypatch, model_name):
    monkeypatch.setenv("OPENAI_API_KEY", " ")
    error = get_selection_error(model_name)
    assert not has_configured_vendor(ProviderSettings())
    assert error.code == "no_key"
    assert "_API_KEY" in error.hint
    assert "OPENAI_BASE_URL" in error.hint


def test_select_model_with_other_vendors_key_fails(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "some-key")
    assert "ANTHROPIC_API_KEY" in get_selection_error("anthropic/claude-opus-5").hint


@pytest.mark.parametrize("model_name", ["gpt-5", "openai/", "/gpt-5", "nobody/qwen", "ollama/"])
def test_select_model_with_malformed_name_raises_usage_error(model_name):
    error = get_selection_error(model_name, base_url=LOCAL_URL)
    assert (error.code, error.exit_code) == ("bad_model", EXIT_USAGE)
    assert "openai/NAME" in error.hint


@pytest.mark.parametrize(
    "settings",
    [{"base_url": "localhost:8080"}, {"base_url": "http://"}, {"base_url": "http://a:b"}, {"api": "grpc"}],
)
def test_select_model_with_invalid_settings_raises_usage_error(settings):
    error = get_selection_error("openai/local", **{"base_url": LOCAL_URL} | settings)
    assert (error.code, error.exit_code) == ("bad_setting", EXIT_USAGE)


@pytest.mark.parametrize(
    ("settings", "expected_suffix"),
    [
        (ProviderSettings(), "responses https://api.openai.com/v1"),
        (ProviderSettings(api="chat"), "chat https://api.openai.com/v1"),
        (ProviderSettings(base_url="https://eu.api.openai.com/v1/"), "responses https://eu.api.openai.com/v1"),
        (ProviderSettings(base_url=LOCAL_URL), f"chat {LOCAL_URL}"),
        (ProviderSettings(base_url=LOCAL_URL, api="responses"), f"responses {LOCAL_URL}"),
    ],
)
def test_create_provider_selects_protocol_by_endpoint(monkeypatch, settings, expected_suffix):
    monkeypatch.setenv("OPENAI_API_KEY", "some-key")
    assert create_provider("openai/org/model", settings).identity == f"openai/org/model {expected_suffix}"


def test_custom_endpoint_without_key_receives_no_other_credential(server, conversation, monkeypatch):
    monkeypatch.delenv(f"{server.vendor.upper()}_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "other-secret")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "other-secret")
    server.key = None
    server.queue_turns("Done.")
    conversation.create_provider()
    conversation.send_messages("Go")
    assert has_configured_vendor(ProviderSettings())
    assert select_model(server.model, ProviderSettings()) == server.model
    assert "other-secret" not in str(server.requests[0].headers)


def test_local_base_url_overrides_environment_and_skips_proxy(server, conversation, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url.removesuffix("/v1"))
    with ModelServer(server.protocol) as configured_server:
        configured_server.queue_turns("Done.")
        conversation.create_provider(base_url=configured_server.url)
        conversation.send_messages("Go")
    assert (len(configured_server.requests), server.requests) == (1, [])


def test_key_command_runs_once_and_first_line_is_key(server, conversation, monkeypatch, tmp_path):
    monkeypatch.delenv(f"{server.vendor.upper()}_API_KEY")
    command = f"pwd -P >> {tmp_path}/runs; printf '%s\\r\\nuser: me\\n' {server.key}"
    server.queue_turns("Done.")
    select_model(server.model, ProviderSettings(key_command=command))
    conversation.create_provider(key_command=command)
    assert conversation.send_messages("Go").message["text"] == "Done."
    assert (tmp_path / "runs").read_text().splitlines() == [os.path.realpath(os.environ["HOME"])]


def test_key_command_with_key_in_environment_is_skipped(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "some-key")
    assert select_model("openai/gpt-5", ProviderSettings(key_command="exit 1")) == "openai/gpt-5"


@pytest.mark.parametrize(
    ("key", "issuer", "other_vendor"), [("sk-ant-1", "anthropic", "openai"), ("sk-1", "openai", "anthropic")]
)
def test_key_from_command_is_used_only_for_its_issuer(key, issuer, other_vendor):
    assert select_model(None, ProviderSettings(key_command=f"echo {key}")).startswith(f"{issuer}/")
    assert get_selection_error(f"{other_vendor}/model", key_command=f"echo {key}").code == "no_key"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("echo the vault is locked >&2; exit 3", "exited with 3: the vault is locked"),
        ("echo hunter22; echo hunter22 expired >&2; exit 1", "[key] expired"),
        ("sk-hunter22", "exited with 127"),
        ("true", "printed no key"),
        ("echo hunter22é", "contains invalid characters"),
    ],
)
def test_key_command_failure_is_reported_without_key(command, expected):
    error = get_selection_error("openai/gpt-5", key_command=command)
    assert expected in error.message
    assert "hunter22" not in error.message + error.hint
