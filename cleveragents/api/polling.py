"""Poll plans for changes. Each poll reads only what has changed since the previous one."""

from collections.abc import Iterator

from cleveragents.api import converters
from cleveragents.api.converters import PLAN_REF_PREFIX
from cleveragents.api.models import Event, Summary
from cleveragents.core.events import strip_provider_data
from cleveragents.core.redaction import redact_data
from cleveragents.git.repo import Repo
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.plan import Plan, is_plan_locked
from cleveragents.plans.store.plan_store import PlanStore


class EventPoller:
    def __init__(self, plan: Plan, after_seq: int = 0) -> None:
        self._plan, self._after_seq, self._journal = plan, after_seq, Journal(plan.local_dir)

    @property
    def is_running(self) -> bool:
        return self._plan.is_running

    def read_new_events(self) -> Iterator[Event]:
        new_events = (event for event in self._journal.read_events() if event["seq"] > self._after_seq)
        return (Event.from_dict(redact_data(strip_provider_data(event))) for event in new_events)


class SummaryPoller:
    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self._refs: dict[str, str] = {}
        self._summaries: dict[str, Summary] = {}
        self._activity_by_name: dict[str, object] = {}  # a running plan can incur cost or crash with no ref change

    def poll_summaries(self) -> dict[str, Summary]:
        """Return all summaries by plan name. An unchanged summary is the same object as in the previous poll."""
        repo, previous = self._repo, self._summaries
        refs = repo.list_refs("refs/heads", "refs/remotes") | {"HEAD": repo.resolve_commit("HEAD") or ""}
        changed_refs = {ref for ref, _ in refs.items() ^ self._refs.items()}
        activity = {name: self._read_activity(previous[name]) for name in self._activity_by_name}
        names = {name for name in activity if activity[name] != self._activity_by_name[name]}
        # The `applied` state is derived from the target, so a change to any other branch can affect every plan.
        if any(not ref.startswith(PLAN_REF_PREFIX) or ref not in refs for ref in changed_refs):
            current = converters.list_summaries(repo)
        else:
            names |= {ref.removeprefix(PLAN_REF_PREFIX) for ref in changed_refs}
            current = {name: plan for name, plan in previous.items() if name not in names}
            if names:
                store = PlanStore(repo)
                plans = store.iter_plans(names.intersection(store.local_names))
                current |= {plan.name: converters.build_summary(plan) for plan in plans}
        for name, summary in current.items():
            if (old := previous.get(name)) and (old is summary or old == summary):
                current[name] = old
        running_names = (name for name, plan in current.items() if plan.processing_state == "processing")
        self._activity_by_name = {name: activity.get(name) for name in running_names}
        self._refs, self._summaries = refs, current
        return current

    def _read_activity(self, summary: Summary) -> object:
        local_dir = self._repo.local_dir / "plans" / summary.id
        journal = Journal(local_dir).path
        return is_plan_locked(local_dir), journal.exists() and journal.stat().st_size
