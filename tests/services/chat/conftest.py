import pytest


@pytest.fixture
def session(project):
    return project.run_json("session", "create")["id"]


@pytest.fixture
def message_sender(project, model, session):
    """Return a function that queues the model's `turns`, sends `text` to a session and returns the JSON output."""

    def send_message(text, *turns, session_id=session, args=(), **options):
        model.queue_turns(*turns)
        return project.run_json("session", "tell", session_id, text, *args, **options)

    return send_message


@pytest.fixture
def transcript_reader(project, session):
    return lambda session_id=session: [
        (item["role"], item["text"]) for item in project.run_json("session", "show", session_id)["messages"]
    ]
