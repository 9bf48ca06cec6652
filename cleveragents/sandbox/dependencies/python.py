"""The virtualenv overlay: a nearly empty virtualenv that imports the source's packages and the worktree's code.

Installers treat the source's packages as external, so they install into the overlay and never remove those packages.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from cleveragents.core.errors import Error
from cleveragents.sandbox.backends.access import is_within
from cleveragents.sandbox.dependencies import directories, toolchains
from cleveragents.sandbox.dependencies.store import DependencySource

VIRTUALENV_NAMES = (".venv", "venv")
OVERLAY_PTH_FILE = "00-lent.pth"  # Sorts first, since other .pth files import from the directories that it adds.
ABSOLUTE_PATH = re.compile(r"(?m)(?:^|(?<=['\"]))/[^\n'\"]*")
PYTHON_SHEBANG = re.compile(rb"#!(/.*)/(python[\w.]*)( .*)?\n")
VERSION_FILE = re.compile(r"_*version\w*\.py|__about__\.py")
EXTENSION_MODULE = re.compile(r"\w+\.(cpython|pypy|abi3).*\.so")
MAX_SCRIPT_BYTES = 1 << 20
MAX_SHEBANG_LENGTH = 127

# Prints the interpreter's search path, and the directory that contains each package in argv.
IMPORT_PROBE = """
import importlib.util, json, os, sys
sys.path[:] = filter(None, sys.path)
roots = {}
for name in sys.argv[1:]:
    try:
        roots[name] = os.path.dirname(os.path.dirname(os.path.realpath(importlib.util.find_spec(name).origin)))
    except Exception:
        pass
print("\\n" + json.dumps([[os.path.realpath(path) for path in sys.path], roots]))
"""


def is_virtualenv(directory: Path) -> bool:
    return os.path.isfile(directory / "pyvenv.cfg")


def _list_site_packages(virtualenv: Path) -> list[Path]:
    return [path for path in virtualenv.glob("lib*/*/site-packages") if directories.is_real_path(path)]


def create_overlay(source: DependencySource, path: str, worktree: Path) -> None:
    virtualenv = worktree / path
    virtualenv.mkdir()
    for entry in source.path.iterdir():
        if entry.is_symlink():
            (virtualenv / entry.name).symlink_to(os.readlink(entry))
        elif entry.name == "pyvenv.cfg":
            directories.replace_file(virtualenv / entry.name, entry.read_bytes())
        elif entry.name in ("bin", "etc", "include", "share"):
            _link_files(entry, virtualenv / entry.name)
    _relocate_scripts(source, path, worktree)
    for source_site in _list_site_packages(source.path):
        target_site = virtualenv / source_site.relative_to(source.path)
        target_site.mkdir(parents=True)
        _relocate_import_hooks(source_site, target_site, source, worktree)
        inherited = directories.read_regular_file(source_site / OVERLAY_PTH_FILE)  # The source may be an overlay too.
        directories.replace_file(target_site / OVERLAY_PTH_FILE, bytes(source_site) + b"\n" + inherited)


def restore_virtualenv(source: DependencySource, path: str, worktree: Path) -> None:
    """Copy a virtualenv that was saved from a worktree to `path` in `worktree`."""
    directories.copy_paths([source.path], (worktree / path).parent)
    _relocate_scripts(source, path, worktree)
    for source_site in _list_site_packages(source.path):
        _relocate_import_hooks(source_site, worktree / path / source_site.relative_to(source.path), source, worktree)


def _link_files(source: Path, target: Path) -> None:
    """Symlink each file of `source` into `target`. Directories are created, so that installers write to `target`."""
    target.mkdir()
    for entry in os.scandir(source):
        if entry.is_dir(follow_symlinks=False):
            _link_files(Path(entry), target / entry.name)
        else:
            os.symlink(os.readlink(entry) if entry.is_symlink() else entry.path, target / entry.name)


def _relocate_scripts(source: DependencySource, path: str, worktree: Path) -> None:
    """Rewrite the virtualenv's path in its scripts, which would otherwise start the Python of `source`."""
    bin_directory, virtualenv = source.path / "bin", worktree / path
    if not (bin_directory.is_dir() and directories.is_real_path(bin_directory)):
        return
    old_paths = re.compile(b"|".join(re.escape(bytes(name)) + rb"\b" for name in (source.path, source.origin / path)))
    for entry in os.scandir(bin_directory):
        if not entry.is_file(follow_symlinks=False) or entry.stat().st_size > MAX_SCRIPT_BYTES:
            continue
        if b"\0" in (script := Path(entry).read_bytes()):
            continue
        new_shebang = b""
        shebang = PYTHON_SHEBANG.match(script)
        if shebang and (old_paths.match(shebang[1]) or is_virtualenv(Path(os.fsdecode(shebang[1])).parent)):
            new_shebang = _build_shebang(virtualenv / "bin" / os.fsdecode(shebang[2]), os.fsdecode(shebang[3] or b""))
            script = script[shebang.end() :]
        script = new_shebang + bytes(virtualenv).join(old_paths.split(script))
        directories.replace_file(virtualenv / "bin" / entry.name, script, entry.stat().st_mode & 0o777)


