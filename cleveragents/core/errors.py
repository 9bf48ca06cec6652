"""Errors. Each has a stable code, a message with the cause, and a next action that each interface formats."""

from typing import NamedTuple
lazy from string.templatelib import Template

lazy from cleveragents.core.redaction import redact_text

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_WAITING = 3
EXIT_INTERRUPTED = 130
CLI_PREFIX = "cleveragents plan "

type Hint = str | Template  # a t-string can interpolate a `PlanCommand`, or another hint


class PlanCommand(NamedTuple):
    """A `plan` subcommand in a hint. With no `plan_id`, it applies to the plan that the error is about."""

    name: str
    arguments: str = ""
    plan_id: str | None = None


def format_hint(hint: Hint, plan_id: str = "PLAN", prefix: str = CLI_PREFIX) -> str:
    """Return `hint` as text, with each command spelled as `prefix`, its name, its plan and its arguments."""

    def format_part(part: object) -> str:
        if isinstance(part, PlanCommand):
            words = prefix + part.name, plan_id if part.plan_id is None else part.plan_id, part.arguments
            return f"`{' '.join(filter(None, words))}`"
        if isinstance(part, Template):
            return "".join(item if isinstance(item, str) else format_part(item.value) for item in part)
        return str(part)

    return hint if isinstance(hint, str) else format_part(hint).strip()


def list_commands(hint: object) -> list[PlanCommand]:
    if isinstance(hint, Template):
        return [command for value in hint.values for command in list_commands(value)]
    return [hint] if isinstance(hint, PlanCommand) else []


def strip_plan_commands(hint: Hint) -> str:
    """Return `hint` for a plan that no longer exists: without each nested hint that has a command for that plan."""
    if not isinstance(hint, Template):
        return str(hint)
    if any(isinstance(value, PlanCommand) and value.plan_id is None for value in hint.values):
        return ""
    if not any(isinstance(value, Template) for value in hint.values):
        return format_hint(hint)
    return "".join(strip_plan_commands(item if isinstance(item, str) else item.value) for item in hint).strip()


class Error(Exception):
    """`message` names the cause, `hint` the next step, and `code` is a stable name for scripts."""

    code: str
    exit_code = EXIT_FAILED

    def __init__(self, code: str, message: str, hint: Hint, exit_code: int = EXIT_FAILED) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.next_action = hint
        self.exit_code = exit_code

    @property
    def hint(self) -> str:
        return format_hint(self.next_action)

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle without `__init__`, whose parameters differ from `args` and between subclasses."""
        return _create_error, (type(self), self.args), self.__dict__


def format_error(error: Error, plan_id: str | None = None, prefix: str = CLI_PREFIX) -> Error:
    """Return `error` as an interface shows it: redacted, and with `plan_id` and `prefix` in its hint's commands."""
    hint = format_hint(error.next_action, plan_id or "PLAN", prefix)
    return Error(error.code, redact_text(error.message), redact_text(hint), error.exit_code)


def _create_error(error_class: type[Error], args: tuple[object, ...]) -> Error:
    return error_class.__new__(error_class, *args)


class FixedCodeError(Error):
    """The base of the errors that callers catch by type. A subclass sets `code`, and the default `exit_code`."""

    def __init__(self, message: str, hint: Hint, exit_code: int | None = None) -> None:
        super().__init__(self.code, message, hint, exit_code or self.exit_code)


class NoSuchPlanError(FixedCodeError):
    code, exit_code = "no_such_plan", EXIT_USAGE


class ChecksFailedError(FixedCodeError):
    code, exit_code = "checks_failed", EXIT_WAITING


class RemoteError(FixedCodeError):
    code = "remote_failed"


class NoKeyError(FixedCodeError):
    code, exit_code = "no_key", EXIT_USAGE


class StepFailedError(FixedCodeError):
    code = "step_failed"


class ConflictError(FixedCodeError):
    code, exit_code = "conflict", EXIT_WAITING


class NoTargetError(FixedCodeError):
    code, exit_code = "no_target", EXIT_USAGE


class NotARepoError(FixedCodeError):
    code, exit_code = "not_a_repo", EXIT_USAGE


class SetupFailedError(FixedCodeError):
    code = "setup_failed"


class PlanRunningError(FixedCodeError):
    code = "plan_running"


class UntrustedError(FixedCodeError):
    code, exit_code = "untrusted", EXIT_WAITING


class StuckError(FixedCodeError):
    code, exit_code = "stuck", EXIT_WAITING


class PushRejectedError(RemoteError):
    code = "push_rejected"


class DefinitionNotFoundError(FixedCodeError):
    code, exit_code = "not_found", EXIT_USAGE
    _has_location = False

    def set_location(self, location: str) -> None:
        """Prefix the message with the file that has the reference. The innermost caller's `location` is kept."""
        if not self._has_location:
            self.message, self._has_location = f"{location}: {self.message}", True
