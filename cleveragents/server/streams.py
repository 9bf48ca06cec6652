"""Server-sent events: one plan's trace, and the inbox."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from cleveragents.api import Client, Error, Summary
from cleveragents.api.client import POLL_SECONDS
from cleveragents.api.polling import EventPoller
from cleveragents.core.redaction import redact_text
from cleveragents.server.routes import ERROR_RESPONSES, AfterQuery, ClientDependency

INBOX_POLL_SECONDS = 0.4
INBOX_IDENTITY_FIELDS = {"id", "name", "title", "created", "parent", "rivals"}
INBOX_STATE_FIELDS = {"tip", "processing_state", "needs", "interrupted", "reverted"}

router = APIRouter(responses=ERROR_RESPONSES)


class SharedSummaryPoller:
    """Caches plan summaries, so that all open pages share one poll of the repo."""

    def __init__(self, client: Client) -> None:
        self._poller, self._lock = client.board(), threading.Lock()
        self._summaries: dict[str, Summary] = {}
        self._expires_at = 0.0

    def poll_summaries(self) -> dict[str, Summary]:
        with self._lock:
            if time.monotonic() > self._expires_at:
                self._summaries = self._poller.poll_summaries()
                self._expires_at = time.monotonic() + INBOX_POLL_SECONDS / 2
            return self._summaries


def _create_event_poller(
    client: ClientDependency, id: str, after: AfterQuery = 0, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> EventPoller:
    """Create the poller before the stream starts, so that an unknown `id` returns 404."""
    return client.watch(id, last_event_id or after)


@router.get("/runs/{id}/events", response_class=EventSourceResponse, name="events")
async def stream_events(
    request: Request,
    poller: Annotated[EventPoller, Depends(_create_event_poller)],
    stay: Annotated[bool, Query(description="Stay open when the plan stops, in case it resumes.")] = False,
) -> AsyncIterator[ServerSentEvent]:
    """Stream a plan's past and new events. Each has its `seq` as its id, so `Last-Event-ID` resumes the stream.

    The stream closes with an `end` event when the plan stops, or with an `error` event if reading fails.
    """
    while not request.app.state.is_closing():
        was_running = poller.is_running  # read before the events, or the final events could be missed
        try:
            batch = await run_in_threadpool(lambda: list(poller.read_new_events()))
        except Error as error:
            yield _create_error_event(error)
            return
        for event in batch:
            yield ServerSentEvent(id=str(event.seq), raw_data=event.model_dump_json())
        if not (batch or was_running or stay):
            yield ServerSentEvent(event="end", data={})
            return
        await asyncio.sleep(0 if batch else POLL_SECONDS)


@router.get("/events", response_class=EventSourceResponse, name="inbox")
async def stream_inbox(request: Request) -> AsyncIterator[ServerSentEvent]:
    """Stream plan summaries: every plan in an `all` event, then `{plans, gone}` on each change.

    Every connection starts with `all`, so a client that reconnects misses nothing.
    """
    state = request.app.state
    previous: dict[str, Summary] | None = None
    while not state.is_closing():
        try:
            plans = await run_in_threadpool(state.summary_poller.poll_summaries)
        except Error as error:
            yield _create_error_event(error)
            return
        rows = [_build_inbox_row(plan) for name, plan in plans.items() if (previous or {}).get(name) is not plan]
        removed_ids = [plan.id for name, plan in (previous or {}).items() if name not in plans]
        if previous is None:
            yield ServerSentEvent(event="all", data={"repo": state.client.root.name, "plans": rows})
        elif rows or removed_ids:
            yield ServerSentEvent(data={"plans": rows, "gone": removed_ids})
        previous = plans
        await asyncio.sleep(INBOX_POLL_SECONDS)


def _create_error_event(error: Error) -> ServerSentEvent:
    """Report `error` as an event, since the HTTP status has already been sent."""
    data = {"code": error.code, "message": redact_text(error.message), "hint": error.hint}
    return ServerSentEvent(event="error", data=data)


def _build_inbox_row(summary: Summary) -> dict[str, Any]:
    row = summary.model_dump(include=INBOX_IDENTITY_FIELDS | INBOX_STATE_FIELDS)
    return row | {"checks": [check.passed for check in summary.checks], "cost_usd": summary.usage.cost_usd}
