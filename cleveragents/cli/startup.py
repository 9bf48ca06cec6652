"""Startup for commands that run a plan. The imports run concurrently with git's checkout."""

import os
import platform
import threading
from importlib import import_module

import click

from cleveragents.cli import base
from cleveragents.cli.options import RunFlags
from cleveragents.core.imports import optimize_imports
lazy from cleveragents.git.repo import Repo
lazy from cleveragents.sandbox.worktree import prefetch_checkout

PLAN_RUNNER_MODULE = "cleveragents.cli.plan_runner"
NO_PREFETCH_OPTIONS = ("base", "dirty", "detach", "queue", "attempts")


def prepare_to_run(options: RunFlags, should_prefetch: bool = True) -> Repo:
    """Open the repo, and start the checkout of HEAD if one plan will run there in this process."""
    with optimize_imports():
        _import_pygit2()
        repo = base.open_repo()
        if should_prefetch and not any(map(options.get, NO_PREFETCH_OPTIONS)) and (head := repo.resolve_commit("HEAD")):
            click.get_current_context().with_resource(prefetch_checkout(repo, head))
            threading.Thread(target=platform.platform, daemon=True).start()  # the SDKs call it, and it runs `uname`
        import_module(PLAN_RUNNER_MODULE)
    return repo


def import_plan_runner() -> None:
    with optimize_imports():
        _import_pygit2()
        import_module(PLAN_RUNNER_MODULE)


def _import_pygit2() -> None:
    """Import pygit2 without the system certificates, which it would parse. Only the git executable uses the network."""
    overrides = {"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": "/"}
    original = {name: os.environ[name] for name in overrides if name in os.environ}
    os.environ.update(overrides)
    try:
        import_module("pygit2")
    finally:
        for name in overrides:
            del os.environ[name]
        os.environ.update(original)
