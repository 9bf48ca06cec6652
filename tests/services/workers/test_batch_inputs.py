"""The input lines of a batch, and its state file."""

import pytest
from support.definitions import build_step, write_definition


@pytest.fixture
def run_batch(project, tmp_path):
    write_definition(
        project, "actor", "noter", type="tool", steps=[build_step("write_file", path="note", content="{{ topic }}")]
    )
    arguments = [
        {"name": "topic", "required": True},
        {"name": "tone", "default": "plain"},
        {"name": "tags", "type": "list"},
    ]
    write_definition(project, "action", "note", execution_actor="noter", arguments=arguments)

    def run_with_line(line, **options):
        (path := tmp_path / "inputs.jsonl").write_text(f'{{"topic": "first"}}\n{line}\n')
        return project.run_json("plan", "use", "note", "--each", path, "--queue", **options)

    return run_with_line


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"topic": null}', "topic: it is required"),
        ('{"topic": {"a": 1}}', "topic: expected a string, not a JSON object"),
        ('{"topic": ["a"]}', "topic: expected a string, not a JSON array"),
        ('{"topic": "a", "topic": "b"}', "'topic' occurs more than once"),
        ('{"topic": NaN}', "NaN is not a JSON value"),
        ('{"topic": "a", "repo": 1}', "repo: expected a path"),
    ],
)
def test_batch_invalid_line_is_rejected_with_its_number(project, run_batch, line, expected):
    message = run_batch(line, exit_code=2)["error"]["message"]
    assert "inputs.jsonl:2: " in message
    assert expected in message
    assert project.run_json("plan", "list") == []


def test_batch_null_optional_argument_is_omitted(project, run_batch):
    plan = run_batch('{"topic": "a", "tone": null, "tags": ["x"], "repo": null}')[1]
    assert project.read_record(plan)["arguments"] == {"topic": "a", "tone": "plain", "tags": ["x"]}


@pytest.mark.parametrize("content", ["", "{", "[]", '{"key": 1}'])
def test_batch_corrupt_state_names_the_file_and_creates_no_plan(project, run_batch, content):
    run_batch("")
    [path] = (project.root / ".git/cleveragents/batches").iterdir()
    path.write_text(content)
    assert str(path) in run_batch("", exit_code=1)["error"]["message"]
    assert len(project.run_json("plan", "list")) == 1
