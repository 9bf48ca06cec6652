"""A plan's append-only event log, in JSON Lines."""

import json
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from cleveragents.core import signals
from cleveragents.core.errors import Error
from cleveragents.core.event_types import Event

TRANSIENT_EVENT_TYPES = ("text", "waiting")  # for the live display only
REWOUND_EVENT_PATTERN = re.compile(rb'{"type":"rewound","time":[\d.]+,"undoes":\[(\d+),(\d+)\].*\n')
CHECKSUM_SUFFIX_BYTES = len(b',"crc":"00000000"}\n')


class Journal:
    """Each line ends with a running checksum of the file, which detects changed, missing and duplicated lines."""

    def __init__(self, local_dir: Path) -> None:
        self.path = local_dir / "journal.jsonl"
        self._offset = 0  # the end of the last complete line read or written
        self._line_count = 0
        self._crc = 0
        self._descriptor: int | None = None

    def read_events(self) -> Iterator[Event]:
        """Yield the events since the last read, each with its line number as `seq`, and `undone` if it was rewound.

        An unterminated last line is ignored: a crash truncated it, or it is still being written."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            undone = [] if self._offset else _find_undone_ranges(file)
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                crc = zlib.crc32(line[:-CHECKSUM_SUFFIX_BYTES], self._crc)
                if line[-CHECKSUM_SUFFIX_BYTES:] != _format_checksum_suffix(crc):
                    hint = "The plan's commits are safe. Move that file away, and the plan resumes from its record."
                    raise Error("bad_journal", f"{self.path}:{self._line_count + 1}: the journal is damaged.", hint)
                self._offset, self._line_count, self._crc = self._offset + len(line), self._line_count + 1, crc
                event = json.loads(line[:-CHECKSUM_SUFFIX_BYTES] + b"}")
                event["seq"] = self._line_count
                if undone and any(self._line_count in line_range for line_range in undone):
                    event["undone"] = True
                yield event

    def follow_events(self, is_running: Callable[[], bool]) -> Iterator[Event]:
        while is_running():
            yield from self.read_events()
            time.sleep(0.1)
        yield from self.read_events()

    def append_event(self, event: Event) -> None:
        """Append `event`. The caller must have acquired the plan's lock and read the journal to its end."""
        if event["type"] in TRANSIENT_EVENT_TYPES:
            return
        body = json.dumps(event, separators=(",", ":")).encode()[:-1]
        crc = zlib.crc32(body, self._crc)
        line = body + _format_checksum_suffix(crc)
        with signals.defer_signals():
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                os.ftruncate(self._descriptor, self._offset)
            try:
                written = 0
                while written < len(line):
                    written += os.write(self._descriptor, line[written:])
            except OSError:
                self.close()  # reopening truncates the partial line
                raise
            self._offset, self._line_count, self._crc = self._offset + len(line), self._line_count + 1, crc
        event["seq"] = self._line_count  # for subsequent listeners

    def archive_file(self, label: str) -> None:
        """Rename an outdated journal, so that the plan resumes from its record."""
        if self.path.exists():
            self.path.rename(self.path.with_name(f"journal-{label}.jsonl"))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _find_undone_ranges(lines: Iterable[bytes]) -> list[range]:
    """Return the rewound line ranges. An undone rewind has no effect, which lets a rollback move forward again."""
    rewinds = [match for line in lines if (match := REWOUND_EVENT_PATTERN.match(line))]
    ranges: list[range] = []
    for line_range in (range(int(match[1]), int(match[2]) + 1) for match in reversed(rewinds)):
        if not ranges or line_range.stop < ranges[-1].start:
            ranges.append(line_range)
    return ranges


def _format_checksum_suffix(crc: int) -> bytes:
    return b',"crc":"%08x"}\n' % crc