def _build_shebang(python: Path, options: str) -> bytes:
    line = f"#!{python}{options}\n"
    if " " in str(python) or len(line) > MAX_SHEBANG_LENGTH:  # The kernel cannot start these, but a shell can.
        line = f"#!/bin/sh\n'''exec' {shlex.quote(str(python))}{options} \"$0\" \"$@\"\n' '''\n"
    return os.fsencode(line)


def _read_import_hooks(site: Path) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each file in `site` through which an editable install may refer to its source."""
    for name in os.listdir(site):
        # Legacy namespace files work only next to their packages, which can be imported without them.
        is_path_file = name.endswith(".pth") and not name.endswith("-nspkg.pth") and name != OVERLAY_PTH_FILE
        if is_path_file or (name.endswith(".py") and (name.startswith("_") or "editable" in name)):
            text = os.fsdecode(directories.read_regular_file(site / name))
            if is_path_file or ABSOLUTE_PATH.search(text):
                yield name, text


def _relocate_import_hooks(source_site: Path, target_site: Path, source: DependencySource, worktree: Path) -> None:
    def relocate_match(match: re.Match[str]) -> str:
        real_path = os.path.realpath(match[0])
        if not is_within(real_path, source.origin) or is_within(real_path, source.path):
            return match[0]
        path = worktree / os.path.relpath(real_path, source.origin)
        if "__editable__." in path.name and not path.exists():
            raise _create_wrong_code_error(f"{source.path} has a strict editable install, which links to the checkout.")
        return str(path)

    for name, text in _read_import_hooks(source_site):
        if name.endswith(".pth"):
            lines = text.splitlines()
            text = "".join(f"{source_site / line if _is_path_line(line) else line}\n" for line in lines)
        directories.replace_file(target_site / name, os.fsencode(ABSOLUTE_PATH.sub(relocate_match, text)))
    if source_roots := list(_find_source_roots(source_site, source.origin, worktree)):
        statement = f"import sys; sys.path[:0] = {source_roots!r}\n"
        directories.replace_file(target_site / "00-own-code.pth", os.fsencode(statement))


def _is_path_line(line: str) -> bool:
    return bool(line.strip()) and not line.startswith(("#", "import ", "import\t"))


def _find_local_installs(site: Path) -> Iterator[tuple[Path, Path, bool]]:
    """Yield (dist-info directory, source directory, is editable) for each package installed from a directory."""
    for record in site.glob("*.dist-info/direct_url.json"):
        try:
            direct_url = json.loads(directories.read_regular_file(record))
            directory = Path(unquote(direct_url["url"].removeprefix("file://"))).resolve()
            yield record.parent, directory, bool(direct_url["dir_info"].get("editable"))
        except ValueError, KeyError, TypeError, AttributeError:
            continue


def _find_source_roots(site: Path, origin: Path, worktree: Path) -> Iterator[str]:
    """Yield the worktree's source directories that must shadow a copy left by a non-editable `pip install .`."""
    for record, directory, is_editable in _find_local_installs(site):
        if is_editable or not is_within(directory, origin):
            continue
        if not (project := worktree / directory.relative_to(origin)).is_dir():
            continue
        installed_files = os.fsdecode(directories.read_regular_file(record / "RECORD"))
        names = set(re.findall(r"(?m)^(\w+(?=/.*\.py,)|\w+\.py(?=,))", installed_files))
        roots = [project / name for name in ("src", "", "lib", "python")]
        if root := next((root for root in roots if any((root / name).exists() for name in names)), None):
            yield str(root)
        elif names:
            raise _create_wrong_code_error(f"{record} is a copy of the project's code, and its source was not found.")


