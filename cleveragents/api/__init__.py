"""The typed Python API. The HTTP and MCP servers are thin layers over it."""

from cleveragents.api.client import Client
from cleveragents.api.models import Changes, Comment, Commit, Decision, Event, Options, Status, Summary
from cleveragents.core.errors import Error

__all__ = ["Changes", "Client", "Comment", "Commit", "Decision", "Error", "Event", "Options", "Status", "Summary"]
