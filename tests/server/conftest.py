from support.fixtures import server, turn_gate  # noqa: F401
