"""The API's request and response models, which also define its OpenAPI and MCP schemas."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from cleveragents.core.constants import Phase, ProcessingState
from cleveragents.plans.local.options import MAX_TEXT_BYTES

RequiredAction = Literal["approval", "answer", "conflict", "repair", "resume", "review"]


class RequestModel(BaseModel):
    """Unknown keys are rejected, so that no option is silently ignored."""

    # With a length limit, pydantic also rejects strings that are not valid Unicode.
    model_config = ConfigDict(extra="forbid", str_max_length=MAX_TEXT_BYTES, use_attribute_docstrings=True)


class ResponseModel(BaseModel):
    """Extra fields from the command line's JSON output are preserved."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        # Encode first to replace the surrogates in file names that are not valid UTF-8.
        return cls.model_validate_json(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))


class Options(RequestModel):
    checks: list[str] = []
    """Commands that must pass, in addition to the configured checks."""
    invariants: list[str] = []
    """Rules that the plan must follow."""
    model: str | None = None
    """The model, such as anthropic/NAME or openai/NAME."""
    base: str | None = None
    """The commit to start from. Defaults to HEAD."""
    dirty: bool = False
    """Start from a snapshot of the checkout's uncommitted changes."""
    automation_profile: str | None = None
    """When to ask for approval. Must be at least as strict as the configured profile."""
    max_turns: int | None = None
    """Pause after this many model calls. No limit may exceed its configured value."""
    max_cost: float | None = None
    """Pause after spending this many US dollars."""
    max_time: float | None = None
    """Pause after this many seconds."""
    attempts: int = Field(default=1, ge=1, le=16)
    """The number of plans to create and compare. The first is returned, and lists the others in `rivals`."""
    subplans: bool = False
    """Let the agent delegate parts of the goal to subplans."""
    apply: bool = False
    """Apply the plan when it is complete, unless it has flags."""


class Comment(RequestModel):
    path: str = Field(min_length=1)
    line: int = Field(ge=1)
    side: Literal["old", "new"] = "new"
    """Whether `line` refers to the file before or after the change."""
    code: str = ""
    """The line's text, which lets the agent find it after it has moved."""
    text: str = Field(pattern=r"\S")


class CheckVerdict(ResponseModel):
    name: str
    mode: Literal["required", "informational"]
    passed: bool | None
    """The verdict on the current code. Null if the check has not run on it."""
    message: str


class ModelUsage(ResponseModel):
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    """Null for a model with no known price."""


class Summary(ResponseModel):
    id: str
    name: str
    title: str
    phase: Phase
    processing_state: ProcessingState
    reason: str
    """Why the plan stopped."""
    needs: RequiredAction | None
    """The action that the user must take, if any."""
    branch: str
    tip: str | None
    """The last commit on the plan's local branch."""
    target: str | None
    base: str
    parent: str | None
    rivals: list[str]
    """The ids of the other attempts at the same goal."""
    checks: list[CheckVerdict]
    confidence: float
    usage: ModelUsage
    summary: str
    created: str


class ChangeStats(ResponseModel):
    path: str
    added: int | None
    """Null for a binary file."""
    removed: int | None


class ApprovalQuestion(ResponseModel):
    request: str
    """The id of this request, for `approve` and `deny`."""
    text: str
    topic: str
    """The scope of an approval with `always`."""


class Status(Summary):
    goal: str
    steps: list[str]
    """The steps of the plan's strategy."""
    guidance: list[str]
    evidence: list[str]
    output: Any
    """The typed result, if the action defines one."""
    changes: list[ChangeStats]
    flags: list[str]
    """Each completes the sentence "This plan ...". Applying a plan with flags requires `yes`."""
    question: ApprovalQuestion | None
    """The pending approval request."""
    revision: str
    """Identifies the plan's tip and code. Pass it to `apply` to reject any later change."""


class FileVersion(ResponseModel):
    mode: str
    blob: str


class ChangedFile(ChangeStats):
    old_path: str | None
    """The previous path of a renamed file."""
    old: FileVersion | None
    new: FileVersion | None


class Changes(ResponseModel):
    revision: str
    files: list[ChangedFile]


class Commit(ResponseModel):
    commit: str
    subject: str
    step: int | None
    tool: str | None
    actor: str | None
    changes_code: bool
    """False if the commit changes only the plan file."""
    decision: str | None
    """The id of the last decision before the commit's step."""


class Decision(ResponseModel):
    id: str
    parent: str | None
    type: str
    question: str
    chosen: str
    alternatives: list[str]
    rationale: str
    confidence: float | None
    step: int
    superseded: bool


class CorrectionPreview(ResponseModel):
    """What reverting a decision would undo."""

    commits: list[dict[str, Any]]
    files: list[str]
    decisions: list[Decision]
    subplans: list[str]
    guidance: list[str]


class MergeConflict(ResponseModel):
    path: str
    kind: str


class MergePreview(ResponseModel):
    clean: bool | None
    conflicts: list[MergeConflict]
    target_moved: bool | None
    """If true, the checks will run again on the merged tree."""
    obstacle: str | None


class Event(ResponseModel):
    """A journal event. Its other fields depend on `type`."""

    seq: int
    """The event's 1-based index in the plan's journal."""
    type: str
    time: float
