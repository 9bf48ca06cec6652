"""`init`: creating the repo's config file, with its detected test commands."""

import json
import re
import shlex
from pathlib import Path
from string import Template

import tomlkit

from cleveragents.core import config, files
from cleveragents.core.errors import EXIT_USAGE, Error

ROOT_TEST_GLOBS = ("test*.py", "test*/test*.py", "test*/*_test.py", "test*/*/test*.py")
PYTHON_TEST_GLOBS = (*ROOT_TEST_GLOBS, "*/tests/test*.py", "src/*/tests/test*.py")
PYTHON_CONFIG_FILES = ("pyproject.toml", "setup.cfg", "setup.py", "tox.ini", "requirements.txt", "requirements-dev.txt")


def detect_test_commands(root: Path) -> list[str]:
    """Return a Makefile's `test` or `check` target, which covers the whole repo, or else one command per language."""

    def read_files(*names: str) -> str:
        return "\n".join((root / name).read_text("utf-8-sig", "replace") for name in names if (root / name).is_file())

    for target in ("test", "check"):
        if re.search(rf"^{target}\s*:(?!=)", read_files("Makefile", "makefile", "GNUmakefile"), re.MULTILINE):
            return [f"make {target}"]
    commands = []
    python_config = read_files(*PYTHON_CONFIG_FILES)
    test_paths = [path for pattern in PYTHON_TEST_GLOBS for path in sorted(root.glob(pattern))]
    uses_pytest = "pytest" in python_config or any((root / name).exists() for name in ("pytest.ini", "conftest.py"))
    if test_paths and not uses_pytest and all("unittest" in read_files(str(path)) for path in test_paths[:20]):
        directory = test_paths[0].parent
        is_package = directory == root or (directory / "__init__.py").exists()
        discover_arguments = "" if is_package else f" discover -s {shlex.quote(str(directory.relative_to(root)))}"
        commands.append(f"python3 -m unittest{discover_arguments}")
    elif test_paths or uses_pytest:
        commands.append("python3 -m pytest -q")  # unlike `pytest`, this can import a project that is not installed
    try:
        script = json.loads(read_files("package.json") or "{}")["scripts"]["test"]
    except ValueError, KeyError, TypeError:
        script = ""
    if script and "no test specified" not in str(script):
        locks = {"pnpm-lock.yaml": "pnpm test", "yarn.lock": "yarn test", "bun.lock": "bun run test"}
        commands.append(next((command for lock, command in locks.items() if (root / lock).exists()), "npm test"))
    manifests = {"Cargo.toml": "cargo test", "go.mod": "go test ./..."}
    return commands + [command for name, command in manifests.items() if (root / name).exists()]


def initialize_config(root: Path) -> tuple[Path, list[str], bool]:
    """Create the repo's config file unless it exists. Return its path, its checks, and whether it was created."""
    path = root / config.REPO_CONFIG_PATH
    if path.exists():
        return path, config.read_config_file(path).get("plan.checks", []), False
    if path.resolve() != path:
        raise Error("bad_config", f"{path} is reached through a link.", "Make it an ordinary directory.", EXIT_USAGE)
    commands = detect_test_commands(root)
    line = f"checks = {tomlkit.item(commands).as_string()}" if commands else '# checks = ["make test"]'
    template = Template((files.TEMPLATES_DIR / "init.toml").read_text())
    files.write_atomically(path, template.substitute(checks=line).encode())
    return path, commands, True
