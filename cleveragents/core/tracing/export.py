"""Export spans as the OTEL_ variables specify. A failure is recorded as a warning, and never stops a plan."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
lazy from importlib.metadata import entry_points

lazy from opentelemetry.sdk.resources import OTELResourceDetector, Resource
lazy from opentelemetry.sdk.trace import TracerProvider
lazy from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
lazy from opentelemetry.trace import Tracer

from cleveragents import __version__
from cleveragents.core.redaction import redact_text
from cleveragents.core.tracing import settings

FLUSH_TIMEOUT_MILLISECONDS = 3000  # the default for OTEL_BSP_EXPORT_TIMEOUT
OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}

_warnings: list[str] = []
_provider_lock = threading.Lock()


class _SdkErrorHandler(logging.Handler):
    """Record only the SDK's errors, since it also logs each retry with a traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            if record.name.startswith("opentelemetry.exporter"):
                _warnings.insert(0, f"Some spans were not sent: {record.getMessage()}")
            else:  # usually an invalid setting
                _warnings.append(f"OpenTelemetry error: {record.getMessage()}")


def get_tracer() -> Tracer | None:
    with _provider_lock:
        provider = _get_provider()
    return provider.get_tracer("cleveragents", __version__) if provider else None


def catch_errors[T](function: Callable[[T], None]) -> Callable[[T], None]:
    def call_safely(argument: T) -> None:
        try:
            function(argument)
        except Exception as error:
            if os.environ.get("CLEVERAGENTS_DEBUG"):
                raise
            _warnings.append(f"A span could not be created: {type(error).__name__}: {error}")

    return call_safely


def flush_spans() -> list[str]:
    if provider := _get_provider():
        setting = os.environ.get("OTEL_BSP_EXPORT_TIMEOUT", "").strip()
        milliseconds = int(setting) if setting.isdecimal() else FLUSH_TIMEOUT_MILLISECONDS
        seconds = min(milliseconds / 1000, threading.TIMEOUT_MAX)
        # Use a thread, because the SDK ignores the timeout argument of `force_flush`.
        thread = threading.Thread(target=provider.force_flush, daemon=True)
        try:
            thread.start()
            thread.join(seconds)
        except RuntimeError:  # some versions of Python start no thread during interpreter shutdown
            provider.force_flush()
        if thread.is_alive():
            endpoint = settings.get_otlp_setting("ENDPOINT") or "its default address"
            _warnings.append(f"Some spans were not sent: the collector at {endpoint} timed out after {seconds:g} s.")
    reported, _warnings[:] = _warnings[:1], []  # later warnings are consequences of the first
    return [redact_text(warning) for warning in reported]


@cache
def _get_provider() -> TracerProvider | None:
    atexit.register(_flush_to_log)  # for programs that use CleverAgents as a library
    logging.getLogger("opentelemetry").addHandler(_SdkErrorHandler())
    try:
        resource = Resource.create({"service.name": "cleveragents", "service.version": __version__})
        provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        for name in settings.list_exporter_names():
            provider.add_span_processor(BatchSpanProcessor(_create_exporter(name)))
        return provider
    except ImportError:
        hint = "pip install 'cleveragents[otel]'. OTEL_SDK_DISABLED=true turns it off."
        _warnings.append(f"The OTEL_ variables enable tracing, which needs the `otel` extra: {hint}")
    except Exception as error:  # each exporter raises its own exception types for an invalid setting
        _warnings.append(f"Nothing was traced. Check the OTEL_ variables: {error}")
    return None


def _create_exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter(out=sys.stderr)  # standard output is the command's result
    if name == "otlp" and (protocol := settings.get_otlp_setting("PROTOCOL") or "http/protobuf") not in OTLP_EXPORTERS:
        raise ValueError(f"the protocol is {protocol}, and must be {' or '.join(OTLP_EXPORTERS)}.")
    for entry_point in entry_points(group="opentelemetry_traces_exporter"):
        if entry_point.name == (OTLP_EXPORTERS[protocol] if name == "otlp" else name):
            exporter: SpanExporter = entry_point.load()()
            return exporter
    raise ImportError(name) if name == "otlp" else ValueError(f"no exporter named {name} is installed.")


def _flush_to_log() -> None:
    for warning in flush_spans():
        logging.getLogger("cleveragents").warning(warning)
