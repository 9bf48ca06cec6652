"""Tokens in the system-wide settings of package managers, which commands can read."""

from contextlib import suppress
from pathlib import Path

from cleveragents.core import redaction

SYSTEM_CONFIG_FILES = (
    *("/etc/environment", "/etc/gitconfig", "/etc/pip.conf", "/etc/xdg/pip/pip.conf", "/etc/uv/uv.toml"),
    *("/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc", "/opt/homebrew/etc/npmrc", "/etc/maven/settings.xml"),
)


def register_system_secrets(paths: tuple[str, ...] = SYSTEM_CONFIG_FILES) -> None:
    """Register the secrets in the files at `paths`, so that they are redacted from output sent to the model."""
    for path in paths:
        with suppress(OSError):
            redaction.register_file_secrets(path, Path(path).read_bytes())
