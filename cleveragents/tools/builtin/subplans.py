"""The tool with which an agent delegates parts of its goal to subplans."""

from typing import Annotated

from pydantic import Field, ValidationError

from cleveragents.definitions.schemas.subplans import SubplanBatch, SubplanMergeStrategy, SubplanMode, SubplanSpec
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.tool import FunctionTool
from cleveragents.tools.workspace import Workspace


def spawn_subplans(
    workspace: Workspace,
    subplans: list[SubplanSpec],
    mode: SubplanMode | None = None,
    merge: SubplanMergeStrategy | None = None,
    max_parallel: int | None = None,
    retries: int | None = None,
    fail_fast: bool | None = None,
    timeout: Annotated[float | None, Field(description="Seconds for each attempt")] = None,
    rationale: str = "",
    confidence: Annotated[float, Field(ge=0, le=1)] | None = None,
) -> ToolResult:
    """Hand separable parts of the goal to other agents, each on its own branch cut from yours. They see nothing of
    this conversation, so each goal must stand alone. Returns when their work is merged into your files."""
    options = {"mode": mode, "merge": merge, "max_parallel": max_parallel, "retries": retries, "fail_fast": fail_fast}
    plans = [subplan.model_dump() for subplan in subplans]
    try:
        batch = SubplanBatch.model_validate({"plans": plans, "timeout": timeout, **options})
    except ValidationError as error:
        raise ToolCallError("; ".join(item["msg"] for item in error.errors())) from None
    if not workspace.run_subplans:
        raise ToolCallError("This work cannot have subplans. Do it yourself.")
    return workspace.run_subplans(batch, {"rationale": rationale, "confidence": confidence})


class SpawnSubplansTool(FunctionTool):
    is_composite = True  # so that it is called again after an interruption, and resumes the same subplans
    is_repeatable = False


SPAWN_SUBPLANS = SpawnSubplansTool("spawn_subplans", spawn_subplans, can_write=True)
