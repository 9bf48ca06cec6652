"""Installing the CleverAgents script as a repo's git hooks. An existing hook is chained, never replaced."""

import itertools
import os
import re
import sys
from pathlib import Path
from typing import Any, get_args

from cleveragents.core import files
from cleveragents.core.constants import HookEvent
from cleveragents.core.errors import Error
from cleveragents.git.repo import Repo
from cleveragents.plans.local import notices
from cleveragents.services.merge.hook_sources import get_hooks_directory
from cleveragents.services.triggers.hook_script import SHEBANG, HookScript, has_managed_section, read_script

HOOK_EVENTS = get_args(HookEvent)
SHELL_SHEBANG_PATTERN = rb"#!.*[/ ](?:ba|da)?sh(?: .*)?\n"


def install_hooks(repo: Repo) -> None:
    directory = get_hooks_directory(repo)
    if directory.exists() and not directory.is_dir():
        message = f"core.hooksPath is {directory}, so git runs no hooks."
        raise Error("no_hooks", message, "Unset it, or set it to a directory.")
    for event in HOOK_EVENTS:
        # If the pre-commit framework has replaced the script, it runs the script as EVENT.legacy.
        path = next(filter(has_managed_section, _list_hook_paths(directory, event)[:2]), directory / event)
        chained = directory / f"{event}.chained"
        if os.path.lexists(path) and not has_managed_section(path):
            _back_up_hook(chained, unless_same_as=path)
            path.rename(chained)
        _repair_self_chain(repo, path, chained, event)
        script = _read_with_backup(repo, path, event) if path.exists() else HookScript(event)
        mode = path.stat().st_mode | 0o100 if path.exists() else 0o755
        files.write_atomically(path.resolve(), script.render_script())
        path.chmod(mode)
    # A GUI client has a minimal PATH. These paths are not in the script, whose directory may be committed.
    files.write_atomically(_get_program_path(repo), os.fsencode(f"{sys.executable}\n{os.environ.get('PATH', '')}\n"))


def list_removable_hooks(repo: Repo) -> list[Path]:
    """Return the installed scripts, except those in a shared hooks directory that another repo still uses."""
    directory = get_hooks_directory(repo)
    is_repo_local = directory.is_relative_to(repo.root) or directory.is_relative_to(repo.common_dir)
    paths = [path for event in HOOK_EVENTS for path in _list_hook_paths(directory, event) if has_managed_section(path)]
    return paths if paths and (is_repo_local or _is_last_user(repo)) else []


def uninstall_hooks(repo: Repo) -> None:
    for path in list_removable_hooks(repo):
        event = path.name.partition(".")[0]
        chained = path.with_name(f"{event}.chained")
        _repair_self_chain(repo, path, chained, event)
        script = _read_with_backup(repo, path, event)
        is_superseded = path.suffix == ".legacy" and chained.is_file() and b"by pre-commit" in chained.read_bytes()
        if is_superseded:
            chained.unlink()
        if script.has_user_lines:
            _restore_user_lines(path, chained, script)
        elif os.path.lexists(chained):
            chained.replace(path)
        else:
            path.unlink()
    _get_program_path(repo).unlink(missing_ok=True)


def list_hook_statuses(repo: Repo) -> list[dict[str, Any]]:
    directory, program_path = get_hooks_directory(repo), _get_program_path(repo)
    has_program = program_path.exists() and os.access(program_path.read_bytes().partition(b"\n")[0], os.X_OK)

    def build_status(event: str) -> dict[str, Any]:
        paths = _list_hook_paths(directory, event)[:2]
        is_installed = has_program and any(has_managed_section(path) and os.access(path, os.X_OK) for path in paths)
        is_chained = os.path.lexists(directory / f"{event}.chained")
        return {"event": event, "installed": is_installed, "chained": is_chained, "file": str(directory / event)}

    return [build_status(event) for event in HOOK_EVENTS]


def _read_with_backup(repo: Repo, path: Path, event: str) -> HookScript:
    """Read the hook at `path`. If its managed section was edited, copy the file before that section is replaced."""
    script = read_script(path, event)
    if script.is_section_modified:
        backup = path.copy(_find_unused_path(path.with_name(f"{event}.backup")), preserve_metadata=True)
        message = f"The CleverAgents section of {path} was modified. That version is saved as {backup}."
        notices.post_notice(repo, message)
    return script


def _restore_user_lines(path: Path, chained: Path, script: HookScript) -> None:
    """Replace the managed section of `path` with the chained hook, so that it and the user's lines still run."""
    if not os.access(chained, os.X_OK):
        files.write_atomically(path.resolve(), script.prefix + script.suffix)
        return
    content = chained.read_bytes()
    shebang = re.match(SHELL_SHEBANG_PATTERN, content)
    if shebang and script.prefix.startswith(SHEBANG) and not chained.is_symlink() and not script.suffix.strip():
        # Merged into one file, because hook managers derive the event from $0.
        merged = shebang[0] + script.prefix.removeprefix(SHEBANG) + content[shebang.end() :]
        files.write_atomically(path.resolve(), merged)
        chained.unlink()
        return
    original = chained.rename(_find_unused_path(path.with_name(f"{script.event}.original")))
    command = f'"$(dirname "$0")/{original.name}" "$@" || exit\n'.encode()
    files.write_atomically(path.resolve(), script.prefix + command + script.suffix)


def _repair_self_chain(repo: Repo, path: Path, chained: Path, event: str) -> None:
    """If `chained` is itself our script, which recurses, move it to `path` and restore the hook that it displaced."""
    if not has_managed_section(chained):
        return
    if path.exists() and read_script(path, event) != HookScript(event):
        backup = path.rename(_find_unused_path(path.with_name(f"{event}.backup")))
        notices.post_notice(repo, f"{chained} called itself, and has replaced {path}. That file is saved as {backup}.")
    chained.replace(path)
    if displaced := [backup for backup in chained.parent.glob(f"{chained.name}.*") if backup.suffix[1:].isdecimal()]:
        max(displaced, key=lambda backup: int(backup.suffix[1:])).rename(chained)


def _find_unused_path(path: Path) -> Path:
    """Return `path` with the lowest numeric suffix that no file has."""
    candidates = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _list_hook_paths(directory: Path, event: str) -> list[Path]:
    """Return the possible paths of the script, since pre-commit and lefthook each rename an existing hook."""
    return [directory / event, directory / f"{event}.legacy", directory / f"{event}.old"]


def _is_last_user(repo: Repo) -> bool:
    owners = (Path(os.fsdecode(path.read_bytes())) for path in (files.get_state_dir() / "repos").glob("*/owner"))
    return not any(owner != repo.common_dir and (owner / "cleveragents/program").exists() for owner in owners)


def _back_up_hook(path: Path, unless_same_as: Path) -> None:
    """Rename the chained hook at `path`, which no longer runs because a hook manager has overwritten the script."""
    if path.exists() and not (unless_same_as.exists() and path.read_bytes() == unless_same_as.read_bytes()):
        path.rename(_find_unused_path(path))


def _get_program_path(repo: Repo) -> Path:
    return repo.local_dir / "program"
