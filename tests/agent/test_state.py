"""`AgentState` and `DecisionTree`, computed from events with no repo or model."""

import pytest

from cleveragents.agent.state import AgentState
from cleveragents.core.stored_values import STRATEGY_QUESTION

COMMIT = "c" * 40
CONVERSATION = {
    "type": "conversation",
    "messages": [{"role": "user", "text": "Goal"}],
    "guides": [],
    "fingerprint": "f",
}
GOAL = {"type": "decision", "made": {"type": "prompt_definition", "question": "What is the goal?", "chosen": "Goal"}}


def build_state(*events):
    state = AgentState()
    for seq, event in enumerate(events, 1):
        state.apply_event({"seq": seq, **event})
    return state


def create_usage(cost=0.5, input_tokens=10):
    return {"input_tokens": input_tokens, "output_tokens": 1, "cost_usd": cost}


def create_reply(*call_ids, cost=0.5, **fields):
    calls = [{"id": call_id, "name": "edit_file", "arguments": "{}"} for call_id in call_ids]
    message = {"role": "assistant", "text": "", "calls": calls}
    return {"type": "reply", "message": message, "usage": create_usage(cost), "model": "main", **fields}


def create_call(call_id, commit=None, **data):
    """Return the `tool_call` and `tool_result` events of one call."""
    message = {"role": "tool", "call_id": call_id, "text": "ok", "failed": False}
    result = {"tool": "edit_file", "message": message, "data": data, "guides": [], "commit": commit, "value": None}
    return {"type": "tool_call", "call_id": call_id, "tree": "t", "commit": COMMIT}, {"type": "tool_result", **result}


def create_rewind(live_ids):
    decision = {"type": "user_intervention", "question": "Why?", "chosen": "Try again"}
    return {"type": "rewound", "live": live_ids, "made": decision, "old_tip": COMMIT, "data": {}, "guidance": ["Again"]}


def test_call_without_result_stays_pending():
    state = build_state(CONVERSATION, create_reply("a", "b"), *create_call("a"), create_call("b")[0])
    assert [call["id"] for call in state.pending_calls] == ["b"]
    assert state.started_calls == {"b": "t"}
    assert (state.step_count, state.turn_count) == (2, 1)
    assert not state.is_round_over


def test_commit_after_done_report_marks_report_edited():
    events = CONVERSATION, create_reply("a", "b"), *create_call("a", report={"status": "done"})
    assert build_state(*events, *create_call("b")).report == {"status": "done"}
    assert build_state(*events, *create_call("b", commit=COMMIT)).report == {"status": "edited"}


def test_unpriced_reply_makes_total_cost_unknown():
    state = build_state(CONVERSATION, create_reply(), create_reply(cost=None), create_reply())
    assert state.usage == {"input_tokens": 30, "output_tokens": 3, "cost_usd": None}
    assert state.priced_cost_usd == 1


def test_repeated_subplan_usage_is_counted_once():
    totals = [("x", create_usage(1, 10)), ("x", create_usage(3, 25)), ("y", create_usage(2, 5))]
    state = build_state(*({"type": "subplan", "id": plan_id, "spent": usage} for plan_id, usage in totals))
    assert state.usage == {"input_tokens": 30, "output_tokens": 2, "cost_usd": 5}


def test_subtask_reply_counts_usage_but_not_messages_or_model():
    state = build_state(CONVERSATION, create_reply(), create_reply(aside="judge", model="reviewer"))
    assert state.usage["cost_usd"] == 1
    assert state.models == ["main"]
    assert len(state.messages) == 2
    assert len(state.get_subtask_state("judge").messages) == 1


def test_check_failure_on_base_is_not_counted():
    outcomes = [(False, False), (False, True), (True, False)]
    events = ({"type": "check", "name": "unit", "passed": passed, "on_base": on_base} for passed, on_base in outcomes)
    assert build_state(*events).failure_counts == {"unit": 1}


def test_undone_reply_keeps_its_cost_but_not_its_message():
    state = build_state(CONVERSATION, create_reply(undone=True))
    assert state.usage["cost_usd"] == 0.5
    assert state.messages == CONVERSATION["messages"]


def test_rewind_inside_reply_keeps_only_answered_calls():
    state = build_state(GOAL, CONVERSATION, create_reply("a", "b"), *create_call("a"), create_rewind([1]))
    assert [call["id"] for call in state.messages[1]["calls"]] == ["a"]
    assert state.pending_calls == []
    assert state.conversation_event["fingerprint"] is None
    assert state.pending_guidance == ["Again"]


def test_rewind_before_first_result_drops_the_reply():
    state = build_state(GOAL, CONVERSATION, create_reply("a"), create_rewind([1]))
    assert state.messages == CONVERSATION["messages"]


def create_decision_events():
    """Return events for the goal (1), a strategy (2), a choice (3), a repair (4) and another choice (5)."""
    repair = {"type": "decision", "made": {"type": "error_recovery", "chosen": "Repair"}, "commit": COMMIT}
    return (
        GOAL,
        *create_call("a", strategy={"summary": "Edit"}),
        *create_call("b", decisions=[{"question": "How?", "chosen": "First", "confidence": 0}]),
        repair,
        *create_call("c", decisions=[{"question": "How?", "chosen": "Second"}]),
    )


def test_decision_parent_is_the_latest_strategy_or_repair():
    entries = build_state(*create_decision_events()).decisions.entries
    assert [entry.get("parent") for entry in entries] == [None, 1, 2, 2, 4]
    assert entries[1]["question"] == STRATEGY_QUESTION
    assert entries[2]["type"] == "implementation_choice"
    assert entries[2]["confidence"] == 0


def test_decision_position_is_that_of_its_tool_call():
    assert build_state(*create_decision_events()).decisions.seq_by_id == {2: 2, 3: 4, 4: 6, 5: 7}


@pytest.mark.parametrize(
    ("rewinds", "expected_ids"), [([[1, 2]], [1, 2, 6]), ([[1, 2], [1, 2, 3, 4, 5]], [1, 2, 3, 4, 5, 7])]
)
def test_rollback_supersedes_decisions_and_deletes_none(rewinds, expected_ids):
    decisions = build_state(*create_decision_events(), *map(create_rewind, rewinds)).decisions
    assert [entry["id"] for entry in decisions.active] == expected_ids
    assert len(decisions.entries) == 5 + len(rewinds)
