"""Sanitize model-generated text before it is posted to a forge."""

import re

GENERATED_MARKER = "<!-- cleveragents -->"  # marks generated text, so that it is never read as a review comment
GENERATED_END_MARKER = "<!-- /cleveragents -->"  # ends the generated section of a description
ZERO_WIDTH_SPACE = "\u200b"
CLOSING_KEYWORD = re.compile(
    r"\b(cl(?=os)|f(?=ix)|re(?=solv|open)|im(?=plement))"
    r"(?=\w{2,10}\W{1,20}(issues?\s+)?\S{0,300}?((?<=[#!])|/(issues|work_items|pulls?)/|GH-)\d)",
    re.IGNORECASE,
)
# A mention, an image, a slash command, a tag, an entity, and the \n that GitLab reads as a line break before a command.
ACTIVE_MARKUP = re.compile(r"@(?=\w)|!(?=\[)|^[^\S\n]*(?=/\w)|<(?=[A-Za-z/!?])|&(?=#|\w+;)|\\(?=n\s*/)", re.MULTILINE)


def sanitize_markdown(text: str) -> str:
    """Return `text` with mentions, closing keywords, slash commands and images disabled by zero-width spaces.

    Nothing is escaped, since a title, a code block or a commit message would show the escape.
    """
    return ACTIVE_MARKUP.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", disable_closing_keywords(re.sub(r"\r\n?", "\n", text)))


def disable_closing_keywords(text: str) -> str:
    """Return `text` with keywords such as "Fixes #1" disabled. A forge acts on them in any merged commit."""
    return CLOSING_KEYWORD.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text)


def is_generated_comment(comment: str) -> bool:
    """Return whether `comment` ends with the marker. A reply that quotes a generated comment has it earlier."""
    return comment.rstrip().rpartition("\n")[2] == GENERATED_MARKER


def update_description(old_body: str, new_body: str) -> str:
    """Return `old_body` with the generated section of `new_body`. Other text, such as a template, is preserved."""
    generated_section = new_body.partition(GENERATED_END_MARKER)[0] + GENERATED_END_MARKER
    before, _, rest = old_body.partition(GENERATED_MARKER)
    _, end, after = rest.partition(GENERATED_END_MARKER)
    return before + generated_section + after if end else f"{old_body}\n\n{generated_section}".lstrip()
