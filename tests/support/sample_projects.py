"""Small real projects in git repos, each with its dependencies installed and a test suite that passes.

In each, the file at `*_SOURCE_PATH` contains the number 42, and the suite fails if that number changes.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cleveragents.sandbox.runner import probe_backend
from support import require_programs, skip_unavailable

CONFINING_BACKENDS = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
PYTHON_SOURCE_PATH = "src/sample/__init__.py"
NODE_SOURCE_PATH = "packages/core/index.js"
CARGO_SOURCE_PATH = "src/main.rs"

_probe_backend = functools.cache(probe_backend)


def require_backend(backend):
    if reason := _probe_backend(backend):
        skip_unavailable(reason)
    return backend


def run_program(directory, *argv, env=None):
    process = subprocess.run(argv, cwd=directory, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert process.returncode == 0, f"{argv}:\n{process.stdout}{process.stderr}"
    return process.stdout


def download_packages(cwd, *argv, env):
    """Run a command that needs a package registry. If it fails, skip the test, or fail it in CI."""
    process = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if process.returncode:
        skip_unavailable(f"needs a package registry; {argv} failed:\n{(process.stdout + process.stderr)[-1000:]}")


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
    return directory


def commit_files(directory, files=None):
    """Write `files` and commit all of `directory`, initializing a repo if there is none."""
    write_files(directory, files or {})
    run_program(directory, "git", "init", "-q", "--initial-branch=main")
    run_program(directory, "git", "add", "-A")
    run_program(
        directory, "git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "-qm", "Start"
    )
    return directory


def snapshot_directory(directory):
    """Return the modification time and size of each path below `directory`."""
    paths = (
        Path(parent, name) for parent, subdirectories, files in os.walk(directory) for name in subdirectories + files
    )
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in paths}


def download_wheels(directory, environment, requirements=("pip", "pytest", "setuptools>=70.1")):
    """Download `requirements` to `directory`. `environment` must give access to a package index."""
    download_packages(None, sys.executable, "-m", "pip", "download", "-qd", directory, *requirements, env=environment)
    return directory


def use_current_python(monkeypatch):
    """Put the interpreter that runs the tests first on PATH."""
    monkeypatch.setenv("PATH", f"{os.path.dirname(os.path.realpath(sys.executable))}:{os.environ['PATH']}")


@contextmanager
def serve_python_index(directory, monkeypatch):
    """Serve a package index that contains the package `extra`, configure pip and uv to use it, and yield its URL."""
    build_wheel(directory / "extra", "extra", "VALUE = 7\n")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{os.path.dirname(find_uv())}")
    with serve_directory(directory) as url:
        monkeypatch.setenv("PIP_INDEX_URL", url)
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)
        yield url


def find_uv():
    """Return the path of `uv`, preferring the scripts directory of the current interpreter."""
    return shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv") or skip_unavailable("needs uv")


def create_python_project(directory, wheels, *, install="pth", virtualenv=None):
    """Create a project tested by `pytest -q`. `install` is the install mode: "pth", "finder", "strict" or "copy"."""
    layout = 'packages = ["sample"]\npackage-dir = { sample = "src/sample" }' if install == "finder" else ""
    files = {
        ".gitignore": ".venv/\n*.egg-info/\nbuild/\n.pytest_cache/\n",
        "pyproject.toml": (
            '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n\n'
            '[project]\nname = "sample"\nversion = "1.0"\nrequires-python = ">=3.11"\ndependencies = []\n\n'
            f'[project.scripts]\nsample = "sample:main"\n\n[tool.setuptools]\n{layout}\n'
        ),
        PYTHON_SOURCE_PATH: "ANSWER = 42\n\n\ndef main():\n    print(ANSWER)\n",
        "tests/test_sample.py": "import sample\n\n\ndef test_answer():\n    assert sample.ANSWER == 42\n",
    }
    if install == "finder":  # Setuptools needs a finder only when directory and package names differ.
        files["pyproject.toml"] = files["pyproject.toml"].replace('["sample"]', '["sample", "other"]')
        files["pyproject.toml"] = files["pyproject.toml"].replace('"src/sample" }', '"src/sample", other = "extra" }')
        files["extra/__init__.py"] = ""
    commit_files(directory, files)
    project = {"copy": ["."], "strict": ["-e", ".", "-C", "editable_mode=strict"]}.get(install, ["-e", "."])
    create_virtualenv(directory, virtualenv or directory / ".venv", wheels, "pip", "pytest", *project)
    return directory


def create_virtualenv(cwd, path, wheels, *packages):
    run_program(cwd, sys.executable, "-m", "venv", "--without-pip", path)
    offline_flags = ["--no-config", "--no-cache", "--no-index", "--find-links", wheels]
    run_program(cwd, find_uv(), "pip", "install", "-q", *offline_flags, "--python", path / "bin/python", *packages)
    return path


def build_wheel(directory, name, source):
    """Build a wheel in `directory` of one module `name` with the given `source`, and return its path."""
    directory.mkdir(parents=True, exist_ok=True)
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(path := directory / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        for member, content in files.items():
            archive.writestr(member, content)
    return path


def build_tarball(path, root_name, files):
    """Archive `files` under `root_name`: "package" for an npm package, or "<name>-<version>" for a crate."""
    source_directory = write_files(path.with_suffix(".source"), files)
    with tarfile.open(path, "w:gz") as archive:
        archive.add(source_directory, root_name)
    return path


def build_npm_package(directory, name, source):
    manifest = {"name": name, "version": "1.0.0"}
    return build_tarball(directory / f"{name}.tgz", "package", {"package.json": manifest, "index.js": source})


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serve_directory(directory):
    """Serve `directory` over HTTP on loopback, and yield the URL."""
    directory.mkdir(parents=True, exist_ok=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_QuietHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def create_node_workspace(directory, environment, manager="npm"):
    """Create a workspace of two packages, tested with vitest by `npm test` or `pnpm test`."""
    require_programs("node", manager)
    root = {"name": "root", "private": True, "scripts": {"test": "cd packages/app && vitest run"}}
    app = {"name": "app", "version": "1.0.0", "type": "module", "devDependencies": {"vitest": "^5.1.2"}}
    files = {
        ".gitignore": "node_modules/\n",
        "packages/core/package.json": {"name": "@sample/core", "version": "1.0.0", "type": "module"},
        NODE_SOURCE_PATH: "export const answer = 42;\n",
        "packages/app/vitest.config.js": "export default {};\n",
        "packages/app/app.test.js": (
            'import { expect, test } from "vitest";\nimport { answer } from "@sample/core/index.js";\n\n'
            'test("answer", () => expect(answer).toBe(42));\n'
        ),
    }
    if manager == "pnpm":
        root["scripts"] = {"test": "pnpm --recursive run test"}
        app |= {"dependencies": {"@sample/core": "workspace:*"}, "scripts": {"test": "vitest run"}}
        files["pnpm-workspace.yaml"] = "packages:\n  - packages/*\n"
    else:
        root["workspaces"] = ["packages/*"]
        app["dependencies"] = {"@sample/core": "*"}
    write_files(directory, files | {"package.json": root, "packages/app/package.json": app})
    quiet_flags = ["--no-audit", "--no-fund"] if manager == "npm" else []
    download_packages(
        directory, manager, "install", "--ignore-scripts", "--prefer-offline", *quiet_flags, env=environment
    )
    return commit_files(directory)


def create_cargo_project(directory, dependencies=""):
    """Create a crate tested by `cargo test`. With an isolated HOME, set RUSTUP_HOME to `get_rustup_home(...)`."""
    require_programs("cargo")
    manifest = f'[package]\nname = "sample"\nversion = "1.0.0"\nedition = "2021"\n\n[dependencies]\n{dependencies}'
    source = (
        'const ANSWER: u32 = 42;\n\nfn main() {\n    println!("{ANSWER}");\n}\n\n'
        "#[test]\nfn answer() {\n    assert_eq!(ANSWER, 6 * 7);\n}\n"
    )
    return commit_files(directory, {".gitignore": "target/\n", "Cargo.toml": manifest, CARGO_SOURCE_PATH: source})


def get_rustup_home(environment):
    return environment.get("RUSTUP_HOME") or f"{environment['HOME']}/.rustup"
