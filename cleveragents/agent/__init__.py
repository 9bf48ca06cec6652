"""The agent loop, with its state, conversation and tool execution."""
