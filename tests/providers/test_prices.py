import pytest
from genai_prices import Usage as LibraryUsage
from genai_prices import calc_price
from genai_prices.data import providers
from support.model_server import build_reply

from cleveragents.core.files import get_state_dir
from cleveragents.providers.adapters.base import TokenUsage
from cleveragents.providers.endpoint import VENDORS, Endpoint
from cleveragents.providers.prices import get_model_pricing


def get_library_price(model, usage, **provider):
    names = "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"
    return float(calc_price(LibraryUsage(**dict(zip(names, usage, strict=True))), model, **provider).total_price)


def test_reply_reports_tokens_and_cost(server, conversation):
    usage = (10_000, 500, 6_000, 3_000)
    server.queue_turns(build_reply("Done.", usage=usage))
    reply = conversation.send_messages("Go")
    assert (reply.input_tokens, reply.output_tokens) == (10_000, 500)
    assert reply.cost_usd == pytest.approx(
        get_library_price(server.model.split("/")[1], usage, provider_id=server.vendor)
    )


def test_second_request_is_priced_as_cache_read(server, conversation):
    server.queue_turns("One.", "Two.")
    first_reply, second_reply = conversation.send_messages("word " * 5000), conversation.send_messages("Again")
    assert second_reply.input_tokens > first_reply.input_tokens
    assert second_reply.cost_usd < first_reply.cost_usd / 4


def test_unknown_model_has_no_price_or_context_window(server, conversation):
    server.model = f"{server.vendor}/local"
    server.queue_turns("Done.")
    conversation.create_provider()
    assert (conversation.send_messages("Go").cost_usd, conversation.provider.context_window) == (None, None)


@pytest.mark.parametrize("vendor", VENDORS)
def test_calculate_cost_at_tier_boundaries_matches_library(vendor):
    [models] = [provider.models for provider in providers if provider.id == vendor]
    names = [model.id for model in models if model.is_match(model.id) and model.id.startswith(("gpt-", "claude-"))]
    assert len(names) > 20
    for name in names:
        endpoint = Endpoint(vendor, name, "chat", VENDORS[vendor].url, None)
        for pricing in get_model_pricing(endpoint), get_model_pricing(endpoint):  # A cache miss, then a hit.
            for input_tokens in (5_000, 200_000, 200_001, 272_000, 272_001):
                usage = TokenUsage(input_tokens, 700, 2_000, 1_000)
                assert pricing.calculate_cost(usage) == pytest.approx(
                    get_library_price(name, usage, provider_id=vendor)
                ), name


def test_pricing_for_third_party_host_uses_its_prices():
    url, usage = "https://api.groq.com/openai/v1", TokenUsage(1000, 1000)
    pricing = get_model_pricing(Endpoint("openai", "openai/gpt-oss-120b", "chat", url, None))
    assert pricing.calculate_cost(usage) == pytest.approx(
        get_library_price("openai/gpt-oss-120b", usage, provider_api_url=url)
    )


@pytest.mark.parametrize("content", [b"", b"[]", b'{"0.1 2020-01-01": [1, []]}'])
def test_pricing_with_corrupt_or_stale_cache_is_unchanged(content):
    endpoint = Endpoint("openai", "gpt-5", "chat", VENDORS["openai"].url, None)
    pricing = get_model_pricing(endpoint)
    [path] = (get_state_dir() / "prices").iterdir()
    path.write_bytes(content)
    assert get_model_pricing(endpoint) == pricing
