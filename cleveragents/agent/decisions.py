"""A plan's decision tree, derived from its events. It is append-only: an undone decision is marked as superseded."""

from dataclasses import dataclass, field
from typing import Any

from cleveragents.core.event_types import Event, EventFields
from cleveragents.core.stored_values import STRATEGY_QUESTION, is_gate_request

Decision = dict[str, Any]
DecisionPosition = dict[str, Any]  # where a decision was made: commit, step, turn, and seq in the journal


@dataclass
class DecisionTree:
    entries: list[Decision] = field(default_factory=list)  # each id is the entry's 1-based index
    seq_by_id: dict[int, int] = field(default_factory=dict)  # rewind points of the decisions made in this journal
    _call_positions: dict[str, DecisionPosition] = field(default_factory=dict)  # the latest call of each conversation
    _last_question: EventFields = field(default_factory=EventFields)
    _tip: str | None = None

    @property
    def active(self) -> list[Decision]:
        return [item for item in self.entries if not item.get("superseded")]

    def apply_event(self, event: Event, step: int = 0, turn: int = 0) -> None:
        if event["type"] != "commit":  # a commit event may come from a secondary worktree
            self._tip = event.get("commit") or self._tip
        position = {"commit": event.get("commit"), "step": step, "turn": turn, "seq": event.get("seq")}
        match event["type"]:
            case "restored" if "decisions" in event["data"]:
                self.entries = [item | {"id": number} for number, item in enumerate(event["data"]["decisions"], 1)]
            case "tool_call":
                self._call_positions[event.get("aside", "")] = self._call_positions["any"] = position
            case "tool_result":
                self._add_tool_decisions(event["data"], self._call_positions.get(event.get("aside", ""), position))
            case "decision":
                is_tool_call = event["made"]["type"] == "subplan_spawn"
                self._add_decision(event["made"], self._call_positions["any"] if is_tool_call else position)
            case "superseded":
                self.entries[event["decision"] - 1]["superseded"] = True
            case "rewound":
                for item in self.entries:
                    item["superseded"] = item["id"] not in event["live"]
                self._add_decision(event["made"], position | {"commit": event["old_tip"]})
            case "question" | "answer":
                self._last_question |= event
            case "denied" if reason := self._last_question["reason"]:
                if not is_gate_request(event["request"], "strategize", "execute"):
                    denial = {"question": self._last_question["text"][:300], "chosen": "No", "rationale": reason}
                    self._add_decision({"type": "user_intervention", **denial}, position | {"commit": self._tip})

    def _add_tool_decisions(self, data: dict[str, Any], position: DecisionPosition) -> None:
        is_strategy = "strategy" in data or not any(item.get("question") == STRATEGY_QUESTION for item in self.active)
        decision_type = "strategy_choice" if is_strategy else "implementation_choice"
        for decision in data.get("decisions", ()):
            self._add_decision({"type": decision_type, **decision}, position)
        if strategy := data.get("strategy"):
            decision = {"type": "strategy_choice", "question": STRATEGY_QUESTION, "chosen": strategy["summary"]}
            self._add_decision(decision, position)

    def _add_decision(self, decision: Decision, position: DecisionPosition) -> None:
        decision_id = len(self.entries) + 1
        entry = {"id": decision_id, "parent": self._find_parent_id(decision["type"]), **decision}
        if position["commit"]:  # a decision that the plan was created with has no position
            entry |= {key: position[key] for key in ("commit", "step", "turn")}
            if position["seq"]:
                self.seq_by_id[decision_id] = position["seq"]
        self.entries.append({key: value for key, value in entry.items() if value or (key, value) == ("confidence", 0)})

    def _find_parent_id(self, decision_type: str) -> int | None:
        """Return the id of the last decision that redirected the work: the strategy, a failure or a user's input."""
        redirect_types = ("error_recovery", "user_intervention")
        parent_types = () if decision_type in redirect_types else redirect_types
        if decision_type not in ("invariant_enforced", "strategy_choice"):
            for item in reversed(self.active):
                if item.get("question") == STRATEGY_QUESTION or item.get("type") in parent_types:
                    return int(item["id"])
        return 1 if self.active else None
