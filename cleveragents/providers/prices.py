"""Model prices and context windows from genai-prices, cached for a day: loading it takes longer than 20 turns."""

import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import urlsplit

lazy from genai_prices.data_snapshot import get_snapshot
lazy from genai_prices.types import TieredPrices, TimeOfDateConstraint

from cleveragents.core import cache
from cleveragents.core.files import get_state_dir, hash_values
from cleveragents.core.imports import optimize_imports
from cleveragents.providers.adapters.base import TokenUsage
from cleveragents.providers.endpoint import Endpoint


class ModelPricing(NamedTuple):
    context_window: int | None
    # Ascending rows of [prompt size threshold, USD per million tokens: input, cache read, cache write, output].
    tiers: list[list[float]]

    def calculate_cost(self, usage: TokenUsage) -> float | None:
        if not self.tiers:
            return None
        _, *rates = next((tier for tier in reversed(self.tiers) if usage.input_tokens > tier[0]), self.tiers[0])
        uncached = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
        counts = (uncached, usage.cache_read_tokens, usage.cache_write_tokens, usage.output_tokens)
        return sum(count * rate for count, rate in zip(counts, rates, strict=True)) / 1e6


def get_model_pricing(endpoint: Endpoint) -> ModelPricing:
    key = hash_values(endpoint.vendor, endpoint.model, urlsplit(endpoint.url).hostname)
    path, spec = get_state_dir() / "prices" / key, find_spec("genai_prices")
    assert spec and spec.origin
    version_key = f"{os.stat(spec.origin).st_mtime} {time.strftime('%F', time.gmtime())}"
    if cached := (cache.load_value(path) or {}).get(version_key):
        return ModelPricing(*cached)
    with optimize_imports():
        pricing, is_valid_all_day = _load_pricing(endpoint)
    if is_valid_all_day:
        cache.save_value(path, {version_key: tuple(pricing)})
    return pricing


def _load_pricing(endpoint: Endpoint) -> tuple[ModelPricing, bool]:
    """Return the pricing of `endpoint`, and whether it is valid for the whole day."""

    def get_rate(price: Any, prompt_tokens: int) -> float:
        if isinstance(price, TieredPrices):
            price = next((tier.price for tier in reversed(price.tiers) if tier.start <= prompt_tokens), price.base)
        return float(price or 0)

    # A host that the library lists has its own prices. Any other host is treated as a gateway to the vendor.
    for vendor, url in ((None, endpoint.redacted_url), (endpoint.vendor, None)):
        with suppress(LookupError):
            _, model = get_snapshot().find_provider_model(endpoint.model, None, vendor, url)
            break
    else:
        return ModelPricing(None, []), True
    current = model.get_prices(datetime.now(UTC))
    input_price, cache_prices = current.input_mtok, (current.cache_read_mtok, current.cache_write_mtok)
    prices = [input_price, *(input_price if price is None else price for price in cache_prices), current.output_mtok]
    starts = {0} | {tier.start for price in prices if isinstance(price, TieredPrices) for tier in price.tiers}
    tiers = [[start, *(get_rate(price, start) for price in prices)] for start in sorted(starts)]
    conditions = model.prices if isinstance(model.prices, list) else []
    varies_by_hour = any(isinstance(price.constraint, TimeOfDateConstraint) for price in conditions)
    return ModelPricing(model.context_window, tiers), not varies_by_hour
