"""The HTTP API's routes. Each makes one Python API call, which FastAPI runs on a worker thread."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from cleveragents.api import Changes, Client, Comment, Commit, Decision, Event, Options, Status, Summary
from cleveragents.api.models import CorrectionPreview, MergePreview, RequestModel
from cleveragents.core.constants import ProcessingState
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.git.repo import Repo
from cleveragents.plans.record import ObjectId
from cleveragents.server import highlight
from cleveragents.services.execution.correction import CorrectionMode


class ErrorDetail(BaseModel):
    code: str
    message: str
    hint: str


class ErrorResponse(BaseModel):
    error: ErrorDetail


class StartRequest(Options):
    goal: str | None = None
    """The task. Specify either `goal` or `action`."""
    action: str | None = None
    arguments: dict[str, str] = {}
    """The arguments of `action`."""
    projects: list[str] = []


class ApplyRequest(RequestModel):
    revision: str | None = None
    """The `revision` of the reviewed status or changes. If the plan has changed since, it is not applied."""
    yes: bool = False
    """Apply even if something is flagged."""
    squash: bool = False


class ReasonRequest(RequestModel):
    reason: str = ""


class ApproveRequest(RequestModel):
    request: str | None = None
    """The `request` of the reviewed question. If the plan's pending question differs, it is not answered."""
    always: bool = False


class DenyRequest(ReasonRequest):
    request: str | None = None
    """The `request` of the reviewed question, as for approve."""


class GuidanceRequest(RequestModel):
    text: str = ""
    comments: list[Comment] = []


class CorrectionRequest(RequestModel):
    guidance: str
    mode: CorrectionMode = "revert"


async def _get_client(request: Request) -> Client:
    client: Client = request.app.state.client
    return client


ClientDependency = Annotated[Client, Depends(_get_client)]
AfterQuery = Annotated[int, Query(ge=0, description="Omit the events up to this `seq`.")]
CommitQuery = Annotated[str | None, Query(description="One of the plan's commits, instead of the whole plan.")]
PathsQuery = Annotated[list[str], Query()]
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorResponse, "description": "Refused or failed"}}

router = APIRouter(responses=ERROR_RESPONSES)


@router.post("/plans", status_code=201, name="start")
def start_plan(client: ClientDependency, body: StartRequest) -> Status:
    """Start a plan in the background, from a goal or an action."""
    if body.action is not None and body.goal is None:
        return client.use(body.action, body.arguments, body.projects, body)
    if body.goal is None or body.action is not None or body.arguments or body.projects:
        message = "A plan starts from a goal, or from an action and its arguments."
        raise Error("bad_usage", message, "Specify either `goal` or `action`.", EXIT_USAGE)
    return client.start(body.goal, body)


@router.get("/plans", name="plans")
def list_plans(client: ClientDependency, state: ProcessingState | None = None) -> list[Summary]:
    """List the repo's plans, oldest first."""
    return client.plans(state)


@router.get("/plans/{id}", name="status")
def get_status(client: ClientDependency, id: str) -> Status:
    """Get a plan's status."""
    return client.status(id)


@router.get("/plans/{id}/diff", response_class=PlainTextResponse, name="diff")
def get_diff(client: ClientDependency, id: str, commit: CommitQuery = None, path: PathsQuery = []) -> str:
    """Get a plan's patch."""
    return client.diff(id, commit, path)


@router.get("/plans/{id}/changes", name="changes")
def get_changes(client: ClientDependency, id: str, commit: CommitQuery = None) -> Changes:
    """List the files that a plan changes, with their blob ids."""
    return client.changes(id, commit)


@router.get("/plans/{id}/commits", name="commits")
def list_commits(client: ClientDependency, id: str) -> list[Commit]:
    """List a plan's commits, oldest first."""
    return client.commits(id)


@router.get("/plans/{id}/decisions", name="decisions")
def list_decisions(client: ClientDependency, id: str, superseded: bool = False) -> list[Decision]:
    """List a plan's decision tree, parents first."""
    return client.decisions(id, superseded)


