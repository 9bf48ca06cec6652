"""The inputs of commands besides the commit: toolchains, settings, caches and dependency directories."""
