"""Exporting a session as one JSON file, and importing it in another repo or on another machine."""

import hashlib
import json
from typing import Annotated, Any, BinaryIO, Literal

from pydantic import ConfigDict, Field, ValidationError

from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.core.yaml_files import StrictModel
from cleveragents.git.repo import Repo, format_single_line
from cleveragents.services.chat.store import ChatSession

SCHEMA_VERSION = 1
MAX_EXPORT_BYTES = 32 * 2**20
# `checks` is omitted because it contains commands, and `plans` because they are local.
EXPORTED_FIELDS = ("id", "title", "actor", "created", "usage", "messages")
REEXPORT_HINT = "Nothing was imported. Make the file again with `cleveragents session export`."

Timestamp = Annotated[str, Field(pattern=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}Z$")]
TokenCount = Annotated[int, Field(ge=0, lt=2**53)]


class ExportModel(StrictModel):
    model_config = ConfigDict(strict=True)


class ExportedUsage(ExportModel):
    input_tokens: TokenCount
    output_tokens: TokenCount
    cost_usd: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None


class ExportedCall(ExportModel):
    tool: str
    arguments: str


class ExportedMessage(ExportModel):
    id: str
    sequence: int
    role: Literal["user", "assistant"]
    text: str
    time: Timestamp
    calls: list[ExportedCall]
    stopped: bool
    usage: ExportedUsage


class ExportedSession(ExportModel):
    id: Annotated[str, Field(pattern=r"^[0-9A-Z]{26}$")]
    title: str
    actor: Annotated[str, Field(pattern=r"^[^$]{1,500}$")] | None  # a `${VAR}` would be expanded
    created: Timestamp
    usage: ExportedUsage
    messages: Annotated[list[ExportedMessage], Field(fail_fast=True)]


def export_session(chat: ChatSession) -> dict[str, Any]:
    details = chat.build_details()
    # Replace lone surrogates, which a provider can send and other programs cannot decode.
    text = json.dumps({key: details[key] for key in EXPORTED_FIELDS}, ensure_ascii=False).encode(errors="replace")
    session = _parse_json(text)
    return {"schema_version": SCHEMA_VERSION, "checksum": _compute_checksum(session), "session": session}


def import_session(repo: Repo, file: BinaryIO, filename: str) -> ChatSession:
    """Create a session with the messages of the export in `file`."""
    session = _parse_export(file.read(MAX_EXPORT_BYTES + 1), filename)
    messages = sorted(session.messages, key=lambda message: message.sequence)
    if [message.sequence for message in messages] != list(range(1, len(messages) + 1)):
        raise _create_export_error(filename, "has messages that are not numbered 1, 2, 3 and so on")
    transcript = [message.model_dump(exclude={"id", "sequence"}) for message in messages]
    chat, usage = ChatSession(repo), session.usage.model_dump()
    with chat.lock_journal() as events:
        events.emit_event("imported", source=session.id, actor=session.actor, said=transcript, usage=usage)
    return chat


def _parse_export(content: bytes, filename: str) -> ExportedSession:
    if len(content) > MAX_EXPORT_BYTES:
        raise _create_export_error(filename, f"is over {MAX_EXPORT_BYTES // 2**20} MiB")
    try:
        data = _parse_json(content)
        checksum = _compute_checksum(data.get("session")) if isinstance(data, dict) else None
    except (ValueError, RecursionError) as error:
        raise _create_export_error(filename, f"is not JSON: {format_single_line(str(error), 200)}") from None
    if not checksum or type(version := data.get("schema_version")) is not int or version < 1:
        raise _create_export_error(filename, "is not an exported session: it has no schema_version")
    if version > SCHEMA_VERSION:
        message = f"{filename} has schema version {version}, and this version reads up to {SCHEMA_VERSION}."
        raise Error("newer_format", message, "Upgrade CleverAgents. Nothing was imported.", EXIT_USAGE)
    if data.get("checksum") != checksum:
        message = f"{filename} does not match its checksum: it was changed or damaged."
        raise Error("bad_checksum", message, REEXPORT_HINT, EXIT_USAGE)
    try:
        return ExportedSession.model_validate(data.get("session"))
    except ValidationError as error:
        first_error = error.errors()[0]
        problem = f"{'.'.join(map(str, ('session', *first_error['loc'])))}: {first_error['msg']}"
        raise _create_export_error(filename, f"has the wrong shape at {format_single_line(problem, 200)}") from None


def _parse_json(content: bytes) -> Any:
    """Parse `content` in any JSON encoding. Integral floats become ints, since programs write either 0.0 or 0."""
    return json.loads(content, parse_float=lambda text: int(value) if (value := float(text)).is_integer() else value)


def _compute_checksum(session: Any) -> str:
    """Return the SHA-256 of the canonical JSON of `session`, which is independent of the file's formatting."""
    return hashlib.sha256(json.dumps(session, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _create_export_error(filename: str, problem: str) -> Error:
    return Error("bad_export", f"{filename} {problem}.", REEXPORT_HINT, EXIT_USAGE)
