"""`session export` and `session import`."""

import hashlib
import json

import pytest
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool


@pytest.fixture
def exported_session(project, session, message_sender):
    message_sender("Was ist größer?", call_tool("read_file", path="app.py"), "Null.")
    return project.run_json("session", "export", session)


def serialize_with_checksum(data, **overrides):
    """Return `data` as JSON, with `overrides` applied to its session and the documented checksum recomputed."""
    session = data["session"] | overrides
    canonical = json.dumps(session, sort_keys=True, separators=(",", ":"))
    return json.dumps(data | {"session": session, "checksum": hashlib.sha256(canonical.encode()).hexdigest()})


def import_session(project, content, **options):
    project.write_files({".git/export.json": content})
    return project.run_json("session", "import", ".git/export.json", **options)


@pytest.mark.every_protocol
def test_import_assigns_new_ids_and_session_can_continue(project, model, session, message_sender, exported_session):
    assert exported_session["schema_version"] == 1
    assert json.loads(serialize_with_checksum(exported_session)) == exported_session
    assert "VALUE = 0" not in json.dumps(exported_session)
    imported_session = import_session(project, json.dumps(exported_session))
    assert imported_session["id"] != session == imported_session["imported_from"]
    assert imported_session["usage"] == exported_session["session"]["usage"]
    answer = message_sender("Und jetzt?", "Eins.", session_id=imported_session["id"])
    assert [item["text"] for item in model.requests[-1].messages[1:]] == ["Null.", "Und jetzt?"]
    assert answer["usage"]["input_tokens"] > imported_session["usage"]["input_tokens"]
    original_messages, imported_messages = (
        project.run_json("session", "show", session_id)["messages"] for session_id in (session, imported_session["id"])
    )
    assert [item["sequence"] for item in imported_messages] == [1, 2, 3, 4]
    assert {item.pop("id") for item in original_messages}.isdisjoint(item.pop("id") for item in imported_messages)
    assert imported_messages[:2] == original_messages


def test_import_reformatted_file_keeps_transcript(project, exported_session, transcript_reader):
    tab_indented_json = json.dumps(exported_session, indent="\t", ensure_ascii=False, sort_keys=True)
    float_cost_json = json.dumps(exported_session).replace('"cost_usd": 0}', '"cost_usd": 0.0}')
    assert float_cost_json != json.dumps(exported_session)
    for content in (
        "\ufeff" + tab_indented_json.replace("\n", "\r\n\r\n"),
        tab_indented_json.encode("utf-16"),
        float_cost_json,
    ):
        assert transcript_reader(import_session(project, content)["id"]) == transcript_reader()


def test_import_invalid_file_creates_no_session(project, exported_session):
    text, (question, answer) = json.dumps(exported_session), exported_session["session"]["messages"]
    for content, expected in (
        (text.replace("Null.", "Eins."), "does not match its checksum"),
        (json.dumps(exported_session | {"schema_version": 2}), "reads up to 1"),
        (json.dumps(exported_session | {"schema_version": True}), "no schema_version"),
        ("[]", "no schema_version"),
        (text[:-20], "is not JSON"),
        (b"\xff\x00\x80", "is not JSON"),
        ("[" * 200_000, "is not JSON"),
        (text + " " * 32 * 2**20, "over 32 MiB"),
        (serialize_with_checksum(exported_session, messages=[question, question]), "not numbered"),
        (
            serialize_with_checksum(exported_session, messages=[question, answer | {"role": "system"}]),
            "session.messages.1.role",
        ),
        (serialize_with_checksum(exported_session, checks=["make deploy"]), "session.checks"),
        (serialize_with_checksum(exported_session, actor="openai/${HOME}"), "session.actor"),
        (
            serialize_with_checksum(exported_session, usage=question["usage"] | {"input_tokens": -1}),
            "session.usage.input_tokens",
        ),
    ):
        assert expected in import_session(project, content, exit_code=2)["error"]["message"]
    assert len(project.run_json("session", "list")) == 1


def test_import_sorts_messages_by_sequence_and_redacts_them(project, exported_session, transcript_reader):
    question, answer = exported_session["session"]["messages"]
    imported_session = import_session(
        project, serialize_with_checksum(exported_session, messages=[answer | {"text": "ghp_" + "a1B2" * 9}, question])
    )
    assert [text[:10] for _, text in transcript_reader(imported_session["id"])] == ["Was ist gr", "[REDACTED:"]
    assert (
        "ghp_"
        not in (project.root / ".git/cleveragents/sessions" / imported_session["id"] / "journal.jsonl").read_text()
    )


def test_export_to_existing_file_requires_force(project, session):
    assert project.run_json("session", "export", session, "-o", "app.py", exit_code=2)["error"]["code"] == "file_exists"
    assert project.list_dirty_paths() == []
    project.run_cli("session", "export", session, "-o", "app.py", "--force")
    assert project.run_json("session", "import", "app.py")["imported_from"] == session


def test_export_to_unwritable_path_names_path(project, session):
    error = project.run_json("session", "export", session, "-o", "missing/talk.json", exit_code=2)["error"]
    assert error["message"].startswith("missing/talk.json cannot be written")


def test_session_title_with_new_credential_is_redacted(project, session, message_sender):
    message_sender("Is hunter2-hunter2 right?", "No.")
    for command in (("export", session), ("show", session), ("list",)):
        stdout = project.run_cli("session", *command, env={"DB_PASSWORD": "hunter2-hunter2"}).stdout
        assert "hunter2" not in stdout
        assert "Is [REDACTED:DB_PASSWORD] right?" in stdout


def test_export_replaces_definition_variable_value_with_placeholder(project, session, message_sender):
    project.commit_files({".cleveragents/actors/guide.yaml": "name: guide\nsystem_prompt: The host is ${HOST}\n"})
    env = {"HOST": "db7.inner"}
    project.run_cli("trust", "--yes", env=env)
    turns = call_tool("search_files", pattern="db7.inner"), "It is db7.inner."
    assert message_sender("Which host?", *turns, args=("--actor", "guide"), env=env)["response"] == "It is db7.inner."
    stdout = project.run_cli("session", "export", session).stdout
    assert "db7" not in stdout
    assert stdout.count("${HOST}") == 2
