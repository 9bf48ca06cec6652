"""Which SDK modules are imported, measured in a new interpreter."""

import json
import subprocess
import sys

import pytest
from support.model_server import build_http_error

ONE_TURN = """
import json, os, sys
from cleveragents.providers.factory import ProviderSettings, create_provider, select_model
settings = ProviderSettings(api=os.environ.get("CLEVERAGENTS_PROVIDER_API"))
model = select_model(os.environ["CLEVERAGENTS_PROVIDER_MODEL"], settings)
chosen = list(sys.modules)
messages = [{"role": "user", "text": "Go"}]
reply = create_provider(model, settings).generate_reply("", [], messages, on_text=len, on_retry=lambda *_: None)
print(json.dumps({"chosen": chosen, "used": list(sys.modules), "cost": reply.cost_usd, "text": reply.message["text"]}))
"""

MANY_THREADS = """
import json, os, sys, threading
from concurrent.futures import ThreadPoolExecutor
from cleveragents.providers.factory import ProviderSettings, create_provider
sys.setswitchinterval(1e-5)
barrier = threading.Barrier(8, timeout=60)
def run_turn(_):
    barrier.wait()
    settings = ProviderSettings(api=os.environ.get("CLEVERAGENTS_PROVIDER_API"))
    provider = create_provider(os.environ["CLEVERAGENTS_PROVIDER_MODEL"], settings)
    barrier.wait()
    reply = provider.generate_reply("", [], [{"role": "user", "text": "Go"}], on_text=len, on_retry=lambda *_: None)
    return reply.message["text"]
print(json.dumps(list(ThreadPoolExecutor(8).map(run_turn, range(8)))))
"""

PUBLIC_NAMES = """
import importlib, json, sys
sdk, expected = sys.argv[1], json.load(sys.stdin)
if expected:
    from cleveragents.providers.sdk_imports import import_sdk
    getattr(import_sdk(sdk), {"openai": "OpenAI", "anthropic": "Anthropic"}[sdk])(api_key="unused")
else:
    from cleveragents.providers.sdk_imports import DEFERRED_FUNCTIONS, DEFERRED_PACKAGES
    importlib.import_module(sdk), importlib.import_module("httpcore2")
    expected = {
        name: [key for key in vars(module) if not key.startswith("_")]
        for name, module in sys.modules.items()
        if name in DEFERRED_FUNCTIONS or (DEFERRED_PACKAGES.fullmatch(name) and hasattr(module, "__path__"))
    }
kind = lambda value: "module" if isinstance(value, type(sys)) else type(value).__name__
kinds = lambda module, keys: {key: kind(getattr(module, key)) for key in keys}
print(json.dumps({name: kinds(importlib.import_module(name), keys) for name, keys in expected.items()}))
"""


def run_script(code, *arguments, input_data=None):
    command = [sys.executable, "-c", code, *arguments]
    process = subprocess.run(command, input=json.dumps(input_data), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def filter_modules(modules, *packages):
    return [name for name in modules if name.partition(".")[0] in packages]


def test_one_turn_imports_few_sdk_modules(server):
    server.queue_turns(build_http_error(529, "Busy", headers={"Retry-After": "0"}), "Done.", "Done.")
    first, second = run_script(ONE_TURN), run_script(ONE_TURN)
    assert (first["text"], second["text"]) == ("Done.", "Done.")
    assert filter_modules(second["chosen"], "openai", "anthropic", "httpx2", "pydantic", "genai_prices") == []
    assert 0 < len(filter_modules(second["used"], "openai", "anthropic")) < 100
    assert filter_modules(first["used"], "genai_prices")
    assert not filter_modules(second["used"], "genai_prices")
    assert filter_modules(second["used"], "asyncio") == []
    assert second["cost"] > 0


def test_concurrent_first_requests_with_errors_all_succeed(server):
    server.queue_turns(*[build_http_error(529, "Busy", headers={"Retry-After": "0.2"})] * 5, *["Done."] * 8)
    assert run_script(MANY_THREADS) == ["Done."] * 8


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_deferred_import_resolves_every_public_name(sdk):
    eager = run_script(PUBLIC_NAMES, sdk)
    assert len(eager[f"{sdk}.types"]) > 100
    assert run_script(PUBLIC_NAMES, sdk, input_data=eager) == eager


INTERRUPTED_IMPORT = """
import json, sys
from cleveragents.providers.sdk_imports import import_sdk
import_sdk("anthropic").Anthropic(api_key="unused")
module = sys.modules["anthropic._error_classes"]
placeholder, signals = module.make_status_error, [KeyboardInterrupt]
def interrupt_once(event, arguments):
    if event == "import" and signals:
        raise signals.pop()
sys.addaudithook(interrupt_once)
try:
    hasattr(module, "missing")
except KeyboardInterrupt:
    hasattr(module, "missing")
    print(json.dumps(module.make_status_error is not placeholder))
"""


def test_interrupted_deferred_import_is_retried():
    assert run_script(INTERRUPTED_IMPORT) is True
