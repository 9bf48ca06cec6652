"""Select the actor with the best past results for an action."""

from fractions import Fraction
from math import inf

from cleveragents.git.repo import Repo
from cleveragents.plans.history import outcomes
from cleveragents.plans.history.outcomes import PlanOutcome
from cleveragents.plans.store.plan_store import PlanStore

MAX_PLANS_PER_ACTOR = 50  # older plans predict current results poorly


def select_best_actor(repo: Repo, action: str, candidates: list[str]) -> tuple[str, str]:
    """Return the candidate with the best results as execution actor, and a sentence that explains the choice."""
    samples = outcomes.list_recent_outcomes(PlanStore(repo), action, candidates, MAX_PLANS_PER_ACTOR)
    results = dict(zip(candidates, samples, strict=True))
    successes = {name: sum(item.has_succeeded for item in plans) for name, plans in results.items()}
    # Add one success and one failure (Laplace smoothing), so that a single result has little weight.
    rates = {name: Fraction(successes[name] + 1, len(plans) + 2) for name, plans in results.items()}
    costs = {name: _compute_median_cost(plans) for name, plans in results.items()}
    best, *others = sorted(results, key=lambda name: (-rates[name], costs[name]))
    if not any(results.values()):
        return best, f"No candidate has a finished plan of {action}, so {best} is picked as the first listed."
    reason = "has the best record"
    if others and rates[others[0]] == rates[best]:
        is_cheaper = costs[best] < costs[others[0]]
        reason = f"is the {'cheapest' if is_cheaper else 'first listed'} of those with the best record"
    elif not results[best]:
        reason = "is untried, and the others have mostly failed"
    details = "; ".join(_describe_results(name, results[name]) for name in (best, *others))
    return best, f"{best} {reason} on {action}: {details}."


def _compute_median_cost(plans: list[PlanOutcome]) -> float:
    costs = outcomes.sort_non_null(item.cost for item in plans)
    return outcomes.compute_median(costs) if costs else inf


def _describe_results(actor_name: str, plans: list[PlanOutcome]) -> str:
    if not plans:
        return f"{actor_name} has no finished plan"
    median_cost = _compute_median_cost(plans)
    cost = "an unknown cost" if median_cost == inf else f"about {outcomes.format_cost(median_cost)} each"
    return f"{actor_name} succeeded in {sum(item.has_succeeded for item in plans)} of {len(plans)}, at {cost}"
