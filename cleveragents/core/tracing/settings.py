"""The OTEL_ environment variables that enable tracing."""

import os


def list_exporter_names() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    names = os.environ.get("OTEL_TRACES_EXPORTER", "").strip() or ("otlp" if get_otlp_setting("ENDPOINT") else "")
    return [name for name in dict.fromkeys(names.lower().replace(",", " ").split()) if name != "none"]


def get_otlp_setting(name: str) -> str:
    values = (os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}{name}", "").strip() for signal in ("TRACES_", ""))
    return next(filter(None, values), "")
