import threading
from concurrent.futures import ThreadPoolExecutor

from support.canaries import TOKEN

from cleveragents.core import redaction
from cleveragents.core.concurrency import run_concurrently

[LABEL] = redaction.find_labels(TOKEN.encode())


def test_allow_inside_scope_ends_with_the_scope():
    with redaction.open_scope():
        redaction.allow_labels([LABEL])
        assert redaction.redact_text(TOKEN) == TOKEN
    assert redaction.redact_text(TOKEN) == f"[REDACTED:{LABEL}]"


def test_scope_nested_does_not_inherit_allowed_labels():
    with redaction.open_scope():
        redaction.allow_labels([LABEL])
        with redaction.open_scope():
            assert redaction.redact_text(TOKEN) == f"[REDACTED:{LABEL}]"
        assert redaction.redact_text(TOKEN) == TOKEN


def test_scope_in_concurrent_threads_is_independent():
    barrier = threading.Barrier(2, timeout=60)

    def redact_in_scope(allowed_labels):
        with redaction.open_scope():
            redaction.allow_labels(allowed_labels)
            barrier.wait()
            redacted = redaction.redact_text(TOKEN)
            barrier.wait()
            return redacted

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(redact_in_scope, [[LABEL], []])) == [TOKEN, f"[REDACTED:{LABEL}]"]


def test_run_concurrently_inside_scope_inherits_allowed_labels():
    barrier = threading.Barrier(3, timeout=60)  # forces each job onto its own thread

    def redact_token():
        barrier.wait()
        return redaction.redact_text(TOKEN)

    with redaction.open_scope():
        redaction.allow_labels([LABEL])
        assert run_concurrently([redact_token] * 3) == [TOKEN] * 3
