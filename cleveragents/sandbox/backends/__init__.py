"""Backends that confine a command with the operating system's sandboxing features."""
