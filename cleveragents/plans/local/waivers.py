"""The waivers granted in this clone. A record is not trusted: anyone who can push can write `waived: true`."""

from contextlib import suppress

from cleveragents.core.errors import Error
from cleveragents.plans import record
from cleveragents.plans.local import options
from cleveragents.plans.local.journal import Journal
from cleveragents.plans.plan import Plan

RELEASED_WAIVER_SUBJECT = "Waive a check"


def save_local_waivers(plan: Plan, check_names: set[str]) -> None:
    options.save_local_state(plan, waivers=dict.fromkeys(load_local_waivers(plan) | check_names, True))


def load_local_waivers(plan: Plan) -> set[str]:
    """Return the names of the waived checks. A damaged file waives nothing, and `doctor` reports it."""
    with suppress(Error):
        return set(options.load_local_state(plan, "waivers")) or _read_waivers_from_journal(plan)
    return set()


def _read_waivers_from_journal(plan: Plan) -> set[str]:
    """Version 0.1.0 wrote no waivers.json, but its journal names each waiver's commit."""
    objects, names = plan.repo.objects, set()
    for commit in (event["commit"] for event in Journal(plan.local_dir).read_events() if event["type"] == "saved"):
        if objects.get_message(commit).startswith(f"{RELEASED_WAIVER_SUBJECT}\n"):
            names |= _list_waived_checks(plan, commit) - _list_waived_checks(plan, objects.get_parents(commit)[0])
    return names


def _list_waived_checks(plan: Plan, commit: str) -> set[str]:
    entry = plan.find_record_entry(commit)
    checks = record.read_record(plan.repo, entry.id, plan.record_path).checks if entry else []
    return {check.name for check in checks if check.waived}
