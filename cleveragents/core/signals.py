"""Convert signals to exceptions, and defer them during critical sections."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

PAUSE_SIGNAL = signal.SIGUSR1
TIMEOUT_SIGNAL = signal.SIGALRM

_defer_depth = 0
_pending_signal: int | None = None
_pending_since = 0.0
_is_repeated = False


class SignalInterrupt(BaseException):
    """Derives from BaseException, so that no library's `except Exception` catches it."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def install_handlers() -> None:
    sys.unraisablehook = _resend_signal
    for signal_number in (signal.SIGINT, signal.SIGTERM, PAUSE_SIGNAL, TIMEOUT_SIGNAL):
        signal.signal(signal_number, _handle_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _handle_signal)


def _handle_signal(signal_number: int, _frame: FrameType | None) -> None:
    global _pending_signal, _pending_since, _is_repeated
    if not _defer_depth:
        raise SignalInterrupt(signal_number)
    _is_repeated = _pending_signal == signal_number == signal.SIGINT
    if not _pending_signal or _is_repeated:
        _pending_since = time.monotonic()
    _pending_signal = signal_number


def is_overdue(start_time: float, grace_seconds: float) -> bool:
    """Return whether a deferred signal's grace period has expired, for a step begun at `start_time` (monotonic).

    A step gets `grace_seconds` to finish, or none if the user presses Ctrl-C a second time while it runs.
    """
    if not _pending_signal:
        return False
    if _is_repeated and _pending_since >= start_time:
        return True
    return time.monotonic() - max(start_time, _pending_since) >= grace_seconds


def _resend_signal(unraisable: sys.UnraisableHookArgs) -> None:
    """Resend a signal whose exception was raised in a finalizer, where Python drops it. Every import runs some."""
    if isinstance(unraisable.exc_value, SignalInterrupt):
        arguments = (threading.main_thread().ident, unraisable.exc_value.signal_number)
        threading.Timer(0.01, signal.pthread_kill, arguments).start()
    else:
        sys.__unraisablehook__(unraisable)


@contextmanager
def defer_signals() -> Iterator[None]:
    global _defer_depth, _pending_signal
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _defer_depth += 1
    try:
        yield
    finally:
        _defer_depth -= 1
        if not _defer_depth and _pending_signal:
            signal_number, _pending_signal = _pending_signal, None
            raise SignalInterrupt(signal_number)


@contextmanager
def enforce_timeout(seconds: float) -> Iterator[None]:
    """Interrupt the block with `TIMEOUT_SIGNAL` after `seconds`, even during a model call or a command."""
    outer_seconds, start_time = signal.getitimer(signal.ITIMER_REAL)[0], time.monotonic()
    signal.setitimer(signal.ITIMER_REAL, min(seconds, outer_seconds) if outer_seconds else seconds)
    try:
        yield
    finally:
        remaining_seconds = max(outer_seconds - (time.monotonic() - start_time), 0.01)
        signal.setitimer(signal.ITIMER_REAL, remaining_seconds if outer_seconds else 0)
