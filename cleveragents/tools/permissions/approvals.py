"""User approvals. A non-interactive plan pauses, and the answer is stored until the request is repeated."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from cleveragents.core.errors import EXIT_WAITING, Error, Hint, PlanCommand
from cleveragents.core.event_types import Event, EventFields
from cleveragents.core.events import EventBus
from cleveragents.core.stored_values import GATE_PREFIX
from cleveragents.tools.permissions.paths import ToolCallError

APPROVAL_HINT = t"Answer with {PlanCommand('approve')} or {PlanCommand('deny', '--reason TEXT')}."


@dataclass(frozen=True)
class ApprovalAnswer:
    approved: bool
    always: bool = False  # for this plan, and all requests of the same topic
    reason: str = ""


class ApprovalDeniedError(ToolCallError):
    def __init__(self, reason: str, question: EventFields) -> None:
        super().__init__("The user did not allow this." + (f" Reason: {reason}" if reason else ""))
        self.reason, self.question = reason, question


@dataclass
class ApprovalManager:
    prompt_user: Callable[[str, str], ApprovalAnswer] | None  # takes the question and its topic
    events: EventBus = field(default_factory=EventBus)
    pending_question: Event | None = None
    approved_topics: set[str] = field(default_factory=set)
    answer_log: list[str] = field(default_factory=list)
    forge_write_counts: Counter[str] = field(default_factory=Counter)  # by allowance
    _answers: dict[str, Event] = field(default_factory=dict)
    _is_waiting: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def apply_event(self, event: Event) -> None:
        if event["type"] == "restored":
            self.answer_log = list(event["data"].get("answers", ()))
        elif event["type"] == "question":
            self.pending_question = event
        elif event["type"] == "answer" and (question := self.pending_question):
            self.pending_question, self._answers[question["request"]] = None, event
            verb = "Approved" if event["approved"] else "Denied"
            if event["always"]:
                self.approved_topics.add(question["topic"])
                verb = f"Approved always ({question['topic']})"
            summary = " ".join(question["text"].split())[:200]
            self.answer_log.append(f"{verb}: {summary}" + (f" Reason: {event['reason']}" if event["reason"] else ""))
        elif event["type"] == "state" and event["state"] == "processing":
            self.pending_question = None  # it is asked again if it still applies
        elif event["type"] == "rewound":
            self.pending_question, self._answers = None, {}  # different calls will reuse the request ids
        elif event["type"] == "forge_write":
            self.forge_write_counts[event["allowance"]] += 1
        elif event["type"] == "denied":
            self._answers.pop(event["request"], None)

    def record_answer(self, answer: ApprovalAnswer) -> None:
        self.events.emit_event("answer", **asdict(answer))

    def require_approval(self, request_id: str, question: str, topic: str, hint: Hint = APPROVAL_HINT) -> None:
        """Raise `ApprovalDeniedError` if the user denies `question`. `request_id` identifies this single request."""
        with self._lock:
            if topic in self.approved_topics:
                return
            if request_id not in self._answers:
                # Concurrent jobs all stop on the first question, so the answer applies to the displayed one.
                if not (self._is_waiting and self.pending_question):
                    self.events.emit_event("question", request=request_id, text=question, topic=topic)
                assert self.pending_question
                if not self.prompt_user:
                    self._is_waiting = True
                    raise Error("approval_needed", self.pending_question["text"], hint, EXIT_WAITING)
                self.record_answer(self.prompt_user(self.pending_question["text"], topic))
            if not (answer := self._answers[request_id])["approved"]:
                self.events.emit_event("denied", request=request_id)
                raise ApprovalDeniedError(answer["reason"], {"request": request_id, "text": question, "topic": topic})

    def enforce_gate(self, setting: str | float, confidence: float, name: str, request_id: str, question: str) -> None:
        """Require approval at the automation profile's gate `name`, unless `setting` accepts `confidence`."""
        if not is_auto_approved(setting, confidence):
            self.require_approval(f"{GATE_PREFIX} {name} {request_id}", question, f"the {name} gate")


def is_auto_approved(setting: str | float, confidence: float) -> bool:
    return setting == "auto" if isinstance(setting, str) else confidence >= setting - 1e-9
