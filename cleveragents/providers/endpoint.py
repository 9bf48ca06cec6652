"""The vendor, URL and API key of a model."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple


class Vendor(NamedTuple):
    url: str
    default_model: str


# If both API keys are set and no model is specified, the first vendor is used.
VENDORS = {
    "anthropic": Vendor("https://api.anthropic.com", "claude-opus-5-6"),
    "openai": Vendor("https://api.openai.com/v1", "gpt-6.2-sol"),
}


@dataclass(frozen=True)
class Endpoint:
    vendor: str  # also the name of its SDK
    model: str
    api: str  # "responses", "chat" or "messages"
    url: str = field(repr=False)
    key: str | None = field(repr=False)
    alias: str | None = None  # the name of a third-party provider that implements the vendor's protocol
    key_settings: str = ""  # the settings that supply the key, for hints

    @property
    def qualified_name(self) -> str:
        return f"{self.alias or self.vendor}/{self.model}"

    @property
    def redacted_url(self) -> str:
        """The URL without its credentials and query string, which may contain secrets."""
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.url)

    def redact_key(self, text: str) -> str:
        # A placeholder key for a local server, such as "x", is not secret, and replacing it would corrupt words.
        return text.replace(self.key, "[key]") if self.key and len(self.key) > 5 else text
