"""The bubblewrap backend: private mount, PID and network namespaces that contain only the allowed paths."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from cleveragents.sandbox.backends.access import AccessPolicy, is_within, select_outermost_paths

TMP = Path("/tmp")
MAX_REDIRECT_SYMLINKS = 1000  # bubblewrap accepts at most 9,000 arguments. Directories have priority.


def build_arguments(access: AccessPolicy, cwd: Path) -> list[str]:
    """Return options that bubblewrap 0.8 supports. The reaper has already detached from the terminal's session."""
    readable = select_outermost_paths(access.readable)
    mounted = [*readable, *access.writable]
    links = select_outermost_paths(access.symlinks)
    links = [link for link in links if not any(is_within(link, path) or is_within(path, link) for path in mounted)]
    exposed = [*mounted, *links]
    # /tmp is private and writable, but its subdirectories that only contain a mount point must be read-only.
    mount_parents = sorted({TMP / path.parts[2] for path in exposed if is_within(path, TMP) and len(path.parts) > 3})
    mount_parents = [path for path in mount_parents if path not in mounted]

    options: list[str | Path] = ["--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    if access.allows_network:
        options.append("--share-net")
    options += ["--proc", "/proc", "--dev", "/dev", "--bind", access.temp, TMP]
    for path in mount_parents:
        options += ["--tmpfs", path]
    for path in readable:
        options += ["--ro-bind-try", path, path]
    for path in access.writable:
        options += ["--bind", path, path]
    for path in access.protected:
        options += ["--ro-bind", path, path]
    for path in links:
        options += ["--symlink", access.symlinks[path], path]
    if access.path_redirect:
        hidden, target = access.path_redirect
        options += ["--dir", hidden]
        for link in islice(_iter_redirect_symlinks(str(hidden), str(target), exposed), MAX_REDIRECT_SYMLINKS):
            options += ["--symlink", *link]
    for path in (*mount_parents, Path("/")):
        options += ["--remount-ro", path]
    return [*map(str, options), "--chdir", str(cwd), "--"]


def _iter_redirect_symlinks(hidden: str, target: str, mount_paths: list[Path]) -> Iterator[tuple[str, str]]:
    """Yield (target, name) for the symlinks that mirror `target` in `hidden`, except at `mount_paths`.

    With a single bind mount, the nested mounts would pin their directories in `target`, and `rm -r .venv` would fail.
    """
    mount_paths = [path for path in mount_paths if is_within(path, hidden)]
    if hidden in map(str, mount_paths) or not os.access(target, os.R_OK):
        return
    for entry in sorted(os.scandir(target), key=lambda entry: not entry.is_dir(follow_symlinks=False)):
        name = f"{hidden}/{entry.name}"
        if not any(is_within(path, name) for path in mount_paths):
            yield entry.path, name
        elif entry.is_dir(follow_symlinks=False):
            yield from _iter_redirect_symlinks(name, entry.path, mount_paths)
