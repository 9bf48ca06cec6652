"""Constants and types that help and shell completion need. They are separate so that those import little."""

from typing import Literal

PLANS_DIR = ".cleveragents/plans"
BRANCH_PREFIX = "cleveragents/"
SHORT_ID_LENGTH = 6
DISABLE_PLUGINS_VARIABLE = "PYDANTIC_DISABLE_PLUGINS"  # set by the CLI for its own process only
PLAN_NAME_PATTERN = rf"[\w-]+-[0-9a-z]{{{SHORT_ID_LENGTH}}}"  # <slug>-<short id>

Phase = Literal["action", "strategize", "execute", "apply"]
ProcessingState = Literal[
    "queued", "processing", "paused", "complete", "errored", "conflicted", "constrained", "applied", "cancelled"
]
HookEvent = Literal["post-commit", "post-merge", "post-checkout", "post-rewrite", "pre-commit", "pre-push"]


def get_short_id(full_id: str) -> str:
    return full_id[-SHORT_ID_LENGTH:].lower()
