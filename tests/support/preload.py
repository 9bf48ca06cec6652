"""Modules that the fork server imports once for all forked commands."""

import gc
from importlib import import_module

LIBRARY_MODULES = ("pytest", "openai.resources.chat", "httpcore2", "genai_prices.data", "support.forked")
PRODUCT_MODULES = (
    *("cli.main", "cli.interactive", "cli.plan_runner", "cli.views.listing", "services.plan_service"),
    *("services.merge.close", "services.merge.preview", "services.pull_requests.publish", "sandbox.runner"),
    *("services.maintenance.cleanup", "providers.adapters.openai_chat", "providers.transport"),
)

for module_name in (*LIBRARY_MODULES, *(f"cleveragents.{name}" for name in PRODUCT_MODULES)):
    import_module(module_name)
gc.freeze()  # Garbage collection in a forked process would copy every memory page.
