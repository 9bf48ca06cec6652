"""Fixtures that a test file or a conftest enables by importing them.

The default `project` is a `HybridProject`. Importing `forked_project` or `subprocess_project` overrides it.
"""

import threading

import pytest

from support.api_server import run_server
from support.cli_driver import Project
from support.forked import ForkedProject


@pytest.fixture(name="project")
def forked_project(project):
    """Run every command in a forked process."""
    return ForkedProject(project.root, project.server)


@pytest.fixture(name="project")
def subprocess_project(project):
    """Run every command in a new interpreter."""
    return Project(project.root, project.server)


@pytest.fixture
def server(project):
    with run_server(project) as server:
        yield server


@pytest.fixture
def turn_gate():
    """`turn_gate(turn)` returns a turn that blocks the model's response until `turn_gate.release()` is called."""
    released = threading.Event()

    def defer_turn(turn):
        return lambda request: released.wait(120) and turn

    defer_turn.release = released.set
    yield defer_turn
    released.set()
