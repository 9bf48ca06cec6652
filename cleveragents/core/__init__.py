"""Settings, errors, events, caches, YAML, redaction, signals and tracing."""
