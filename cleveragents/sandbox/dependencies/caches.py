"""Build caches that are separate from the user's, and offline access to the user's downloaded packages."""

import os
import re
import shutil
from pathlib import Path

from cleveragents.core import files
from cleveragents.sandbox.backends.access import is_within
from cleveragents.sandbox.dependencies import directories, mirror, settings
from cleveragents.sandbox.dependencies.prebuild import CARGO_BUILD_DIRECTORY, GO_BUILD_DIRECTORY
from cleveragents.sandbox.layout import SandboxLayout

# Cargo never rewrites a crate or a git object, so those are linked. It does rewrite its index and its git refs.
CARGO_DOWNLOADS = ("registry/cache", "registry/index", "git/db")
IMMUTABLE_PATH = re.compile(r".*/([^/]*\.(crate|pack|idx)|[0-9a-f]{38})")
# In the directories of Cargo and Go, only packages count as downloads. Configuration, unpacked sources, cached
# checksums and build results do not.
FILTERED_PATH = re.compile(rf"(?is)(cargo|go-modules|{CARGO_BUILD_DIRECTORY}|{GO_BUILD_DIRECTORY})(/.*)?")
PACKAGE_PATH = re.compile(
    rf"(?s)cargo/(registry/|git/|({'|'.join(CARGO_DOWNLOADS)}|bin)/.*)?"
    r"|go-modules/(cache/(download/.*(?<!(?i:\.ziphash)))?)?"
)
PNPM_SETTINGS = {
    "package-import-method": "clone-or-copy",  # An edit to a hard link would change the store.
    "verify-deps-before-run": "false",
    "confirm-modules-purge": "false",
}
# pnpm before 11 reads only npm's variables, and npm warns about unknown ones.
PNPM_CONFIG = "".join(f"\n{name}={value}" for name, value in PNPM_SETTINGS.items())
PNPM_CONFIG += "\nstore-dir=${pnpm_config_store_dir}"


def get_variables(layout: SandboxLayout, home: Path, home_files: dict[str, str]) -> dict[str, str]:
    """Return the cache settings that are the same for every command."""
    go_config = "".join(text for name, text in home_files.items() if name.endswith("go/env"))
    go_variables = dict(re.findall(r"(?m)^(\w+)=(.*)$", go_config)) | settings.build_base_environment()
    variables = {
        "XDG_CONFIG_HOME": str(layout.home / ".config"),
        "UV_LINK_MODE": "copy",
        "GOFLAGS": f"-modcacherw {go_variables.get('GOFLAGS', '')}".strip(),
        **{f"pnpm_config_{name.replace('-', '_')}": value for name, value in PNPM_SETTINGS.items()},
    }
    if os.path.isdir(modules := _get_go_download_directory(home)):  # A module cache has the layout of a proxy.
        variables["GOPROXY"] = f"{modules.as_uri()},{go_variables.get('GOPROXY') or _read_default_go_proxy()}"
    if "COREPACK_HOME" not in os.environ and os.path.isdir(home / ".cache/node/corepack"):
        variables["COREPACK_HOME"] = str(home / ".cache/node/corepack")
    return variables


def get_directory_variables(download_directory: Path, build_directory: Path, home: Path) -> dict[str, str]:
    """Return the variables that put each tool's caches in these directories."""
    paths = {
        "XDG_CACHE_HOME": download_directory,
        "PIP_CACHE_DIR": download_directory / "pip",
        "UV_CACHE_DIR": download_directory / "uv",
        "npm_config_cache": download_directory / "npm",
        "pnpm_config_store_dir": download_directory / "pnpm-store",
        "YARN_CACHE_FOLDER": download_directory / "yarn",
        "GOMODCACHE": download_directory / "go-modules",
        "CARGO_HOME": download_directory / "cargo",
        "GOCACHE": build_directory / GO_BUILD_DIRECTORY,
        # Cargo detects changes by mtime, so two workspaces must never share this. Final artifacts still go to the
        # worktree's target/, which a clean removes.
        "CARGO_BUILD_BUILD_DIR": build_directory / CARGO_BUILD_DIRECTORY / "{workspace-path-hash}",
    }
    if not os.path.isdir(home / ".local/share/uv/python"):
        paths["UV_PYTHON_INSTALL_DIR"] = download_directory / "uv-python"
    return {name: str(path) for name, path in paths.items()}


def is_download(path: str) -> bool:
    """Return whether checks may use `path`, which is relative to a network command's download directory."""
    return not FILTERED_PATH.fullmatch(path) or bool(PACKAGE_PATH.fullmatch(path))


def list_user_download_paths(home: Path) -> list[Path]:
    """Return the user's download caches and token-free Cargo config files, which commands may read."""
    cargo = _get_cargo_home(home)
    config_paths = (cargo / "config.toml", cargo / "config")
    configs = [path for path in config_paths if "token" not in settings.read_text_or_empty(path)]
    corepack = Path(os.environ.get("COREPACK_HOME") or home / ".cache/node/corepack")
    return [_get_go_download_directory(home), corepack, *(cargo / name for name in CARGO_DOWNLOADS), *configs]


def _get_go_download_directory(home: Path) -> Path:
    gopath = Path(os.environ.get("GOPATH", "").partition(":")[0] or home / "go")
    return Path(os.environ.get("GOMODCACHE") or gopath / "pkg/mod").absolute() / "cache/download"


def _read_default_go_proxy() -> str:
    root = Path(os.environ.get("GOROOT") or Path(shutil.which("go") or "/").resolve().parent.parent)
    default = re.search(r"(?m)^GOPROXY=(.+)$", settings.read_text_or_empty(root / "go.env"))
    return default[1] if default else "direct"


def _get_cargo_home(home: Path) -> Path:
    return Path(os.environ.get("CARGO_HOME") or home / ".cargo").absolute()


def list_cargo_files(layout: SandboxLayout, home: Path) -> mirror.SourceFiles:
    """List the user's Cargo downloads and settings. Cargo has one home and writes to it, so commands need a copy."""
    cargo = _get_cargo_home(home)
    config = settings.read_text_or_empty(cargo / "config.toml") or settings.read_text_or_empty(cargo / "config")
    # Cargo also reads the .cargo of each directory above the worktree, and would apply its lists twice.
    is_inherited = cargo.name == ".cargo" and is_within(layout.worktree, cargo.parent) and "token" not in config
    content = b"" if is_inherited else os.fsencode(settings.strip_secrets(config))
    config_path = layout.slot / "cargo-config.toml"
    if not config_path.exists() or directories.read_regular_file(config_path) != content:
        files.write_atomically(config_path, content)

    directory = mirror.SourceFile(str(layout.slot), layout.slot.stat())
    sources = dict.fromkeys(("cargo", "cargo/registry", "cargo/git"), directory)
    sources["cargo/config.toml"] = mirror.SourceFile(str(config_path), config_path.stat())
    for name in CARGO_DOWNLOADS:
        sources[f"cargo/{name}"] = directory
        for path, source in mirror.list_files(cargo / name, prefix=f"cargo/{name}/").items():
            sources[path] = source._replace(is_linked=bool(IMMUTABLE_PATH.fullmatch(path)))
    return sources
