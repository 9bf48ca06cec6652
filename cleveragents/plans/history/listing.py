"""Render and cache every plan's summary, so that listing ten thousand plans is almost as fast as listing one."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from cleveragents.core import cache, redaction
from cleveragents.plans.record import get_index_path
from cleveragents.plans.review import PlanReview
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.plans.summary import PlanSummary

SummaryRenderer = Callable[[PlanSummary], str]


class PlanListing:
    def __init__(self, store: PlanStore) -> None:
        self.store = store
        self._reviews = {plan.name: PlanReview(plan) for plan in store.iter_plans(store.names_with_branch)}
        self._summaries: dict[str, PlanSummary] = {}
        self._merged_keys = {f"{header.name} {header.blob_id}": header.name for header in store.merged.headers}
        keys = ((review.get_summary_cache_key(), name) for name, review in self._reviews.items())
        self._branch_keys = {key: name for key, name in keys if key}
        branch_ids = [(review.plan.record.id, name) for name, review in self._reviews.items()]
        merged_ids = [(header.id, header.name) for header in store.merged.headers]
        self._names = [name for _, name in sorted(merged_ids + branch_ids)]

    def render_summaries(self, format_name: str, render: SummaryRenderer) -> dict[str, str]:
        """Return `render(summary)` by plan name, oldest first. The results are cached under `format_name`."""
        texts = self._load_cached_texts(format_name, render, self._merged_keys, has_branch=False)
        texts |= self._load_cached_texts(f"{format_name}-live", render, self._branch_keys, has_branch=True)
        uncached_names = [name for name in self._names if name not in texts and name not in self.store.load_errors]
        texts |= {name: render(summary) for name, summary in self._iter_summaries(uncached_names)}
        return {name: texts[name] for name in self._names if name in texts}

    def _load_cached_texts(
        self, format_name: str, render: SummaryRenderer, names_by_key: dict[str, str], has_branch: bool
    ) -> dict[str, str]:
        """Secrets depend on the environment, so never cache a redacted text or return one that contains a secret."""

        def render_missing(keys: list[str]) -> Iterator[tuple[str, str]]:
            keys_by_name = {names_by_key[key]: key for key in keys}
            for name, summary in self._iter_summaries(keys_by_name):
                yield keys_by_name[name], "" if redaction.PLACEHOLDER.search(text := render(summary)) else text

        path = get_index_path(self.store.repo, f"list-{format_name}")
        cached = cache.load_or_compute(path, names_by_key, render_missing, names_by_key if has_branch else None)
        texts = {name: text for key, name in names_by_key.items() if (text := cached.get(key))}
        for secret in redaction.list_secret_values():
            part = max(re.findall(r"[ !#-&(-\[\]-~]*", secret), key=len)  # no output format escapes these characters
            texts = {name: text for name, text in texts.items() if part not in text}
        return texts

    def _iter_summaries(self, names: Iterable[str]) -> Iterator[tuple[str, PlanSummary]]:
        names = list(names)
        pending = [name for name in names if name not in self._summaries]
        yield from [(name, self._summaries[name]) for name in names if name in self._summaries]
        branch_reviews = (self._reviews[name] for name in pending if name in self._reviews)
        merged_plans = self.store.iter_plans([name for name in pending if name not in self._reviews])
        for review in chain(branch_reviews, map(PlanReview, merged_plans)):
            summary = self._summaries[review.plan.name] = review.build_summary()
            yield review.plan.name, summary
