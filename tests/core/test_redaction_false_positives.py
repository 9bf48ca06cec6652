"""Identifiers, documented examples and development URLs are not secrets; the real secrets that resemble them are."""

import base64
import json

import pytest
from support.canaries import generate_token
from support.cli_driver import edit_file, run_command, write_file
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

RANDOM_SECRET = generate_token("real secret", 24)
IDENTIFIERS = {
    "PARTITION_KEY": "customer_id",
    "SORT_KEY": "createdAt",
    "CACHE_KEY": "users.by-email.v2",
    "PRIMARY_KEY": "order_number",
    "SESSION_KEY": "currentUserId",
    "S3_KEY": "exports/2026/orders.csv",
    "AUTH_MODE": "oauth2_proxy",
    "AUTH_SCHEME": "Negotiate",
    "SSH_KEY_ID": "deploy-key-01",
    "TOKEN_HEADER": "X-Request-Token",
    "DATABASE_DSN": "postgres://shop:localpw1@localhost:5432/shop",
}
SECRETS = {
    "DB_PASSWORD": "correct_horse_battery",
    "DB_PASSWORD_REPLICA": "staple.lamp.river",
    "ENCRYPTION_KEY": "purple-monkey-dishwasher",
    "COSMOS_PRIMARY_KEY": generate_token("cosmos", 40),
    "MAILGUN_KEY": f"key-{generate_token('mailgun', 32)}",
    "VAULT_SECRET_ID": "841771dc-11c9-bbc7-bcac-6a3945a69cd9",
    "BASIC_AUTH": "alice:wonderland",
}


def create_jwt(claims):
    parts = [json.dumps(part, separators=(",", ":")).encode() for part in ({"alg": "HS256", "typ": "JWT"}, claims)]
    return ".".join(
        [*(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts), generate_token("signature", 43)]
    )


EXAMPLES = [
    "AKIAIOSFODNN7EXAMPLE",
    "aws_secret_access_key = wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
    create_jwt({"sub": "1234567890", "name": "John Doe", "iat": 1516239022}),
    create_jwt({"sub": "1234567890", "name": "John Doe", "admin": True}),
    "postgres://app:devpass@localhost",
    "mysql://app:dev_password_1@127.0.0.1:3306/app",
    "redis://:localdev@[::1]:6379/0",
]


def test_run_identifiers_in_environment_are_shown_and_editable(project):
    source = "".join(f"query({value!r})\n" for value in IDENTIFIERS.values())
    project.commit_files({"query.py": source})
    turns = [
        call_tool("read_file", path="query.py"),
        edit_file("query.py", source, source * 2),
        write_file("copy.py", source),
    ]
    project.run_plan(*turns, check="true", args=["--apply"], env=IDENTIFIERS)
    assert "REDACTED" not in "".join(project.list_tool_results())
    assert project.read_file("query.py") == source * 2
    assert project.read_file("copy.py") == source


def test_run_documented_examples_and_loopback_urls_are_applied(project):
    content = "\n".join(EXAMPLES) + "\n"
    project.run_plan(
        write_file("examples.md", content), call_tool("read_file", path="examples.md"), check="true", args=["--apply"]
    )
    assert "REDACTED" not in "".join(project.list_tool_results())
    assert project.read_file("examples.md") == content


def test_run_secrets_that_resemble_identifiers_are_redacted(project, model):
    project.commit_files({"notes.txt": "".join(f"use {value} here\n" for value in SECRETS.values())})
    project.run_plan(run_command("cat notes.txt"), check="true", env=SECRETS)
    assert [name for name in SECRETS if f"use [REDACTED:{name}] here" not in model.requests[-1].raw.decode()] == []


@pytest.mark.parametrize(
    "secret",
    [
        f"postgres://app:{RANDOM_SECRET}@localhost/app",
        f"redis://:{RANDOM_SECRET}@[::1]:6379",
        "postgres://app:devpass@localhost.corp.test/app",
        create_jwt({"sub": "4711", "name": "John Doe"}),
    ],
    ids=["random-localhost", "random-ipv6", "remote-host", "jwt"],
)
def test_run_secret_that_resembles_an_example_is_not_committed(project, secret):
    plan = project.run_plan(write_file("settings.txt", secret), check="true")
    assert plan["changes"] == []


def test_run_short_password_in_environment_is_redacted_only_as_credential(project, model):
    project.commit_files({"game.py": "import dragon\n", "db.ini": "password = dragon\n"})
    project.run_plan(run_command("cat game.py db.ini"), check="true", env={"DB_PASSWORD": "dragon"})
    assert "import dragon\\npassword = [REDACTED:DB_PASSWORD]" in model.requests[-1].raw.decode()
