"""Tools that definitions add: programs, MCP servers and skills."""
