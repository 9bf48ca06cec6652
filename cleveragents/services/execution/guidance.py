"""Validating text that a user adds to a plan: guidance, or the reason for a denial or a cancellation."""

from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.plans.local.options import MAX_TEXT_BYTES
from cleveragents.plans.plan import Plan
from cleveragents.services.creation.goal import sanitize_text
from cleveragents.services.execution.actor_factory import register_api_key


def prepare_user_text(plan: Plan, text: str) -> None:
    """Raise if `text` is too long. Register the plan's API key, so that it is redacted if `text` contains it."""
    if len(text) > MAX_TEXT_BYTES:
        raise Error("bad_usage", f"The text is over {MAX_TEXT_BYTES // 1024} KiB.", "Shorten it.", EXIT_USAGE)
    if text:
        register_api_key(plan)


def validate_guidance(plan: Plan, text: str) -> str:
    """Return `text` as it may be stored."""
    if not text.strip():
        raise Error("bad_usage", "The guidance is empty.", "Say what the agent should do.", EXIT_USAGE)
    plan.require_open()
    prepare_user_text(plan, text)
    return sanitize_text(text)
