from hypothesis import given
from hypothesis import strategies as st

from cleveragents.server.highlight import MAX_FILE_BYTES, highlight_diff

TEXT_FRAGMENTS = [
    "def f():",
    '"""',
    "x = 1",
    "x = 12",
    "# no",
    "\n",
    "\n",
    "\r",
    "\t",
    "\ufeff",
    "é",
    "<b>",
    "/*",
    " ",
    "\u2028",
]
source_texts = (
    st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=30).map("".join).map(lambda text: text.replace("\r\n", "\n"))
)


def highlight_lines(old, new, path="a.py", has_full_context=False):
    diff = highlight_diff(old.encode(), new.encode(), path, use_color=True, has_full_context=has_full_context)
    return [line for hunk in diff.hunks for line in hunk.lines]


def join_token_text(tokens):
    return "".join(text for kind, text in tokens if kind != "remark")


@given(source_texts, source_texts, st.sampled_from(["a.py", "a.c", "a.md", "a.html", "a.yaml", "unknown"]))
def test_highlight_with_full_context_reproduces_both_files(old, new, path):
    if old != new and "\r\n" not in old + new:
        for side, content in enumerate((old, new)):
            rendered_lines = [
                join_token_text(line[2])
                for line in highlight_lines(old, new, path, has_full_context=True)
                if line[side]
            ]
            assert rendered_lines == (content.removesuffix("\n").split("\n") if content else [])


def test_highlight_hunk_in_multiline_string_marks_changed_word():
    old = '"""\n' + "words\n" * 20 + "if this is old here\n" + '"""\n'
    [added_tokens] = (
        tokens for old_line_number, _, tokens in highlight_lines(old, old.replace("old", "new")) if not old_line_number
    )
    assert added_tokens == [("string", "if this is "), ("string changed", "new"), ("string", " here")]


def test_highlight_shows_line_endings_only_when_changed():
    assert highlight_lines("a\r\nb\r\n", "a\r\nc\r\n") == highlight_lines("a\nb\n", "a\nc\n")
    assert [join_token_text(tokens) for _, _, tokens in highlight_lines("a\n", "a\r\n")] == ["a", "a\r"]
    assert highlight_lines("a\n", "a")[-1][2][-1][0] == "remark"


def test_highlight_omits_credentials_binaries_and_oversized_files():
    key = "ghp_" + "a1B2" * 9
    assert key not in str(
        highlight_diff(
            f"k = '{key}'\n".encode() + b"\n" * 9, f"k = '{key}'\n".encode() + b"\n" * 8 + b"x", "a.py", True, False
        )
    )
    assert "[REDACTED:" in join_token_text(highlight_lines(f"{key}\n", "")[0][2])
    assert highlight_diff(b"", b"\0", "a", True, False).left_out == "binary"
    assert highlight_diff(b"", b"a" * (MAX_FILE_BYTES + 1), "a", True, False).left_out == "too large"
