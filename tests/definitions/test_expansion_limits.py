"""A small definition cannot expand to unlimited memory or time."""

import pytest
from support.definitions import get_error_text, write_definition
from support.fixtures import forked_project  # noqa: F401

from cleveragents.definitions import templates

LARGE_TEXT = "x" * 100_000


@pytest.mark.parametrize(
    ("anchor", "alias"), [(LARGE_TEXT, "*a"), (f"{{key: {LARGE_TEXT}}}", "{<<: *a}")], ids=["a", "m"]
)
def test_load_yaml_with_large_alias_expansion_is_rejected(project, anchor, alias):
    items = ", ".join([alias] * 300)
    write_definition(
        project, "actor", "large", f"type: tool\nsteps: [{{tool: list_files, args: {{a: &a {anchor}, b: [{items}]}}}}]"
    )
    assert "large.yaml:3: aliases add more than 1 MiB" in get_error_text(project, "actor", "show", "large")


def test_load_yaml_with_small_aliases_succeeds(project):
    write_definition(project, "actor", "small", "type: tool\nsteps: [&a {tool: list_files}, *a, {<<: *a}]")
    assert project.run_cli("actor", "show", "small").exit_code == 0


# Each builds about 100 MB or takes millions of steps, and prints almost nothing.
EXPANDING_TEMPLATES = [
    "{{ 'a' | center(100000000) | length }}",
    "{{ 'a'.ljust(100000000) | length }}",
    "{{ ['a'] | map('center', 100000000) | first | length }}",
    "{{ ('%100000000s' % 'a') | length }}",
    "{{ ('%*s' % (100000000, 'a')) | length }}",
    "{{ '{:{}}'.format('a', 100000000) | length }}",
    "{{ '%100000000s' | format('a') | length }}",
    "{{ text | replace('x', text) | length }}",
    "{{ text.join(text) | length }}",
    "{{ text | join(text) | length }}",
    "{{ [1] | batch(100000000, 0) | first | length }}",
    "{{ ([text] * 10000) | string | length }}",
    "{% set a = text %}" + "{% set a = a ~ a %}" * 13 + "{{ a | length }}",
    "{% set a = text %}" + "{% set a = a + a %}" * 13 + "{{ a | length }}",
    "{% set a = text %}" + "{% set a = [a, a] %}" * 13 + "{{ a | string | length }}",
    "{% set a %}{% for x in text %}{{ text }}{% endfor %}{% endset %}",
    "{% for x in text %}{% for y in text %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(19) }}",
]


@pytest.mark.parametrize("template", EXPANDING_TEMPLATES, ids=lambda template: template[:45])
def test_render_template_with_large_expansion_is_rejected(template):
    with pytest.raises(ValueError, match="expands to too much"):
        templates.render_text(template, {"text": "x" * 10_000})


def test_render_many_templates_shares_one_budget():
    with pytest.raises(ValueError, match="expands to too much"):
        templates.render_value(["a{{ text }}"] * 1000, {"text": LARGE_TEXT})


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ names | map('upper') | join(', ') }}", "A, B"),
        ("{% for a, b in [(1, 2), (3, 4)] if a > 1 %}{{ a ~ b }}{{ loop.index }}{% endfor %}", "341"),
        ("{{ '%05d' % 1700000000 }} {{ '{:>3}'.format(names[0]) }} {{ 7 % 4 }}", "1700000000   a 3"),
        ("{% macro f(x) %}<{{ x }}>{% endmacro %}{% set y %}{{ f(names[1:]) }}{% endset %}{{ y }}", "<['b']>"),
        ("{{ text | replace('y', 'z' * 1000) | indent(4) | length }} {{ 1.26 | round(1) }}", "100000 1.3"),
        ("{{ {'k': names} | tojson }} {{ missing | default('-' * 3) }}", '{"k": ["a", "b"]} ---'),
    ],
)
def test_render_ordinary_template_succeeds(template, expected):
    assert templates.render_text(template, {"names": ["a", "b"], "text": LARGE_TEXT}) == expected
