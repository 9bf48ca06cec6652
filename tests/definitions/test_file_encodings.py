"""Instruction files are UTF-8. A BOM or CRLF changes nothing, and another encoding is an error."""

import codecs

import pytest
from support.cli_driver import submit_strategy
from support.definitions import get_error_text, write_definition
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

INSTRUCTIONS = "# Rules\n\nUse the café API.\n"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
def test_run_with_non_utf8_instructions_names_the_file(project, model, encoding):
    project.commit_files({"AGENTS.md": INSTRUCTIONS.encode(encoding)})
    line = 3 if encoding == "cp1252" else 1
    assert f"AGENTS.md:{line}: not UTF-8" in get_error_text(project, "run", "Go")
    assert model.requests == []


def test_read_file_below_utf16_instructions_names_the_file(project, model):
    project.commit_files({"lib/AGENTS.md": INSTRUCTIONS.encode("utf-16"), "lib/util.py": "x = 1\n"})
    model.queue_turns(submit_strategy(), call_tool("read_file", path="lib/util.py"))
    assert "lib/AGENTS.md:1: not UTF-8 text: it is UTF-16" in get_error_text(project, "run", "Go")


@pytest.mark.parametrize("line_ending", ["\r\n", "\r"])
def test_run_with_bom_and_other_line_endings_sends_same_instructions(project, model, line_ending):
    project.commit_files({"AGENTS.md": codecs.BOM_UTF8 + INSTRUCTIONS.replace("\n", line_ending).encode()})
    project.run_plan()
    assert f'<guide path="AGENTS.md">\n{INSTRUCTIONS}</guide>' in model.requests[0].messages[0]["text"]


def test_load_utf16_skill_without_bom_names_the_encoding(project):
    project.write_files(
        {"skills/ship/SKILL.md": "---\nname: ship\ndescription: Ship\n---\nTag it.\n".encode("utf-16-le")}
    )
    write_definition(project, "skill", "release", agent_skill_folders=["skills"])
    assert "SKILL.md:1: not UTF-8 text: it is UTF-16" in get_error_text(project, "skill", "tools", "release")
