"""The built-in tools. Each is a typed function."""
