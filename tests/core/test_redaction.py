import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.canaries import PATTERN_SECRETS, PRIVATE_KEY, TOKEN, generate_token

import cleveragents
from cleveragents.core import redaction

NON_SECRETS = [
    "01JZ8Q4M7T2XW5KCB9N3RVDHFE 3f786850e387550fdc6d7a801ee1f2a4b7c9d0e1 550e8400-e29b-41d4-a716-446655440000",
    f'"integrity": "sha512-{base64.b64encode(generate_token("lock", 64).encode()).decode()}"',
    f"task-{generate_token('id', 32)} sk-learn-is-a-library-for-python .sk-toggleable__content-1",
    "postgres://user:password@localhost/db amqp://rabbit:rabbit@broker redis://:changeme@cache",
    "https://alice:wonderland@example.com https://u:${PASSWORD}@h https://u:%s@h https://u:<token>@h",
    "https://oauth2:$CI_TOKEN@h https://u:#{pw}@h https://u:YOUR_API_TOKEN@h ssh://git@host:22/a.git",
    "http://localhost:8080?email=a@b.c http://[::1]:80/@me",
    f"ghp_{'x' * 36} sk-ant-your-api-key-goes-here xoxb-your-bot-token-here",
    'text.replace("-----BEGIN PRIVATE KEY-----", "").replace("-----END PRIVATE KEY-----", "")\n'
    "new AbstractEncodedKeySpecificationFactory()",
]


@pytest.mark.parametrize(("text", "fragment"), PATTERN_SECRETS, ids=range(len(PATTERN_SECRETS)))
def test_redact_each_pattern_in_any_chunk_size_removes_secret(text, fragment):
    for content in (f"Use {text} now", json.dumps({"content": f"a\n{text}\n"})):
        redacted = redaction.redact_text(content)
        assert fragment not in redacted
        assert not redaction.find_secrets(redacted)
        assert redacted.count("\n") == content.count("\n")
        for chunk_size in (1, 3, 16):
            stream = redaction.StreamRedactor()
            chunks = [
                stream.redact_chunk(content[start : start + chunk_size]) for start in range(0, len(content), chunk_size)
            ]
            assert "".join(chunks) + stream.flush_buffer() == redacted
    assert redaction.find_labels(text.encode("utf-16")) == redaction.find_labels(text.encode())


@pytest.mark.parametrize("text", NON_SECRETS)
def test_redact_text_resembling_credential_is_unchanged(text):
    assert redaction.redact_text(text) == text


def test_find_labels_in_product_files_returns_nothing():
    root = Path(cleveragents.__file__).resolve().parent.parent
    paths = [path for directory in ("cleveragents", "templates", "docs") for path in (root / directory).rglob("*.*")]
    assert not [
        path for path in paths if path.is_file() and path.suffix != ".pyc" and redaction.find_labels(path.read_bytes())
    ]


def test_redact_data_skips_only_images_and_non_string_values():
    image = {"media_type": "image/png", "data": f"/AIza{generate_token('image', 35)}"}
    data = redaction.redact_data({"images": [image, TOKEN], TOKEN: 12345678901234567890})
    assert TOKEN not in str(data)
    assert data["images"][0] == image
    assert 12345678901234567890 in data.values()


def test_find_secrets_in_long_repetitive_line_finishes():
    """A pattern with quadratic run time would take hours on these inputs."""
    units = ["sk-", "-eyJ", "://a:@", "ghp_ ", PRIVATE_KEY[:70]]
    script = (
        "from cleveragents.core.redaction import find_secrets\n"
        f"for unit in {units}: find_secrets(unit * (2_000_000 // len(unit)))"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 0
