"""The event bus. Services emit events, and the journal, the display and traces listen. Every event is redacted."""

import threading
import time
from collections.abc import Callable
from typing import Any, Unpack, cast

from cleveragents.core.event_types import Event, EventFields, EventType
from cleveragents.core.redaction import redact_data

Listener = Callable[[Event], None]


def strip_provider_data(event: Event) -> Event:
    """Return `event` without image data and the provider's native form of its messages."""

    def strip_message(message: dict[str, Any]) -> dict[str, Any]:
        images = {"images": [image["media_type"] for image in message["images"]]} if "images" in message else {}
        return {key: value for key, value in message.items() if key != "native"} | images

    stripped = event.copy()
    if "message" in event:
        stripped["message"] = strip_message(event["message"])
    if "messages" in event:
        stripped["messages"] = [strip_message(message) for message in event["messages"]]
    return stripped


class EventBus:
    def __init__(self, *listeners: Listener) -> None:
        self._listeners = list(listeners)
        self._lock = threading.RLock()
        self._subtask_name = ""

    def emit_event(self, type: EventType, /, **fields: Unpack[EventFields]) -> None:
        event = cast(Event, {"type": type, "time": round(time.time(), 3), **redact_data(fields)})
        if self._subtask_name:
            event["aside"] = self._subtask_name
        with self._lock:
            for listener in self._listeners:
                listener(event)

    def emit_note(self, text: str) -> None:
        """Emit a message for the user that needs no answer."""
        self.emit_event("note", text=text)

    def create_subtask_bus(self, name: str) -> EventBus:
        """Return a bus that tags its events with `name`, for work with its own conversation, such as a review."""
        bus = EventBus()
        bus._listeners, bus._lock, bus._subtask_name = self._listeners, self._lock, name
        return bus

    def close(self) -> None:
        """Remove the listeners, so that a thread that outlives an interruption cannot write to an unlocked plan."""
        with self._lock:
            self._listeners.clear()
