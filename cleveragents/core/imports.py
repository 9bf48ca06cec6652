"""Importing many modules quickly. A plan starts by importing some 600."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_import_lock = threading.RLock()


@contextmanager
def optimize_imports() -> Iterator[None]:
    """Suspend garbage collection, since imports create many objects and no garbage, and then freeze those objects.

    One thread runs the block at a time: two that meet in an SDK's import cycle see partly initialized modules.
    """
    with _import_lock:
        was_enabled, module_count = gc.isenabled(), len(sys.modules)
        gc.disable()
        try:
            yield
        finally:
            if len(sys.modules) > module_count:
                gc.freeze()
            if was_enabled:
                gc.enable()
