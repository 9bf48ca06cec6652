"""The journal's checksums, and which of its events a rollback undoes."""

from contextlib import closing

import pytest

from cleveragents.core.errors import Error
from cleveragents.core.events import EventBus
from cleveragents.plans.local.journal import Journal


def write_journal(directory, lines):
    """Write a note for each None in `lines`, and a rewind for each range of line numbers."""
    with closing(Journal(directory)) as journal:
        events = EventBus(journal.append_event)
        for line_range in lines:
            if line_range:
                events.emit_event("rewound", undoes=line_range)
            else:
                events.emit_note("text")
    return journal.path


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([None, None, None, [2, 3], None], [2, 3]),
        ([None, None, [2, 2], None, None, [5, 5]], [2, 5]),
        ([None, None, None, [3, 3], None, [2, 5]], [2, 3, 4, 5]),
        ([None, None, None, [2, 3], None, [4, 5]], [4, 5]),
    ],
    ids=["one", "disjoint", "further back", "forward again"],
)
def test_read_events_marks_lines_of_effective_rollbacks_undone(tmp_path, lines, expected):
    write_journal(tmp_path, lines)
    assert [event["seq"] for event in Journal(tmp_path).read_events() if event.get("undone")] == expected


def test_read_events_ignores_incomplete_last_line(tmp_path):
    path = write_journal(tmp_path, [None, None])
    path.write_bytes(path.read_bytes()[:-5])
    assert len(list(Journal(tmp_path).read_events())) == 1


def test_read_events_with_missing_line_names_the_next_line(tmp_path):
    path = write_journal(tmp_path, [None, None, None])
    first, _, third = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + third)
    with pytest.raises(Error, match=r"journal\.jsonl:2: "):
        list(Journal(tmp_path).read_events())
