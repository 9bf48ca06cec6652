"""The plan file: its schema, and the allowed phase and state transitions."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Final, Literal, get_args

from pydantic import ConfigDict, Field

from cleveragents.core import cache, redaction, yaml_files
from cleveragents.core.constants import Phase, ProcessingState
from cleveragents.core.errors import Error, PlanCommand
from cleveragents.core.generated_yaml import dump_yaml
from cleveragents.core.yaml_files import StrictModel
from cleveragents.definitions.rules import Allowance, ApprovalRules, Contract
from cleveragents.git.repo import Repo
from cleveragents.plans.check import Check

FORMAT_VERSION: Final = 1
RECORD_CACHE_DIRECTORY = "cache/records"
MAX_RECORD_BYTES = 4 * 2**20
INTERRUPTED_REASON = "Interrupted: its process ended without warning."

ObjectId = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
PlanId = Annotated[str, Field(pattern=r"^[0-9A-Z]{26}$")]  # used in directory and ref names

PHASE_TRANSITIONS: dict[Phase, set[Phase]] = {
    "action": {"strategize"},
    "strategize": {"execute", "apply"},
    "execute": {"apply"},
    "apply": {"execute"},  # back, to repair a merge that fails its checks
}
_IDLE_TRANSITIONS: set[ProcessingState] = set(get_args(ProcessingState)) - {"paused", "errored"}
STATE_TRANSITIONS: dict[ProcessingState, set[ProcessingState]] = {
    "queued": _IDLE_TRANSITIONS | {"paused", "errored"},
    "processing": {"paused", "complete", "errored", "constrained", "cancelled"},
    **dict.fromkeys(("paused", "complete", "errored", "constrained"), _IDLE_TRANSITIONS),
    "conflicted": {"queued", "paused", "complete", "errored", "constrained", "cancelled"},
    "applied": {"cancelled"},  # by a revert
    "cancelled": set(),
}


class PlanInvariant(StrictModel):
    text: str
    source: str
    non_overridable: bool = False


class PlanStrategy(StrictModel):
    summary: str
    steps: list[str] = []


class PlanUsage(StrictModel):
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0


class DecisionRecord(StrictModel):
    id: int = 0  # 1-based index in the list
    parent: int | None = None
    type: Literal[
        "prompt_definition", "invariant_enforced", "strategy_choice", "implementation_choice", "subplan_spawn",
        "error_recovery", "user_intervention",
    ] | None = None  # fmt: skip
    question: str = ""
    chosen: str = ""
    alternatives: list[str] = []
    rationale: str = ""
    confidence: float | None = None
    commit: ObjectId | None = None  # the branch tip at the time; None if the decision was created with the plan
    step: int = 0  # tool call count at the time
    turn: int = 0  # model call count at the time
    superseded: bool = False


class SubplanEntry(StrictModel):
    """One attempt at a task that the plan has delegated."""

    name: str
    id: PlanId
    decision: int  # the id of the decision that spawned it
    attempt: int = 1
    outcome: Literal["open", "merged", "failed", "cancelled", "undone"] = "open"
    note: str = ""


class PlanConflict(StrictModel):
    merging: ObjectId  # the commit being merged into the plan
    paths: dict[str, str]
    state_before: ProcessingState


class AdoptedFile(StrictModel):
    """A plan file that the user wrote, which has become the record."""

    file: str = Field(pattern=r"^\.cleveragents/plans/[A-Za-z0-9_][A-Za-z0-9_-]*\.ya?ml$")
    blob: ObjectId


class PlanRecord(StrictModel):
    model_config = ConfigDict(validate_assignment=True)

    format: Literal[1]
    id: PlanId
    title: str
    phase: Phase
    processing_state: ProcessingState
    reason: str = ""  # why it stopped
    waiting_for: str = ""  # the code of that error
    goal: str
    guidance: list[str] = []
    definition_of_done: str
    invariants: list[PlanInvariant] = []
    summary: str = ""
    evidence: list[str] = []
    output: Any = None
    checks: list[Check] = []
    estimate: str = ""
    strategy: PlanStrategy | None = None
    decisions: list[DecisionRecord] = []
    rewinds: int = 0  # the number of corrections and rollbacks that undid something
    subplans: list[SubplanEntry] = []
    parent: PlanId | None = None
    rivals: list[PlanId] = []  # the other attempts at the same goal
    todos: list[dict[str, str]] = []
    amendments: list[str] = []  # changes that users made to the plan after it started
    answers: list[str] = []  # approvals and denials
    issue: int | None = None  # the number of the issue that the goal came from
    remarks: list[str] = []  # the review comments and CI failures that have been imported
    conflict: PlanConflict | None = None
    reverted: bool = False
    action: str
    arguments: dict[str, Any] = {}
    attachments: list[str] = []
    projects: list[str] = []
    linked: list[str] = []  # the same plan in the project's other repos
    strategy_actor: str
    execution_actor: str
    estimation_actor: str | None = None
    review_actor: str | None = None
    invariant_actor: str | None = None
    apply_actor: str | None = None
    escalation_actor: str | None = None
    delegates: list[str] = []  # the other actors that its subplans may use
    read_only: bool = False
    allow: list[Allowance] | None = None
    allow_above: list[list[Allowance]] = []  # the allowances of each ancestor plan
    ask: ApprovalRules | None = None
    inside: list[str] | None = None  # the paths that its projects allow it to write
    read_only_paths: list[str] = []
    tools: list[str] = []  # attached to its resources
    withheld_tools: list[str] = []  # attached to other resources
    contract: Contract | None = None
    outputs_schema: dict[str, Any] | None = None
    automation_profile: str
    settings: dict[str, Any] = {}
    usage: PlanUsage = Field(default_factory=PlanUsage)
    models: list[str] = []  # the models that it has used
    turns: int = 0  # model calls
    steps: int = 0  # tool calls
    seconds: float = 0  # total run time
    failures: dict[str, int] = {}  # failure count by check name
    created: str
    adopted: AdoptedFile | None = None
    target: str | None = None
    folder: str = ""
    base: ObjectId
    dirty: bool = False  # the base is a snapshot of uncommitted work
    synced: ObjectId | None = None  # the last commit merged in from the target's side
    checked_tree: str | None = None
    definitions: dict[str, str] = {}  # content hash by kind and name

    def copy_with_changes(self, **changes: Any) -> PlanRecord:
        for current, requested, allowed in (
            (self.phase, changes.get("phase", self.phase), PHASE_TRANSITIONS[self.phase]),
            (self.processing_state, changes.get("processing_state"), STATE_TRANSITIONS[self.processing_state]),
        ):
            if requested not in (None, current, *allowed):
                message = f"This plan is {current}, and cannot change to {requested}."
                raise Error("bad_transition", message, t"{PlanCommand('status')} shows the possible next steps.")
        record = self.model_copy()
        for name, value in changes.items():
            setattr(record, name, value)
        return record

    def dump_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = _replace_surrogates(redaction.redact_data(self.model_dump(exclude_defaults=True)))
        return fields

    def render_yaml(self, previous_text: str = "") -> bytes:
        """Return the plan file's content, preserving the comments in `previous_text`."""
        fields = self.dump_fields()
        if previous_text:
            return yaml_files.update_yaml(previous_text, fields).encode()
        return f"# A CleverAgents plan: its goal, its reasoning and its result.\n{dump_yaml(fields)}".encode()


