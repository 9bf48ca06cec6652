"""Create OpenTelemetry spans from a plan's events. The SDK is imported only if an OTEL_ variable enables tracing."""

from collections.abc import Iterator
from contextlib import contextmanager

from cleveragents.core.tracing.settings import list_exporter_names
lazy from cleveragents.core.events import Listener
lazy from cleveragents.core.tracing import export
lazy from cleveragents.core.tracing.recorder import SpanRecorder

_was_used = False
_active_recorders: dict[str, SpanRecorder] = {}  # by plan id


@contextmanager
def trace_plan(plan_id: str, name: str, action: str) -> Iterator[list[Listener]]:
    """Yield the event listeners that trace the plan `plan_id` for the duration of the block."""
    global _was_used
    tracer = None
    if list_exporter_names():
        _was_used, tracer = True, export.get_tracer()
    if not tracer:
        yield []
        return
    recorder = _active_recorders[plan_id] = SpanRecorder(tracer, plan_id, name, action)
    try:
        yield [export.catch_errors(recorder.handle_event)]
    except BaseException as failure:
        export.catch_errors(recorder.close)(failure)
        raise
    else:
        export.catch_errors(recorder.close)(None)
    finally:
        _active_recorders.pop(plan_id, None)


def get_propagation_variables(plan_id: str | None) -> dict[str, str]:
    """Return the environment variables that make a subprocess's spans children of those of the plan `plan_id`."""
    return recorder.get_propagation_variables() if (recorder := _active_recorders.get(plan_id or "")) else {}


def flush_spans() -> list[str]:
    """Export the pending spans, and return any tracing warnings for the user."""
    return export.flush_spans() if _was_used else []
