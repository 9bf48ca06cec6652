import pytest
from support.cli_driver import write_file
from support.definitions import (
    build_step,
    define_write_action,
    get_error_text,
    get_verdicts,
    list_names,
    run_tool,
    use_action,
    write_definition,
)
from support.fixtures import forked_project  # noqa: F401
from support.model_server import call_tool

SHELL_METACHARACTERS = "a  b * $(echo no) `echo no` $HOME ; ' \" \\ {{ 1 }} é"
QUOTING_TOOL_YAML = """
command: |
  printf '%s\\n' {{ x }} "{{ x }}" '{{ x }}' "$ARG_X" "${ARG_X:-none}"
  # A comment's quote opens nothing.
  printf '%s\\n' "$(printf %s {{ x }})" "$(printf %s "{{ x }}")" "$(printf %s '{{ x }}')" "`printf %s {{ x }}`"
  cat <<END
  {{ x }}
  END
  (printf '%s\\n' {{ x }}); echo $(( {{ n }} + 1 ))
"""
SKILL_TEMPLATE = "\ufeff---\r\nname: {}\r\ndescription: How we release\r\nlicense: MIT\r\n---\r\nTag it first.\r\n"


def test_tool_arguments_are_escaped_in_every_shell_context(project):
    write_definition(project, "tool", "shell", QUOTING_TOOL_YAML)
    assert run_tool(project, "shell", {"x": SHELL_METACHARACTERS, "n": 2})["output"].split("\n") == [
        *[SHELL_METACHARACTERS] * 11,
        "3",
    ]
    assert "an integer" in run_tool(project, "shell", {"x": "", "n": "a[$(echo 1)]"}, exit_code=1)["error"]["message"]
    write_definition(project, "tool", "words", command=["printf", "%s", "<{{ x }}>"])
    assert run_tool(project, "words", {"x": SHELL_METACHARACTERS})["output"] == f"<{SHELL_METACHARACTERS}>"
    assert project.run_json("plan", "list") == []


def test_tool_input_and_output_are_validated_against_schemas(project):
    schema = {"properties": {"n": {"type": "integer"}, "by": {"default": 2}}, "required": ["n"]}
    code = "import app\ndef run(p):\n    print('noise')\n    return {'n': p['n'] * p['by'] + app.VALUE}"
    write_definition(
        project, "tool", "times", code=code, input_schema=schema, output_schema={"properties": {"n": {"maximum": 9}}}
    )
    assert run_tool(project, "times", {"n": 4})["output"] == {"n": 8}
    assert "not of type 'integer'" in run_tool(project, "times", {"n": "4"}, exit_code=2)["error"]["message"]
    assert "output does not fit" in run_tool(project, "times", {"n": 5}, exit_code=1)["error"]["message"]
    assert "not a JSON object" in get_error_text(project, "tool", "run", "times", "--input", "[")


def test_custom_tool_is_sandboxed_and_honors_its_options(project, home):
    (home / "shared").mkdir()
    (home / "shared/note").write_text("seen")
    command = f'touch {home}/out; cat {home}/shared/note; touch made || echo " $WORD"'
    write_definition(
        project, "tool", "look", command=command, read_only=True, env={"WORD": "it's"}, readable=["~/shared"], root=home
    )
    assert run_tool(project, "look") == {"tool": "look", "output": "seen it's", "plan": None}
    assert not (home / "out").exists()
    write_definition(project, "tool", "slow", command="sleep 600", timeout=0.2)
    assert "Timed out" in run_tool(project, "slow", exit_code=1)["error"]["message"]


def test_composed_tool_edits_create_plan(project):
    write_definition(project, "tool", "count", command="echo '{\"lines\": 7}'", read_only=True)
    steps = [build_step("count"), build_step("write_file", path="{{ to }}", content="{{ steps[0].lines }} lines")]
    write_definition(project, "tool", "save", steps=steps)
    plan = run_tool(project, "save", {"to": "n.txt"})["plan"]
    project.apply_plan(plan)
    assert project.read_file("n.txt") == "7 lines"
    write_definition(project, "tool", "count", steps=[build_step("save")])
    assert "local/save -> local/count -> local/save" in get_error_text(project, "tool", "run", "save")


