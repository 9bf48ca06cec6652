"""Hand over a task in any git repo and get back a checked branch."""

__version__ = "0.1.0"
