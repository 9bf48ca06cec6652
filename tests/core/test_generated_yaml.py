"""The libyaml parser returns what ruamel.yaml returns, or raises."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleveragents.core import generated_yaml, yaml_files

FRAGMENTS = [*"0179_.:-+eExob~=<'\"#&*!|>[]{}, \n\t\r\\a\x85", "null", "True", "no", ".inf", "2001-02-03", ": ", "\n  "]
TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)


@settings(max_examples=1500)
@given(TEXT)
def test_parse_simple_yaml_agrees_with_ruamel(value):
    for text in (f"key: {value}\n", generated_yaml.dump_yaml({"key": [value]})):
        with suppress(generated_yaml.UnsupportedYamlError):
            assert repr(generated_yaml.parse_simple_yaml(text)) == repr(yaml_files.parse_yaml(text, "text"))


@pytest.mark.parametrize("header", ["|", ">", "|-", ">2+"])
def test_parse_rejects_comment_without_space_after_block_header(header):
    with pytest.raises(generated_yaml.UnsupportedYamlError):
        generated_yaml.parse_simple_yaml(f"key: {header}#\n")


def test_parse_simple_yaml_resolves_scalars_as_yaml_1_2():
    assert generated_yaml.parse_simple_yaml("[no, on, 1e-05, -3, '4', null, 0e5a]") == [
        "no",
        "on",
        1e-5,
        -3,
        "4",
        None,
        "0e5a",
    ]


@pytest.mark.parametrize(
    "text", ["a: 1\na: 2", "a: &x 1\nb: *x", "a: 1\n---\nb: 2", "%YAML 1.1\n---\na: no", "[" * 99 + "]" * 99, "a: 017"]
)
def test_parse_simple_yaml_rejects_unsupported_syntax(text):
    with pytest.raises(generated_yaml.UnsupportedYamlError):
        generated_yaml.parse_simple_yaml(text)


@pytest.mark.parametrize("text", ["Done 🎉\nNext", "Fix:\n\tcall()", "one  \ntwo", "one\ntwo "])
def test_dump_yaml_writes_multiline_text_unescaped(text):
    dumped = generated_yaml.dump_yaml({"goal": text})
    assert dumped == "goal: |-\n" + "".join(f"  {line}\n" for line in text.split("\n"))
    assert yaml_files.parse_yaml(dumped, "plan") == {"goal": text}
