# Requires mcp-server-git on the PATH, and `cleveragents trust` because MCP servers run outside the sandbox.
name: history
description: Commits and branches, through MCP
mcp_servers:
  - name: git
    command: mcp-server-git
    tool_filter: [git_show, git_branch]
