"""Strings that the code matches in stored data keep the values that released versions wrote."""

import pytest

from cleveragents.core import stored_values

RELEASED_VALUES = {
    "STRATEGY_QUESTION": "How will the goal be reached?",
    "DEFINED_SUBPLANS_QUESTION": "Which subplans does the action define?",
    "SPAWNED_SUBPLANS_QUESTION": "Which parts are handed to subplans?",
    "SNAPSHOT_SUBJECT": "Snapshot of uncommitted work",
    "SYNC_SUBJECT_TEMPLATE": "Merge {target} into the plan",
    "CONFLICT_AMENDMENT_PREFIX": "Conflicts",
    "UNCONFINED_TOPIC": "unconfined commands",
    "NETWORK_TOPIC": "commands with the network",
    "NODE_PREFIX": "node",
    "GATE_PREFIX": "gate",
}


def test_stored_values_match_the_release():
    assert {name: value for name, value in vars(stored_values).items() if name.isupper()} == RELEASED_VALUES


@pytest.mark.parametrize(
    ("request_id", "expected"),
    [("gate execute ", True), ("gate repairs 1a2b 1 0", True), ("gate decisions 1", False), (" 1 3 call_1", False)],
)
def test_is_gate_request_matches_only_the_named_gates(request_id, expected):
    assert stored_values.is_gate_request(request_id, "execute", "repairs") is expected
