"""The environment and home directory of commands: the user's tool settings, without secrets."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from cleveragents.sandbox.dependencies import toolchains

ALLOWED_VARIABLE = re.compile(
    r"LANG|LANGUAGE|LC_\w+|TZ|USER|LOGNAME|CI|CC|CXX|(C|CXX|CPP|LD)FLAGS|DEVELOPER_DIR|MACOSX_DEPLOYMENT_TARGET"
    r"|(PYENV|RBENV|NODENV|ASDF_\w+)_VERSION|NODE_OPTIONS|RUSTFLAGS|RUST_BACKTRACE|RUSTUP_\w+|COREPACK_\w+"
    r"|GO(FLAGS|PROXY|PRIVATE|NOPROXY|SUMDB|NOSUMDB|TOOLCHAIN)|CGO_\w+|CARGO_(HTTP|NET|REGISTRIES)_\w+"
    r"|PIP_(\w*INDEX\w*|FIND_LINKS|CONSTRAINT|TRUSTED_HOST|\w*TIMEOUT|RETRIES|PROXY)"
    r"|UV_(\w*INDEX\w*|FIND_LINKS|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|HTTP_TIMEOUT|OFFLINE)"
    r"|(?i:(npm_config|yarn(_npm)?)_(registry\w*|\w*proxy|strict_ssl)|(https?|all|no)_proxy)"
)
CERTIFICATE_SETTING = re.compile(r"(?i)(\w*_)?(ca_?(bundle|certs|file|info)|cert_(file|dir))|(pip_)?cert")
PACKAGE_PATH_SETTING = re.compile(r"(?i)(pip_|uv_)?(find[-_]links|constraint)")
SECRET_NAME = re.compile(r"(?i)token|secret|passw|credential|auth|key(?!s)|username|client.cert|\botp\b")
URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")

FIXED_VARIABLES = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "false"),
    "TERM": "dumb",
    "NO_COLOR": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    # Python reuses a .pyc if the source's size and mtime (in seconds) match. Dependencies' .pyc files are still read.
    "PYTHONDONTWRITEBYTECODE": "1",
    "UV_COMPILE_BYTECODE": "1",
    "PYTHONUNBUFFERED": "1",  # So that the output is complete after a timeout.
    "PIP_REQUIRE_VIRTUALENV": "1",  # An install anywhere else would be lost, or would change the user's Python.
    "PIP_NO_INPUT": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "npm_config_update_notifier": "false",
}
CONFIG_FILES = (
    *(".npmrc", ".yarnrc", ".yarnrc.yml", ".config/pnpm/rc", ".tool-versions", ".config/mise/config.toml"),
    *(".pip/pip.conf", ".config/pip/pip.conf", "Library/Application Support/pip/pip.conf", ".config/uv/uv.toml"),
    *(".config/go/env", "Library/Application Support/go/env"),
)

# Tools search each ancestor of a project for these, and crash on one that exists but is unreadable.
ANCESTOR_CONFIG_FILES = (
    *("pyproject.toml", "setup.cfg", "tox.ini", "pytest.ini", "ruff.toml", ".python-version", ".tool-versions"),
    *("package.json", "tsconfig.json", "Cargo.toml", "rust-toolchain.toml", "go.work", ".editorconfig"),
)


def build_base_environment() -> dict[str, str]:
    """Return the allowlisted variables, without URL credentials. A denylist of secrets would never be complete."""
    variables = {}
    for name, value in os.environ.items():
        is_allowed = ALLOWED_VARIABLE.fullmatch(name) or CERTIFICATE_SETTING.fullmatch(name)
        if (is_allowed or name in toolchains.ROOT_VARIABLES) and not SECRET_NAME.search(name):
            variables[name] = URL_CREDENTIALS.sub("", value)
    return variables | FIXED_VARIABLES


def strip_secrets(config: str) -> str:
    """Return `config` without comments, URL credentials, and secret `key = value` entries (even multiline ones)."""
    safe_lines = []
    terminator = ""
    for line in config.splitlines(keepends=True):
        keys = re.findall(r"([\w-]+)[\"']?\s*(?:=|:\s|\s\")", line)
        if terminator:
            terminator = "" if terminator in line else terminator
        elif any(SECRET_NAME.search(key) for key in keys):
            if line.count("[") > line.count("]"):
                terminator = "]"
            elif line.count('"""') == 1:
                terminator = '"""'
        elif not line.lstrip().startswith(("#", ";")):
            safe_lines.append(URL_CREDENTIALS.sub("", line))
    return "".join(safe_lines)


def read_config_files(home: Path) -> dict[str, str]:
    """Return the content of each config file of the sandbox's home directory, by relative path."""
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    files = {}
    for name in CONFIG_FILES:
        path = config_home / name.removeprefix(".config/") if name.startswith(".config/") else home / name
        if text := read_text_or_empty(path):
            files[name] = strip_secrets(text)
    # Test suites that make commits in their own temporary repos need an identity.
    git_config = read_text_or_empty(config_home / "git/config") + read_text_or_empty(home / ".gitconfig")
    sections = re.findall(r"(?ims)^\s*\[user\](.*?)(?=^\s*\[|\Z)", git_config)
    identity = re.findall(r"(?im)^\s*((?:name|email)\s*=.*)$", "\n".join(sections))
    return files | {".gitconfig": "\n".join(["[user]", *identity, ""])}


def find_referenced_paths(environment: dict[str, str], files: dict[str, str]) -> Iterator[Path]:
    """Yield the CA bundles and local package directories that `environment` and `files` refer to."""
    file_settings = re.findall(r"(?m)^\s*([\w-]+)\s*=\s*\"?([^\"\n]+)", "\n".join(files.values()))
    for name, value in [*environment.items(), *file_settings]:
        if CERTIFICATE_SETTING.fullmatch(name):
            yield from (Path(part) for part in value.split(":") if os.path.isabs(part))
        elif PACKAGE_PATH_SETTING.fullmatch(name):
            yield from (Path(part) for part in value.replace("file://", "").split() if os.path.isabs(part))


def create_home(sandbox_home: Path, home: Path, files: dict[str, str]) -> None:
    """Create `sandbox_home` with `files`, and with symlinks to the toolchains, which expect to be below HOME."""
    sandbox_home.mkdir(parents=True)
    for name in toolchains.HOME_TOOLCHAIN_PATHS:
        if os.path.exists(home / name):
            (sandbox_home / name).parent.mkdir(parents=True, exist_ok=True)
            (sandbox_home / name).symlink_to(home / name)
    for name, text in files.items():
        (sandbox_home / name).parent.mkdir(parents=True, exist_ok=True)
        (sandbox_home / name).write_text(text, errors="surrogateescape")


def read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
