"""Read plan records, either singly with precise errors or in bulk."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
lazy import multiprocessing

from cleveragents.core import cache
from cleveragents.core.errors import Error
from cleveragents.core.generated_yaml import UnsupportedYamlError, parse_simple_yaml
from cleveragents.git.repo import Repo
from cleveragents.plans.record import MAX_RECORD_BYTES, PlanRecord, get_index_path, read_record

PRELOAD_THRESHOLD = 200  # from this many records, it is faster to load the cache of all records
BULK_PARSE_THRESHOLD = 3  # up to this many records are parsed in less time than it takes to import libyaml
RECORDS_PER_TASK = 100  # fewer do not justify a process


@dataclass
class RecordReader:
    repo: Repo
    is_bulk: bool = False
    json_by_blob: dict[str, str] = field(default_factory=dict)

    def read_record(self, blob_id: str, source: str, is_bulk: bool = False) -> PlanRecord:
        if record_json := self.json_by_blob.get(blob_id):
            with suppress(ValueError):  # JSON has no infinity
                return PlanRecord.model_validate_json(record_json)
        if (is_bulk or self.is_bulk) and (record := _parse_generated(self.repo.objects.read_object(blob_id))):
            return record
        return read_record(self.repo, blob_id, source)

    def preload_records(self, blob_ids: set[str]) -> None:
        path = get_index_path(self.repo, "records")
        # After an unreadable blob, or with no semaphores for a process pool, each record is read on demand.
        with suppress(Error, OSError):
            self.json_by_blob = cache.load_or_compute(path, blob_ids, self._parse_records)

    def _parse_records(self, blob_ids: list[str]) -> Iterator[tuple[str, str]]:
        """Yield each blob id with its record as JSON, or with "" if `read_record` must parse it."""
        contents = map(self.repo.objects.read_object, blob_ids)
        process_count = min(os.process_cpu_count() or 1, len(blob_ids) // RECORDS_PER_TASK)
        if process_count < 2 or threading.active_count() > 1:  # a fork is unsafe with threads
            yield from zip(blob_ids, map(_convert_to_json, contents), strict=True)
            return
        with multiprocessing.get_context("fork").Pool(process_count, _reset_signal_handlers) as pool:
            yield from zip(blob_ids, pool.imap(_convert_to_json, contents, RECORDS_PER_TASK), strict=True)


def _parse_generated(content: bytes) -> PlanRecord | None:
    if len(content) <= MAX_RECORD_BYTES:
        with suppress(UnsupportedYamlError, ValueError):
            return PlanRecord.model_validate(parse_simple_yaml(content.decode("utf-8-sig")))
    return None


def _convert_to_json(content: bytes) -> str:
    with suppress(ValueError):
        return record.model_dump_json() if (record := _parse_generated(content)) else ""
    return ""


def _reset_signal_handlers() -> None:
    """Leave Ctrl-C to the parent, which then terminates the pool."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)
