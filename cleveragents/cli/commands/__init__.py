"""The commands. They import their dependencies lazily, so that each starts quickly."""
