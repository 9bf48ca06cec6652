"""A truncated or corrupt state file of a trigger is never an internal error."""

import time

import pytest
from support.cli_driver import wait_until
from support.definitions import build_step, write_definition
from support.fixtures import subprocess_project  # noqa: F401


def install_trigger(project, event):
    write_definition(project, "actor", "idle", type="tool", steps=[build_step("list_files")])
    write_definition(project, "action", "job", execution_actor="idle")
    write_definition(project, "trigger", "start", on=event, action="job")
    project.run_git("add", ".cleveragents")
    project.commit_files({"app.py": "VALUE = 1\n"})


@pytest.mark.parametrize("content", ["", "[1]", '{"TODAY": {"plan": "x"}}'])
def test_trigger_with_corrupt_ledger_names_the_file(project, content):
    install_trigger(project, "post-commit")
    project.write_files({".git/cleveragents/spent.json": content.replace("TODAY", time.strftime("%Y-%m-%d"))})
    project.run_cli("hooks", "run", "post-commit")
    wait_until(lambda: list(project.root.glob(".git/cleveragents/notices/[0-9]*")), timeout_seconds=30)
    result = project.run_cli("plan", "list", "--format", "json")
    assert "spent.json" in result.stderr
    assert [plan["processing_state"] for plan in result.json] == ["queued"]


def test_gate_with_corrupt_caches_rebuilds_them(project, home):
    install_trigger(project, "pre-commit")
    project.run_cli("hooks", "run", "pre-commit")
    [gate_cache] = project.root.glob(".git/cleveragents/cache/gates/*")
    expected = {path: path.read_bytes() for path in [gate_cache, *home.glob(".local/state/cleveragents/definitions/*")]}
    for content in (b"", b"\xff\x00{", b"[]", b"null"):
        for path in expected:
            path.write_bytes(content)
        project.run_cli("hooks", "run", "pre-commit")
        assert {path: path.read_bytes() for path in expected} == expected
