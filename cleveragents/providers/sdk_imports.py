"""Import an SDK without the thousands of unused modules that its packages re-export.

A deferred module is a real module whose file has not been executed. A name that the file only imports is loaded from
its source module on first access. Any other name executes the file, so every name resolves as in a normal import.
"""

import ast
import re
import sys
import threading
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from cleveragents.core.imports import optimize_imports

DEFERRED_PACKAGES = re.compile(r"(openai|anthropic)(\.(types|lib)(\..+)?)?|httpcore2")

# The client imports these by name, and with them a thousand types, but calls them only on an error or when tracing.
DEFERRED_FUNCTIONS = {"anthropic._error_classes": "make_status_error", "anthropic.lib._tracing": "finish_api_call_span"}
# These import asyncio, which only the asynchronous client uses.
ASYNCIO_IMPORTERS = re.compile(r"(openai|anthropic)\.(_base_client|_send_queue|_utils\._sync)")


class _LazyAsyncioLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = ["asyncio"]  # PEP 810
        super().exec_module(module)


class _LazyLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        lock, has_started = threading.RLock(), False

        @cache
        def parse_imports() -> dict[str, tuple[str, str]]:
            return {
                alias.asname or alias.name: ("." * node.level + node.module, alias.name)
                for node in ast.parse(self.get_data(self.path)).body
                if isinstance(node, ast.ImportFrom) and node.module
                for alias in node.names
            }

        def execute_module() -> None:
            """Execute the file once. Other threads block until it finishes, as for a normal import."""
            nonlocal has_started
            with lock:
                if has_started:
                    return
                has_started = True
                try:
                    SourceFileLoader.exec_module(self, module)
                except BaseException:  # chat continues after Ctrl-C, so the next use must execute the file again
                    has_started = False
                    raise

        def resolve_attribute(name: str) -> Any:
            if name == "__path__":  # the import system reads this to test whether the module is a package
                raise AttributeError(name)
            if "__path__" in namespace and PathFinder.find_spec(f"{self.name}.{name}", module.__path__):
                return import_module(f".{name}", self.name)
            if name in parse_imports():
                source, original_name = parse_imports()[name]
                namespace[name] = getattr(import_module(source, module.__package__), original_name)
            else:
                execute_module()
            if name not in namespace and namespace["__getattr__"] is resolve_attribute:  # the file may replace it
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return getattr(module, name)

        namespace["__getattr__"] = resolve_attribute
        if function := DEFERRED_FUNCTIONS.get(self.name):

            def call_deferred(*args: Any, **kwargs: Any) -> Any:
                with optimize_imports():
                    implementation = resolve_attribute(function)
                return implementation(*args, **kwargs)

            namespace[function] = call_deferred


class _LazyFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        imports_asyncio = ASYNCIO_IMPORTERS.fullmatch(name)
        if not (DEFERRED_PACKAGES.fullmatch(name) or name in DEFERRED_FUNCTIONS or imports_asyncio):
            return None
        spec = PathFinder.find_spec(name, path)
        if not spec or not isinstance(spec.loader, SourceFileLoader):
            return None
        if imports_asyncio:
            spec.loader = _LazyAsyncioLoader(name, spec.loader.path)
        elif spec.submodule_search_locations or name in DEFERRED_FUNCTIONS:
            spec.loader = _LazyLoader(name, spec.loader.path)
        return spec


def import_sdk(name: str) -> Any:
    if _LazyFinder not in sys.meta_path:
        sys.meta_path.insert(0, _LazyFinder)
    return import_module(name)
