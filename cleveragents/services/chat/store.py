"""Chat sessions on disk. Each is one journal, in the same format as a plan's, and is never pushed."""

import json
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ulid import ULID

from cleveragents import __version__
from cleveragents.core import files, redaction
from cleveragents.core.constants import get_short_id
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.core.events import EventBus, Listener
from cleveragents.git.repo import Repo
from cleveragents.plans.local.journal import Journal
from cleveragents.services.chat.transcript import Transcript, format_timestamp
from cleveragents.tools.permissions.approvals import ApprovalManager

LIST_SESSIONS_HINT = "`cleveragents session list` shows them."


class ChatSession:
    """A chat session. Without `session_id` it is new, and is stored when its first event is written."""

    def __init__(self, repo: Repo, session_id: str = "") -> None:
        self.repo, self.id = repo, session_id or str(ULID())
        self.short_id = get_short_id(self.id)
        self.is_stored = bool(session_id)
        self.transcript, self.approvals = Transcript(), ApprovalManager(None)
        self._directory = _get_sessions_directory(repo) / self.id
        self._journal = Journal(self._directory)
        self.objects_directory = self._directory / "objects"  # snapshots of the checkout, which the repo must not store

    def read_journal(self) -> ChatSession:
        """Apply the events that any process has appended since the last read. Return `self`."""
        if self.is_stored and not self._journal.path.exists():
            raise Error("no_such_session", f"Session {self.short_id} has been deleted.", LIST_SESSIONS_HINT, EXIT_USAGE)
        try:
            for event in self._journal.read_events():
                self.transcript.apply_event(event)
                self.approvals.apply_event(event)
        except Error as error:
            error.next_action = f"Its plans are safe. `cleveragents session delete {self.short_id}` removes it."
            raise
        return self

    @contextmanager
    def lock_journal(self, listener: Listener = lambda event: None) -> Iterator[EventBus]:
        """Wait for the write lock, apply the events that other writers appended, and yield a bus for new events."""
        self.read_journal()
        if not (lock := files.acquire_lock(self._directory / "lock", timeout=0.3)):
            EventBus(listener).emit_note("Waiting for this session to finish a reply in another process.")
            lock = files.wait_for_lock(self._directory / "lock")
        events = EventBus(self._journal.append_event, self.transcript.apply_event, self.approvals.apply_event, listener)
        with lock, closing(self._journal), closing(events):
            try:
                self.read_journal()
                try:
                    yield events
                finally:
                    self._cache_summary()
            finally:
                self.is_stored |= self._journal.path.exists()
                if not self._journal.path.exists():
                    shutil.rmtree(self._directory, ignore_errors=True)

    def _cache_summary(self) -> None:
        with suppress(OSError):
            cached = {"of": self._get_cache_key(), "summary": self.build_summary()}
            self._directory.chmod(0o700)  # as private as the journal
            files.write_atomically(self._directory / "summary.json", json.dumps(cached).encode())

    def _get_cache_key(self) -> str:
        status = self._journal.path.stat()
        return f"{__version__} {status.st_size} {status.st_mtime_ns}"

    def load_summary(self) -> dict[str, Any]:
        """Return the cached summary, or read the journal if it has changed since then, as after a kill."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            cached = json.loads((self._directory / "summary.json").read_bytes())
            if cached["of"] == self._get_cache_key():
                return dict(redaction.redact_data(cached["summary"]))
        return self.read_journal().build_summary()

    def update_settings(self, actor: str | None, checks: list[str]) -> None:
        """Set `actor` and `checks` if they are non-empty. This does not store a session that has no messages."""
        transcript = self.transcript
        with self.lock_journal() as events:
            transcript.actor, transcript.checks = actor or transcript.actor, checks or transcript.checks
            if self.is_stored:
                self.emit_settings(events)

    def emit_settings(self, events: EventBus) -> None:
        events.emit_event("settings", actor=self.transcript.actor, checks=self.transcript.checks)

    def delete_session(self) -> None:
        if not (lock := files.acquire_lock(self._directory / "lock", timeout=0.3)):
            message = f"Session {self.short_id} is in the middle of a reply."
            raise Error("session_busy", message, "Stop that, or wait for it, and delete the session then.")
        with lock:
            shutil.rmtree(self._directory)

    def build_summary(self) -> dict[str, Any]:
        """Return the JSON summary. It is redacted again, because a stored value may since have become a credential."""
        transcript = self.transcript
        return {
            "id": self.id,
            "short_id": self.short_id,
            "title": transcript.title,
            "actor": transcript.actor,
            "checks": redaction.redact_data(transcript.checks),
            "created": transcript.created_at,
            "updated": format_timestamp(transcript.updated_at),
            "message_count": len(transcript.messages),
            "usage": transcript.agent_state.usage,
            "plans": transcript.plan_names,
            "imported_from": transcript.imported_from,
        }

    def build_details(self) -> dict[str, Any]:
        numbered = enumerate(self.transcript.messages, 1)
        messages = [{"id": f"{self.short_id}.{number}", "sequence": number, **item} for number, item in numbered]
        return self.build_summary() | {"messages": redaction.redact_data(messages)}


def list_sessions(repo: Repo) -> list[ChatSession]:
    """Return the sessions, least recently used first, without reading their journals."""
    journals = list(_get_sessions_directory(repo).glob("*/journal.jsonl"))
    journals.sort(key=lambda path: (path.stat().st_mtime_ns, path))
    return [ChatSession(repo, path.parent.name) for path in journals]


def get_latest_session(repo: Repo) -> ChatSession:
    if not (chats := list_sessions(repo)):
        hint = "Start one with `cleveragents chat`."
        raise Error("no_such_session", "This repo has no session yet.", hint, EXIT_USAGE)
    return chats[-1]


def find_session(repo: Repo, id_prefix: str) -> ChatSession:
    """Return the only session whose id or short id starts with `id_prefix`."""
    prefix = id_prefix.strip().lower()
    chats = list_sessions(repo) if prefix else []
    matches = [chat for chat in chats if chat.short_id.startswith(prefix) or chat.id.lower().startswith(prefix)]
    if not matches:
        raise Error("no_such_session", f"No session matches {id_prefix!r}.", LIST_SESSIONS_HINT, EXIT_USAGE)
    if len(matches) > 1:
        names = ", ".join(chat.short_id for chat in matches[:10]) + (", ..." if len(matches) > 10 else "")
        message = f"{id_prefix!r} matches {len(matches)} sessions: {names}"
        raise Error("ambiguous_session", message, f"Name one, such as {matches[-1].short_id}.", EXIT_USAGE)
    return matches[0]


def _get_sessions_directory(repo: Repo) -> Path:
    return repo.local_dir / "sessions"
