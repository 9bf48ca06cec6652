from support.fixtures import turn_gate  # noqa: F401
