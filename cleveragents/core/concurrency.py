"""Run jobs concurrently."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

MAX_THREADS = 4


def run_concurrently[T](jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run `jobs` concurrently with the caller's context variables, and return their results in order.

    An interruption does not wait for the other threads, which end with the process.
    """
    futures: list[Future[T]] = [Future() for _ in jobs]
    queue = list(zip(jobs, futures, strict=True))[::-1]
    first_item = queue.pop() if queue else None

    def run_job(job: Callable[[], T], future: Future[T]) -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    def drain_queue() -> None:
        with suppress(IndexError):  # the queue is empty
            while True:
                run_job(*queue.pop())

    for _ in range(min(MAX_THREADS, len(jobs)) - 1):
        threading.Thread(target=drain_queue, daemon=True, context=contextvars.copy_context()).start()
    if first_item:
        run_job(*first_item)  # on this thread, where signals arrive
    drain_queue()
    for future in futures:
        future.exception()  # let all finish before any failure is raised
    return [future.result() for future in futures]
