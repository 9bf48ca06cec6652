import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from support.cli_driver import edit_file
from support.fixtures import subprocess_project  # noqa: F401

from cleveragents.core import generated_yaml, yaml_files
from cleveragents.core.errors import Error
from cleveragents.plans.record import PlanRecord

WORDS = ["yes", "null", "~", "1e5", "0x1f", "1:30", ".inf", "2027-01-02", "---", "...", "<<", "k" * 2000, "a\n\n"]
TEXTS = (
    st.text(st.sampled_from(" \t\n\r#:-|>'\"\\\x00\x1b\x85\u2028\ufeffaé😀01.e")) | st.text() | st.sampled_from(WORDS)
)
SCALARS = TEXTS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)


@settings(max_examples=300)
@given(TEXTS, st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8))
def test_dump_yaml_round_trips_in_yaml_1_1_and_1_2(text, value):
    data = {"goal": text, "steps": [text, value], text: value, "last": text}
    assert (
        yaml_files.parse_yaml(generated_yaml.dump_yaml(data), "plan")
        == data
        == yaml.safe_load(generated_yaml.dump_yaml(data))
    )


@pytest.mark.parametrize(
    ("now", "change"),
    [
        ({"processing_state": "cancelled"}, {"processing_state": "processing"}),
        ({"processing_state": "processing"}, {"processing_state": "applied"}),
        ({"processing_state": "applied"}, {"processing_state": "processing"}),
        ({"phase": "execute"}, {"phase": "strategize"}),
    ],
)
def test_copy_with_changes_rejects_invalid_transition(now, change):
    with pytest.raises(Error, match="cannot change to"):
        PlanRecord.model_construct(**{"phase": "execute", "processing_state": "paused"} | now).copy_with_changes(
            **change
        )


def test_apply_with_trailer_in_goal_adds_no_trailer(project):
    plan = project.run_plan(
        edit_file("app.py", "0", "1"), goal="Fix it\n\n---\nSigned-off-by: Nobody <no@example.invalid>"
    )
    project.run_cli("plan", "apply")
    keys = project.run_git("log", "-1", "--format=%(trailers:keyonly)").split()
    assert keys == ["Plan", "Plan-File", "Actor"]
    assert project.read_record(plan)["format"] == 1


@pytest.mark.parametrize(
    "bomb",
    [
        "a: &a [1, 1, 1, 1, 1, 1, 1, 1]\n"
        + "".join(f"{chr(98 + n)}: &{chr(98 + n)} [{', '.join([f'*{chr(97 + n)}'] * 9)}]\n" for n in range(12)),
        "[" * 5000,
        "a: &a [*a]",
    ],
)
def test_parse_yaml_rejects_excessive_nesting_and_aliases(bomb):
    with pytest.raises(Error, match=r"plan\.yaml:\d+: "):
        yaml_files.parse_yaml(bomb, "plan.yaml")


@pytest.mark.parametrize("change", [{"turns": "many"}, {"checked_trees": None}, {"synced": "not a commit"}])
def test_copy_with_changes_rejects_invalid_field(change):
    with pytest.raises(ValidationError):
        PlanRecord.model_construct(phase="execute", processing_state="paused").copy_with_changes(**change)


def test_dump_yaml_escapes_file_name_that_is_not_utf8():
    data = {"path": "caf\udce9.txt"}
    assert yaml_files.parse_yaml(generated_yaml.dump_yaml(data), "output") == data
