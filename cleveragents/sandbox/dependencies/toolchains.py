"""The toolchain paths outside the system directories that builds need to read."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from cleveragents.sandbox.backends.access import is_within

# Relative to the home directory. Each contains programs or packages, and none contains its tool's credentials.
HOME_TOOLCHAIN_PATHS = (
    *(".pyenv", ".local/lib", ".local/pipx/venvs", ".local/share/pipx/venvs", "Library/Python"),
    *(".local/share/uv/python", ".local/share/uv/tools", ".nvm", ".volta", ".nodenv", ".local/share/fnm"),
    *(".rustup", ".asdf", ".local/share/mise", ".rbenv", ".sdkman/candidates", ".m2/repository", "sdk"),
    *(".ghcup", ".opam", ".elan", ".nix-profile"),
)
# Variables whose value is a toolchain directory, or a list of them.
ROOT_VARIABLES = (
    *("PYENV_ROOT", "NVM_DIR", "VOLTA_HOME", "FNM_DIR", "RUSTUP_HOME", "GOROOT", "JAVA_HOME", "CONDA_PREFIX"),
    *("ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR", "RBENV_ROOT", "GEM_HOME", "GEM_PATH", "DOTNET_ROOT", "SDKROOT"),
    *("UV_PYTHON_INSTALL_DIR", "PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH", "PKG_CONFIG_PATH"),
)
SYSTEM_BIN_DIRECTORIES = ("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/nix/store")
MAX_SYMLINK_DEPTH = 8


def find_toolchain_paths(home: Path) -> Iterator[Path]:
    yield from (home / name for name in HOME_TOOLCHAIN_PATHS)
    for name in ROOT_VARIABLES:
        yield from (path for path in parse_path_variable(name) if not is_within(home, path))
    for directory in dict.fromkeys(parse_path_variable("PATH")):
        if is_within(home, directory) or any(is_within(directory, system) for system in SYSTEM_BIN_DIRECTORIES):
            continue
        if os.access(directory, os.R_OK) and directory.is_dir():
            yield from find_installation_paths(directory, home)
            for entry in os.scandir(directory):
                if entry.is_symlink() and "/" in os.readlink(entry):
                    yield from _find_symlink_targets(Path(entry), home)
                    target_directory = Path(os.path.realpath(entry)).parent
                    if os.path.isfile(target_directory.parent / "pyvenv.cfg"):  # A tool that pipx or uv installed.
                        yield from find_installation_paths(target_directory, home)


def parse_path_variable(variable: str) -> list[Path]:
    return [Path(os.path.normpath(part)) for part in os.environ.get(variable, "").split(":") if os.path.isabs(part)]


def find_installation_paths(bin_directory: Path, home: Path) -> Iterator[Path]:
    """Yield `bin_directory`, its toolchain's prefix and, for a virtualenv, the base Python installation."""
    yield from _find_prefix_paths(bin_directory, home)
    if os.path.isfile(config_path := bin_directory.parent / "pyvenv.cfg"):
        yield from _find_symlink_targets(bin_directory / "python", home)
        if match := re.search(r"(?m)^home *= *(/.*)$", config_path.read_text(errors="replace")):
            yield from _find_prefix_paths(Path(match[1]), home)


def _find_symlink_targets(path: Path, home: Path) -> Iterator[Path]:
    """Yield each target in the symlink chain at `path`, or the installation that contains the target."""
    for _ in range(MAX_SYMLINK_DEPTH):
        if not os.path.islink(path):
            return
        path = Path(os.path.normpath(path.parent.resolve() / os.readlink(path)))
        if "node_modules" in path.parts:
            yield Path(*path.parts[: path.parts.index("node_modules") + 1])
        elif path.parent.name == "bin":
            yield from _find_prefix_paths(path.parent, home)
        else:
            yield path


def _find_prefix_paths(bin_directory: Path, home: Path) -> Iterator[Path]:
    """Yield `bin_directory`, and its parent if that belongs to one toolchain and is not a project or shared."""
    if is_within(home, bin_directory):
        return
    yield bin_directory
    prefix = bin_directory.parent
    if is_within(home, prefix) or prefix == home / ".local":
        return
    has_libraries = any(os.path.isdir(prefix / name) for name in ("lib", "libexec", "pkg/tool"))
    is_project = os.path.exists(prefix / ".git") and not os.path.exists(prefix / "Cellar")  # Homebrew is a clone.
    is_install_prefix = bin_directory.name == "bin" and has_libraries and not is_project
    if bin_directory.name == "shims" or prefix.name == "node_modules" or is_install_prefix:
        yield prefix
