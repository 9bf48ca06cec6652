"""`published.json`: what this clone has pushed of a plan, and with which options."""

from pydantic import BaseModel, ValidationError

from cleveragents.core import files
from cleveragents.core.errors import Error, PlanCommand
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import ObjectId

REPAIR_HINT = t"Delete that file. Then run {PlanCommand('publish')} with the options that you gave it before."


class PublishOptions(BaseModel):
    """The options of `plan publish`, which are saved for later rounds."""

    remote: str = ""
    branch: str = ""
    squash: bool = False
    draft: bool = False
    signoff: bool = False


class PublishState(BaseModel):
    commit: ObjectId | None = None  # the remote branch's tip at the last push or import
    habits: PublishOptions = PublishOptions()
    has_asked: bool = False  # whether GitLab was asked for a merge request
    owes_reply: int | None = None  # the pull request whose review has no reply yet


def load_state(plan: Plan) -> PublishState:
    path = plan.local_dir / "published.json"
    try:
        return PublishState.model_validate(files.read_json(path, dict[str, object](), REPAIR_HINT))
    except ValidationError:
        raise Error("damaged_state", f"The state file {path} is damaged.", REPAIR_HINT) from None


def update_state(plan: Plan, **changes: object) -> None:
    content = load_state(plan).model_copy(update=changes).model_dump_json(exclude_defaults=True)
    files.write_atomically(plan.local_dir / "published.json", content.encode(), is_durable=True)
