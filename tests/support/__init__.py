import os
import re
import shutil
import subprocess

import pytest


def skip_unavailable(reason):
    """Skip the test with `reason`. In CI, which must run every test, fail it instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_programs(*programs):
    for program in programs:
        if not shutil.which(program):
            skip_unavailable(f"{program} is not installed")


def require_git_version(monkeypatch, minimum_version):
    """Put the git that TEST_CURRENT_GIT names first on the PATH, and require `minimum_version` of the git there."""
    if program := os.environ.get("TEST_CURRENT_GIT"):
        monkeypatch.setenv("PATH", f"{os.path.dirname(program)}:{os.environ['PATH']}")
    version = re.findall(r"\d+", subprocess.check_output(["git", "version"], text=True))
    if tuple(map(int, version[:2])) < minimum_version:
        skip_unavailable(f"git {'.'.join(map(str, minimum_version))} is required; name one in TEST_CURRENT_GIT")