def test_skill_tools_flattens_includes_and_reports_sources(project):
    write_definition(project, "skill", "base", includes=["git"], inline_tools=[{"name": "hi", "command": "echo hi"}])
    write_definition(project, "skill", "top", includes=["base", "git"], tools=["git_log"])
    tools = {tool["name"]: tool["source"] for tool in project.run_json("skill", "tools", "top")}
    assert sorted(tools) == ["git_blame", "git_diff", "git_log", "git_status", "hi"]
    assert (tools["git_log"], tools["git_diff"]) == ("local/top", "local/top > local/base > builtin/git")
    assert run_tool(project, "hi", {}, "--skill", "top")["output"] == "hi"
    write_definition(project, "skill", "base", includes=["top"])
    assert "local/top -> local/base -> local/top" in get_error_text(project, "skill", "tools", "top")


def test_skill_provides_git_tools_and_loads_content_on_use(project, model):
    project.write_files(
        {"skills/release/SKILL.md": SKILL_TEMPLATE.format("release"), "skills/release/references/a.md": "Details"}
    )
    inline_tool = {"name": "each", "command": "true", "input_schema": {"properties": {"of": {"type": "array"}}}}
    write_definition(
        project, "skill", "ways", includes=["git"], agent_skill_folders=["skills"], inline_tools=[inline_tool]
    )
    write_definition(project, "actor", "a", skills=["ways"])
    write_definition(project, "action", "job", execution_actor="a")
    git_calls = [
        call_tool("git_status"),
        call_tool("git_diff"),
        call_tool("git_log", limit=50),
        call_tool("git_blame", path="app.py"),
    ]
    skill_calls = [
        call_tool("use_skill", name="release", file=file) for file in ("", "references/a.md", "../../app.py")
    ]
    use_action(project, "job", turns=[[write_file("app.py", "VALUE = 5\n"), *git_calls, *skill_calls]])
    assert b"How we release" in model.requests[0].raw
    assert b"Tag it" not in model.requests[0].raw
    expected = ("M\tapp.py", "+VALUE = 5", "First commit", "VALUE = 5", "Tag it first.", "Details", "has no file")
    assert all(part in result for part, result in zip(expected, project.list_tool_results()[2:9], strict=True))
    project.write_files({"skills/release/SKILL.md": SKILL_TEMPLATE.format("Other")})
    assert "SKILL.md:2: `name` must be" in get_error_text(project, "skill", "tools", "ways")


def test_command_code_and_wrapper_validations_produce_verdicts(project):
    write_definition(project, "tool", "coverage", command="echo '{\"percent\": {{ n }}}'")
    validation_code = "def run(_): return {'passed': False, 'message': 'Too slow', 'data': {'ms': 9}}"
    wrapper_fields = {"wraps": "coverage", "transform": "{passed: percent >= `80`, message: to_string(percent)}"}
    validations = {
        "code": {"command": "test -e new.txt", "weight": 2},
        "typed": {"code": validation_code, "mode": "informational"},
        "enough": {**wrapper_fields, "args": {"n": 90}},
        "little": {**wrapper_fields, "args": {"n": 10}, "mode": "informational"},
    }
    for name, fields in validations.items():
        write_definition(project, "validation", name, **fields)
    define_write_action(project)
    write_definition(project, "project", "all", validations=list(validations))
    plan = project.run_json("plan", "use", "write", "all")
    assert get_verdicts(plan) == {"local/code": True, "local/typed": False, "local/enough": True, "local/little": False}
    assert plan["confidence"] == 0.6
    assert project.read_record(plan)["checks"][1]["message"] == "Too slow"

    write_definition(project, "validation", "never", command="exit 1")
    project.run_cli("validation", "attach", "never", "--plan", plan["id"])
    assert "local/never" in project.apply_plan(plan, exit_code=1)["error"]["message"]
    assert "local/never" not in list_names(
        project.run_json("validation", "detach", "never", "--plan", plan["id"])["checks"]
    )


@pytest.mark.parametrize(
    "fields", [{}, {"command": "true", "code": "x"}, {"command": "true", "input_schema": {"type": 1}}]
)
def test_tool_add_with_invalid_definition_is_rejected(project, tmp_path, fields):
    path = write_definition(project, "tool", "odd", root=tmp_path, **fields)
    assert "odd.yaml:" in get_error_text(project, "tool", "add", "--config", tmp_path / path)
    assert not project.list_dirty_paths()
