"""Estimate a plan's cost and duration from similar past plans."""

import re
from collections.abc import Callable

from cleveragents.plans.history import outcomes
from cleveragents.plans.history.outcomes import PlanOutcome
from cleveragents.plans.plan import Plan
from cleveragents.plans.store.plan_store import PlanStore

MAX_SAMPLE_SIZE = 30
MIN_SAMPLE_SIZE = 3  # a narrower filter applies only if this many plans match it
MIN_TITLE_SIMILARITY = 0.5  # Jaccard similarity of the words in two titles


def estimate_plan(plan: Plan) -> str:
    """Return the estimate as one sentence, which starts with "no history" if there are no similar plans."""
    action, actor = plan.record.action.partition("@")[0], plan.record.execution_actor
    samples = outcomes.list_recent_outcomes(PlanStore(plan.repo), action, [None, actor], MAX_SAMPLE_SIZE, plan.name)
    # Ignore plans that were cancelled before they ran.
    similar, same_actor = ([item for item in sample if item.seconds or item.cost] for sample in samples)
    criteria = f"of {action}"
    if len(same_actor) >= MIN_SAMPLE_SIZE or (same_actor and len(same_actor) >= len(similar)):
        similar, criteria = same_actor, f"{criteria} by {actor}"
    elif similar:
        criteria += " by any actor" if same_actor else " by other actors"
    if not similar:
        return f"no history of {action} to estimate from."
    if len(same_goal := _filter_by_similar_title(plan.record.title, similar)) >= MIN_SAMPLE_SIZE:
        similar, criteria = same_goal, f"{criteria} with a similar goal"
    cost = _describe_distribution([item.cost for item in similar], outcomes.format_cost) or "an unknown cost"
    time = _describe_distribution([item.seconds for item in similar], outcomes.format_duration) or "an unknown time"
    return f"{cost} and {time}, based on {len(similar)} past {'plan' if len(similar) == 1 else 'plans'} {criteria}."


def _filter_by_similar_title(title: str, plans: list[PlanOutcome]) -> list[PlanOutcome]:
    words, *word_sets = (set(re.findall(r"\w+", text.casefold())) for text in (title, *(item.title for item in plans)))
    pairs = zip(plans, word_sets, strict=True)
    return [item for item, other in pairs if len(words & other) >= MIN_TITLE_SIMILARITY * len(words | other)]


def _describe_distribution(values: list[float | None], format_value: Callable[[float], str]) -> str:
    """Describe the median of `values`, with their range and, if some are None, how many are not."""
    if not (samples := outcomes.sort_non_null(values)):
        return ""
    low, high = format_value(samples[0]), format_value(samples[-1])
    notes = [f"{low} to {high}"] if low != high else []
    if len(samples) < len(values):
        notes.append(f"known for {len(samples)}")
    median = format_value(outcomes.compute_median(samples))
    return f"about {median} ({', '.join(notes)})" if notes else f"about {median}"
