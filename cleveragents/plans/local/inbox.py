"""Messages to a plan from other processes: guidance for its next turn, and requests to stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cleveragents.core import files, signals
from cleveragents.plans.plan import Plan


class PlanInbox:
    def __init__(self, plan: Plan) -> None:
        self._directory = plan.local_dir / "inbox"
        self._stop_path = plan.local_dir / "stop"
        self._read_names: list[str] = []

    @property
    def has_guidance(self) -> bool:
        return bool(self._list_pending_names())

    def post_guidance(self, text: str, decision_id: int = 0) -> None:
        """Queue `text` for the plan. `decision_id` is the decision that it corrects, or 0."""
        files.write_atomically(self._directory / f"{time.time_ns()}-{decision_id}", text.encode(errors="replace"))

    def read_guidance(self) -> list[tuple[str, int]]:
        self._read_names = self._list_pending_names()
        paths = (self._directory / name for name in self._read_names)
        return [(path.read_text("utf-8", "replace"), int(path.name.partition("-")[2] or 0)) for path in paths]

    def delete_read_guidance(self) -> None:
        for name in self._read_names:
            (self._directory / name).unlink()

    def request_stop(self) -> None:
        """Create the stop file. A signal would need a process id, which is not valid across containers."""
        self._stop_path.touch()

    @contextmanager
    def watch_stop_requests(self) -> Iterator[None]:
        self._stop_path.unlink(missing_ok=True)
        finished, thread_id = threading.Event(), threading.get_ident()

        def poll_stop_file() -> None:
            while not finished.wait(0.1):
                if self._stop_path.exists():
                    signal.pthread_kill(thread_id, signals.PAUSE_SIGNAL)
                    return

        threading.Thread(target=poll_stop_file, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def _list_pending_names(self) -> list[str]:
        names = os.listdir(self._directory) if self._directory.exists() else []
        return sorted(name for name in names if name[0].isdigit())
