"""Interfaces for other programs: the HTTP API, the review page and the MCP server."""
