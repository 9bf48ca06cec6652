"""Regenerate `data/` by running commit 5edf89e against that commit's scripted model server.

Usage: .venv/bin/python tests/released/generate.py CHECKOUT

CHECKOUT is a checkout of that commit, with the `.venv` that its `make demo` creates.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from snapshot import GENERATION_ROOT, save_snapshot

RELEASED_COMMIT = "5edf89e"
GIT_CONFIG = "[user]\nname = Test User\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout.resolve()
    if GENERATION_ROOT.exists():
        parser.error(f"{GENERATION_ROOT} exists; remove it first")
    GENERATION_ROOT.mkdir()
    try:
        generate_fixture(checkout)
    finally:
        shutil.rmtree(GENERATION_ROOT)


def generate_fixture(checkout):
    source, home = GENERATION_ROOT / "source", GENERATION_ROOT / "home"
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT], cwd=checkout)
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        members.extractall(source, filter="data")
    home.mkdir()
    (home / ".gitconfig").write_text(GIT_CONFIG)
    search_path = f"{os.path.dirname(shutil.which('git'))}:{os.defpath}"
    os.environ.clear()
    os.environ.update(HOME=str(home), PATH=search_path, LANG="C.UTF-8", GIT_CONFIG_NOSYSTEM="1", PYTHONPATH=str(source))

    sys.path.insert(0, str(source / "tests"))
    from scenarios import create_scenarios
    from support import product

    product.PROGRAM[0] = str(checkout / ".venv/bin/python")
    save_snapshot(GENERATION_ROOT, create_scenarios(GENERATION_ROOT, source / ".cleveragents.example"))


if __name__ == "__main__":
    main()