def read_record(repo: Repo, blob_id: str, source: str) -> PlanRecord:
    if fields := cache.load_value(repo.local_dir / RECORD_CACHE_DIRECTORY / blob_id):
        with suppress(ValueError):
            return PlanRecord.model_validate(fields)
    content = repo.objects.read_object(blob_id)
    if len(content) > MAX_RECORD_BYTES:
        raise Error("bad_plan", f"{source} is larger than 4 MiB.", "Restore it from the branch's history.")
    text = content.decode("utf-8-sig", errors="replace")
    data = yaml_files.parse_yaml(text, source)
    if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > FORMAT_VERSION:
        message = f"{source} is in plan format {data['format']}, and this version reads up to format {FORMAT_VERSION}."
        raise Error("newer_format", message, "Upgrade CleverAgents. The plan has not been touched.")
    record = yaml_files.validate_document(PlanRecord, data, text, source)
    cache_record(repo, blob_id, record.model_dump(mode="json"))
    return record


def cache_record(repo: Repo, blob_id: str, fields: dict[str, Any]) -> None:
    """Cache the parsed `fields` of the plan file under `blob_id`."""
    cache.save_value(repo.local_dir / RECORD_CACHE_DIRECTORY / blob_id, fields)


def _replace_surrogates(value: Any) -> Any:
    """Replace the surrogates that file names and arguments contain when they are not valid UTF-8."""
    if isinstance(value, dict):
        return {_replace_surrogates(key): _replace_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_surrogates(item) for item in value]
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def get_index_path(repo: Repo, index_name: str) -> Path:
    return repo.local_dir / "cache/index" / index_name
