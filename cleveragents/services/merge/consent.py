"""What the user has agreed to apply: a code tree, and the flags that were shown with it."""

from dataclasses import dataclass

from cleveragents.core.errors import EXIT_WAITING, Error, PlanCommand
from cleveragents.services.plan_context import PlanContext


@dataclass
class Consent:
    code_tree: str | None = None  # None accepts any changes from the user's checks, hooks and `--resolve`
    flags: frozenset[str] = frozenset()

    def require_same_code(self, context: PlanContext) -> None:
        if self.code_tree not in (None, context.plan.get_code_tree()):
            message = "The plan's code has changed since you read it. Nothing was applied."
            raise Error("plan_changed", message, "Read the diff again, then apply it.", EXIT_WAITING)

    def require_accepted_flags(self, context: PlanContext, flags: list[str], can_ask: bool) -> None:
        """Ask the user about flags that they have not accepted. Raise `flagged` unless they accept."""
        if self.flags.issuperset(flags):
            return
        question = "This plan needs a review first, because it:" + "".join(f"\n  {flag}" for flag in flags)
        confirm = context.ui.confirm if can_ask else None
        if not confirm or not confirm(f"{question}\nApply it?"):
            hint = t"Read {PlanCommand('diff')}, then run {PlanCommand('apply', '--yes')}."
            raise Error("flagged", question, hint, EXIT_WAITING)
        self.flags = self.flags.union(flags)