@router.get("/plans/{id}/subplans", name="subplans")
def list_subplans(client: ClientDependency, id: str) -> list[Status]:
    """List a plan's subplans."""
    return client.subplans(id)


@router.get("/plans/{id}/attempts", name="attempts")
def list_attempts(client: ClientDependency, id: str) -> list[Status]:
    """List a plan and the other attempts at its goal, best first."""
    return client.attempts(id)


@router.get("/plans/{id}/merge", name="merge")
def preview_merge(client: ClientDependency, id: str) -> MergePreview:
    """Check whether a plan would merge into its target now."""
    return client.merge(id)


@router.get("/runs/{id}/trace", name="trace")
def get_trace(client: ClientDependency, id: str, after: AfterQuery = 0) -> list[Event]:
    """List a plan's recorded events."""
    return client.trace(id, after)


@router.post("/plans/{id}/apply", name="apply")
def apply_plan(client: ClientDependency, id: str, body: ApplyRequest | None = None) -> Status:
    """Merge a plan into its target. The response is sent after any checks have run."""
    body = body or ApplyRequest()
    return client.apply(id, body.revision, body.yes, body.squash)


@router.post("/plans/{id}/cancel", name="cancel")
def cancel_plan(client: ClientDependency, id: str, body: ReasonRequest | None = None) -> Status:
    """Close a plan, stopping it if it is running. Its branch stays."""
    return client.cancel(id, body.reason if body else "")


@router.post("/plans/{id}/pause", name="pause")
def pause_plan(client: ClientDependency, id: str) -> Status:
    """Stop a running plan so that it can be resumed later."""
    return client.pause(id)


@router.post("/plans/{id}/resume", name="resume")
def resume_plan(client: ClientDependency, id: str) -> Status:
    """Resume a stopped plan. This does not approve a pending request."""
    return client.resume(id)


@router.post("/plans/{id}/approve", name="approve")
def approve_request(client: ClientDependency, id: str, body: ApproveRequest | None = None) -> Status:
    """Approve a plan's pending request, and resume the plan."""
    body = body or ApproveRequest()
    return client.approve(id, body.request, body.always)


@router.post("/plans/{id}/deny", name="deny")
def deny_request(client: ClientDependency, id: str, body: DenyRequest | None = None) -> Status:
    """Deny a plan's pending request, and resume the plan."""
    body = body or DenyRequest()
    return client.deny(id, body.request, body.reason)


@router.post("/plans/{id}/prompt", name="prompt")
def prompt_plan(client: ClientDependency, id: str, body: GuidanceRequest) -> Status:
    """Send guidance or review comments. A stopped plan resumes."""
    return client.prompt(id, body.text, body.comments)


@router.get("/decisions/{decision}/preview", name="preview_correction")
def preview_correction(client: ClientDependency, decision: str) -> CorrectionPreview:
    """Describe what reverting a decision would undo."""
    return client.preview_correction(decision)


@router.post("/decisions/{decision}/correct", name="correct")
def correct_decision(client: ClientDependency, decision: str, body: CorrectionRequest) -> Status:
    """Correct a decision, and resume the plan."""
    return client.correct(decision, body.guidance, body.mode)


@router.get("/hunks", name="hunks")
def get_hunks(
    client: ClientDependency,
    path: Annotated[str, Query(description="Used only to select the language.")] = "",
    old: ObjectId | None = None,
    new: ObjectId | None = None,
    use_color: Annotated[bool, Query(alias="colour")] = True,
    has_full_context: Annotated[bool, Query(alias="whole", description="Include every unchanged line.")] = False,
) -> highlight.HighlightedDiff:
    """Get the highlighted diff between the blobs `old` and `new`, whose ids come from `changes`."""
    objects = Repo(client.root).objects
    old_content, new_content = (objects.read_object(blob_id) if blob_id else b"" for blob_id in (old, new))
    return highlight.highlight_diff(old_content, new_content, path, use_color, has_full_context)
