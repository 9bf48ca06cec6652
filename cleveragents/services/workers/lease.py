"""A worker's claim on a plan: a ref on the remote that is only ever moved by compare-and-swap."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from cleveragents.core import signals
from cleveragents.core.errors import Error
from cleveragents.git.forge.remote import run_remote_command
from cleveragents.git.objects import EMPTY_TREE
from cleveragents.git.repo import Repo

LEASE_REF_PREFIX = "refs/cleveragents/leases/"
RELEASE_TIMEOUT_SECONDS = 10


def read_lease_expiry(repo: Repo, commit: str) -> float:
    with suppress(ValueError, KeyError, TypeError):
        return float(json.loads(repo.objects.get_message(commit))["expires"])
    return 0


@dataclass
class Lease:
    repo: Repo
    remote: str
    branch: str
    tip: str  # of the plan's branch on the remote
    duration_seconds: float
    commit: str = ""  # the value of `ref`; before the claim, an expired lease or empty
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def ref(self) -> str:
        return LEASE_REF_PREFIX + self.branch.rpartition("/")[2]

    def renew_lease(self) -> bool:
        """Acquire or extend the lease. Return False if another worker has it, or if the plan's branch has moved."""
        # Two claims with the same content would be the same commit, and both would succeed.
        message = json.dumps({"expires": time.time() + self.duration_seconds, "nonce": os.urandom(16).hex()})
        return self._compare_and_swap(self.repo.create_commit(EMPTY_TREE, [], message), self.tip)

    def push_result(self, result_commit: str, subplan_refspecs: Sequence[str]) -> bool:
        """Atomically push `result_commit` and the subplans, and delete the lease. Return False if it was lost."""
        return self._compare_and_swap("", result_commit, subplan_refspecs)

    def release_lease(self) -> None:
        """Delete the lease if it is still ours, even if the plan's branch has moved."""
        arguments = ("--quiet", f"--force-with-lease={self.ref}:{self.commit}", self.remote, f":{self.ref}")
        try:
            with suppress(Error), signals.enforce_timeout(RELEASE_TIMEOUT_SECONDS):  # it expires if this fails
                run_remote_command(self.repo, "push", *arguments, run_hooks=False)
        except signals.SignalInterrupt as interruption:
            if interruption.signal_number != signals.TIMEOUT_SIGNAL:
                raise

    @contextmanager
    def renew_in_background(self, on_loss: Callable[[], None]) -> Iterator[None]:
        stop_event = threading.Event()

        def renew_periodically() -> None:
            while not stop_event.wait(self.duration_seconds / 3):
                with suppress(Error):  # the remote may recover before the lease expires
                    if not self.renew_lease():
                        on_loss()
                        return

        thread = threading.Thread(target=renew_periodically, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join(RELEASE_TIMEOUT_SECONDS)  # a renewal may be waiting for a stalled remote

    def _compare_and_swap(self, commit: str, tip: str, other_refspecs: Sequence[str] = ()) -> bool:
        branch = f"refs/heads/{self.branch}"
        with self._lock:
            expected = [f"--force-with-lease={self.ref}:{self.commit}", f"--force-with-lease={branch}:{self.tip}"]
            refspecs = (f"{commit}:{self.ref}", f"{tip}:{branch}", *other_refspecs)
            arguments = ("--quiet", "--atomic", "--no-follow-tags", *expected, self.remote, *refspecs)
            try:
                run_remote_command(self.repo, "push", *arguments, run_hooks=tip != self.tip)
            except Error:
                listing = run_remote_command(self.repo, "ls-remote", self.remote, self.ref, branch).split()
                remote_refs = dict(zip(listing[1::2], listing[::2], strict=True))
                if (actual := (remote_refs.get(self.ref, ""), remote_refs.get(branch))) == (self.commit, self.tip):
                    raise  # neither ref has moved, so the remote rejected the push
                if actual != (commit, tip):  # if equal, the push succeeded and only its response was lost
                    return False
            self.commit = commit
            return True
