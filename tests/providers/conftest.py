import pytest
from support.model_server import PROTOCOLS, ModelServer

from cleveragents.providers.factory import ProviderSettings, create_provider

READ_FILE_TOOL = {
    "name": "read_file",
    "description": "Read a file.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}


class Conversation:
    """A conversation with the scripted server, stored in the agent's message format."""

    def __init__(self, server):
        self.server = server
        self.system = "You edit code."
        self.tools = [READ_FILE_TOOL]
        self.messages = []
        self.streamed_text = []
        self.retries = []
        self.create_provider()

    def create_provider(self, temperature=None, **settings):
        api = "responses" if self.server.protocol == "responses" else None
        self.provider = create_provider(self.server.model, ProviderSettings(api=api, **settings), temperature)

    def send_messages(self, *messages):
        self.messages += [
            {"role": "user", "text": message} if isinstance(message, str) else message for message in messages
        ]
        reply = self.provider.generate_reply(
            self.system,
            self.tools,
            self.messages,
            on_text=self.streamed_text.append,
            on_retry=lambda reason, wait: self.retries.append((reason, wait)),
        )
        self.messages.append(reply.message)
        return reply

    def build_tool_results(self, text="ok", **extra_fields):
        return [
            {"role": "tool", "call_id": call["id"], "text": text, **extra_fields} for call in self.messages[-1]["calls"]
        ]


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def server(protocol, monkeypatch):
    with ModelServer(protocol) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
    assert server.rejections == []


@pytest.fixture
def conversation(server):
    return Conversation(server)
