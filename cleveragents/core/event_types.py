"""The types and fields of events. Journals store these names, so they are part of the released format."""

from typing import Any, Literal, Required, TypedDict

# fmt: off
type EventType = Literal[
    "started", "state", "saved", "stopped", "restored", "rewound", "applied", "reverted", "estimate", "note",
    "conversation", "prompt", "reply", "text", "waiting", "retry", "compacting", "compacted", "attached", "attempt",
    "tool_call", "tool_result", "commit", "left_out", "undone", "sandbox", "forge_write", "node", "subplan",
    "checking", "check", "unrunnable", "question", "answer", "denied", "decision", "superseded",
    "settings", "plan", "imported", "masked", "cut_short",
]
# fmt: on


class EventFields(TypedDict, total=False):
    """Each comment names the event types that introduce the fields below it. Other types reuse them."""

    # started, state, stopped, applied, note
    plan: Any
    base: str
    target: str | None
    dirty: bool
    phase: str
    state: str
    reason: str
    code: str
    commit: Any  # None in the `tool_result` of a call that changed nothing
    squashed: bool
    text: str
    # restored, rewound, decision, superseded
    data: Any
    counts: dict[str, Any]
    undoes: list[int]
    live: list[int]
    guidance: list[str]
    old_tip: str
    to: str
    made: dict[str, Any]
    decision: int
    # conversation, prompt, reply, retry, attempt
    model: str
    persona: str | None
    fingerprint: str | None
    system: str
    window: int | None
    messages: list[Any]
    guides: list[str]
    message: Any
    reviewed_tree: str | None
    usage: dict[str, Any]
    wait: float
    feedback: str
    # tool_call, tool_result, commit, sandbox, forge_write
    step: int
    call_id: str
    tool: str
    actor: Any
    arguments: dict[str, Any]
    tree: str
    writable: bool
    own: bool
    ran: bool
    repeatable: bool
    value: Any
    interrupted: bool
    subject: str
    paths: Any  # a list in `commit`, and reasons by path in `left_out` and `undone`
    backend: str
    network: bool
    allowance: Any
    # node, subplan, check, unrunnable
    id: str
    name: str
    output: Any
    news: str
    spent: dict[str, Any]
    on_base: bool
    seconds: float
    passed: bool
    how: str
    command: str
    # question, answer
    request: str
    topic: str
    approved: bool
    always: bool
    # settings, imported, masked
    checks: list[str]
    source: str
    said: Any
    answer: dict[str, Any]


class Event(EventFields, total=False):
    type: Required[EventType]
    time: float
    seq: int  # its line in the journal
    aside: str  # the subtask that emitted it
    undone: bool  # the plan has been rewound to before it