def _create_wrong_code_error(cause: str) -> Error:
    hint = "Install the project with a plain `pip install -e`, in a virtualenv at .venv."
    return Error("wrong_code", f"Checks would not test the plan's code: {cause}", hint)


def find_required_paths(source: DependencySource, home: Path) -> Iterator[Path]:
    """Yield the paths that must be readable: the virtualenv, its Python, and external editable projects."""
    yield source.path
    yield from toolchains.find_installation_paths(source.path / "bin", home)
    for site in _list_site_packages(source.path):
        editable_projects = [directory for _, directory, editable in _find_local_installs(site) if editable]
        for name, text in _read_import_hooks(site):
            referenced_paths = [Path(path).resolve() for path in ABSOLUTE_PATH.findall(text)]
            for path in referenced_paths if name.endswith(".pth") or editable_projects else ():
                is_linked = name.endswith(".pth") or any(is_within(path, directory) for directory in editable_projects)
                if is_linked and not is_within(path, source.origin) and not is_within(home, path):
                    yield path


def get_install_fingerprint(directory: Path) -> set[object]:
    """Return a value that changes with an install or an uninstall, but not with a test run."""
    records = (record for site in _list_site_packages(directory) for record in site.glob("*-info"))
    return {"virtualenv", *((record.name, record.lstat().st_mtime_ns) for record in records)}


def _find_packages(tracked_paths: list[str]) -> set[str]:
    return {path.removesuffix("/__init__.py") for path in tracked_paths if path.endswith("/__init__.py")}


def find_build_artifacts(checkout: Path, tracked_paths: list[str]) -> tuple[list[str], list[str]]:
    """Return the version files and compiled modules that an editable install wrote into the checkout's packages."""
    version_files, compiled_modules = [], []
    for package in sorted(_find_packages(tracked_paths)):
        for name in os.listdir(checkout / package) if os.access(checkout / package / "__init__.py", os.R_OK) else ():
            path = f"{package}/{name}"
            if EXTENSION_MODULE.fullmatch(name):
                compiled_modules.append(path)
            elif VERSION_FILE.fullmatch(name):
                header = directories.read_regular_file(checkout / path)[:500]
                if b"generated" in header.lower():
                    version_files.append(path)
    return version_files, compiled_modules


def build_probe_command(interpreter: str, tracked_paths: list[str]) -> str:
    packages = _find_packages(tracked_paths)
    names = {os.path.basename(path) for path in packages if os.path.dirname(path) not in packages}
    return shlex.join([interpreter, "-c", IMPORT_PROBE, *sorted(filter(str.isidentifier, names))[:500]])


def find_checkout_imports(probe_output: str, checkout: Path, worktree: Path) -> tuple[list[str], list[str]]:
    """Return the worktree's equivalents of the checkout directories that Python imports from, and their packages."""
    try:
        search_path, packages = json.loads(probe_output.splitlines()[-1])
    except ValueError, IndexError:
        return [], []  # Without a working Python, nothing can import from the checkout.

    def map_to_worktree(path: str) -> Path | None:
        if not is_within(path, checkout) or is_within(path, worktree) or "site-packages" in path:
            return None
        mapped = worktree / os.path.relpath(path, checkout)
        return mapped if mapped.exists() else None

    worktree_paths = dict.fromkeys(filter(None, map(map_to_worktree, (*search_path, *packages.values()))))
    return [str(path) for path in worktree_paths], [name for name, path in packages.items() if map_to_worktree(path)]


def create_checkout_import_error(package_names: list[str]) -> Error:
    return _create_wrong_code_error(f"Python imports {', '.join(package_names)} from your checkout.")
