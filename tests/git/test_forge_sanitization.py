"""Sanitization of model-generated Markdown before it is sent to a forge."""

import pytest

from cleveragents.git.forge.sanitize import GENERATED_MARKER, ZERO_WIDTH_SPACE, sanitize_markdown


@pytest.mark.parametrize(
    ("text", "active_text"),
    [
        ("Fixes #1", "Fixes"),
        ("fix:#1", "fix"),
        ("**Closes** team/app#1", "Closes"),
        ("Closing issues #1, #2", "Closing"),
        ("Implementing https://example.com/a/b/-/work_items/1", "Implementing"),
        ("resolved GH-1", "resolved"),
        ("cc @root", "@root"),
        ("&#64;root &commat;root", "&c"),
        ("<img src=x>", "<img"),
        ("![a](x)", "!["),
        (GENERATED_MARKER, GENERATED_MARKER),
        ("a\n/merge", "\n/merge"),
        (r"a\n/merge", r"\n/merge"),
    ],
)
def test_sanitize_markdown_disables_active_text_invisibly(text, active_text):
    assert active_text not in sanitize_markdown(text)
    assert sanitize_markdown(text).replace(ZERO_WIDTH_SPACE, "") == text


def test_sanitize_markdown_leaves_ordinary_text_unchanged():
    text = "Fix f(a) -> b when a < 2 && b > 1, in Q&A"
    assert sanitize_markdown(text) == text
