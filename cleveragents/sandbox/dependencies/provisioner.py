"""Provisioning of a worktree's dependencies.

There are three layers, each overriding the previous one: the user's dependency directories, the result of `setup`, and
the packages that the plan installed with network access.
"""

import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cleveragents.core import files
from cleveragents.core.errors import Error
from cleveragents.sandbox.dependencies import directories, node, python
from cleveragents.sandbox.dependencies.store import DependencySource, DependencyStore, StoreEntry
from cleveragents.sandbox.layout import SandboxLayout

PYTHON_MANIFESTS = r"pyproject\.toml|setup\.(py|cfg)|Pipfile|[^/\n]*(requirements|constraints)[^\n]*\.(txt|in)"
MANIFEST = re.compile(
    rf"{PYTHON_MANIFESTS}|package\.json|(package-lock|npm-shrinkwrap|composer|deno)\.json|pnpm-(lock|workspace)\.yaml"
    r"|.*\.(lock|lockb|lockfile|gemspec)|pylock.*\.toml|Cargo\.toml|go\.(mod|sum|work)|Gemfile|pom\.xml|mix\.exs"
    r"|build\.gradle(\.kts)?|environment\.ya?ml|\.npmrc|\.python-version|\.nvmrc|\.tool-versions"
)
SETUP_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class BaseCommit:
    """The user's commit that a worktree's files derive from. Only a `setup` that ran on it is shared between plans."""

    list_changed_paths: Callable[[], list[str]] = list
    run_setup: Callable[[], None] = lambda: None


def is_manifest(path: str) -> bool:
    return bool(MANIFEST.fullmatch(path.rpartition("/")[2])) or ("requirements/" in path and path.endswith(".txt"))


class DependencyProvisioner:
    def __init__(
        self,
        layout: SandboxLayout,
        plan_id: str,
        setup_command: str | None,
        run_setup: Callable[[str, Path], None],
        on_note: Callable[[str], None],
        base: BaseCommit,
    ) -> None:
        self._base = base
        self._is_setup_private = False
        self._plan_id = plan_id
        self._layout = layout
        self._worktree = layout.worktree
        self._setup_command = setup_command
        self._run_setup = run_setup
        self._on_note = on_note
        self._store = DependencyStore(layout)
        self._user_sources: dict[str, DependencySource] = {}
        self._version_files: dict[str, DependencySource] = {}  # Generated files that packages need at import time.
        self._setup_entry: StoreEntry | None = None
        self._install_entry: StoreEntry | None = None
        self._setup_key = ""  # The hash of the manifests that `_setup_entry` was created for.
        self._has_copied_packages = False
        self._projects: set[str] = set()
        self._committed_paths: set[str] = set()  # Tracked files and their directories, which no layer replaces.
        self._list_tracked: Callable[[], list[str]] = list
        self._indexed_paths: list[str] | None = None
        self.plan_downloads = self._store.get_plan_downloads(plan_id)
        self.manifests: list[str] = []
        self.provisioned_paths: set[str] = set()

    def discover_dependencies(self, tracked_paths: list[str]) -> None:
        self._index_tracked_paths(tracked_paths)
        with suppress(FileNotFoundError):
            os.utime(self.plan_downloads)
        checkout = self._layout.checkout
        for path in self._list_candidate_paths():
            if _is_dependency_directory(checkout / path):
                self._user_sources[path] = DependencySource((checkout / path).resolve(), checkout)
        active_venv = Path(os.environ.get("VIRTUAL_ENV", ""))
        if active_venv.is_absolute() and python.is_virtualenv(active_venv := active_venv.resolve()):
            is_discovered = any(source.path == active_venv for source in self._user_sources.values())
            has_root_venv = any(name in self._user_sources for name in python.VIRTUALENV_NAMES)
            if not is_discovered and not has_root_venv and ".venv" not in self._committed_paths:
                self._user_sources[".venv"] = DependencySource(active_venv, checkout)
        version_files, compiled_modules = python.find_build_artifacts(checkout, tracked_paths)
        missing_files = filter(self._is_absent, version_files)
        self._version_files = {path: DependencySource(checkout / path, checkout) for path in missing_files}
        # Compiled modules are not provisioned: if the plan changed their sources, its checks would test the old code.
        if missing := [path for path in compiled_modules if self._is_absent(path)]:
            self._on_note(
                f"Commands run without the compiled modules in your checkout, such as {missing[0]}, so tests may "
                "fail or skip. Build them in the check, or list them in .worktreeinclude."
            )

    def _is_absent(self, path: str) -> bool:
        return not os.path.lexists(self._worktree / path)

    def _index_tracked_paths(self, tracked_paths: list[str]) -> None:
        if tracked_paths == self._indexed_paths:
            return
        self._indexed_paths = tracked_paths
        self.manifests = sorted(filter(is_manifest, tracked_paths))
        self._projects |= {"", *(posixpath.dirname(path) for path in self.manifests if node.NODE_MODULES not in path)}
        self._committed_paths = {*tracked_paths, *_collect_parents(tracked_paths)}

    def _list_candidate_paths(self) -> list[str]:
        names = (*python.VIRTUALENV_NAMES, node.NODE_MODULES)
        paths = (posixpath.join(project, name) for project in self._projects for name in names)
        return sorted(path for path in paths if path not in self._committed_paths)

    def has_python_manifest(self) -> bool:
        return any(re.fullmatch(PYTHON_MANIFESTS, posixpath.basename(path)) for path in self.manifests)

    def find_required_paths(self, home: Path) -> Iterator[Path]:
        """Yield the paths that the user's layer needs to read. The other layers are untrusted: commands wrote them."""
        for path, source in self._user_sources.items():
            if _is_node_modules(path):
                yield from node.find_required_paths(source)
            else:
                yield from python.find_required_paths(source, home)

    def list_store_directories(self) -> list[Path]:
        entries = (self._setup_entry, self._install_entry)
        return [entry.directory for entry in entries if entry] + self.get_download_directories()

    @property
    def setup_downloads(self) -> Path | None:
        return self._setup_entry.downloads if self._setup_entry else None

    def get_download_directories(self) -> list[Path]:
        return [path for path in (self.setup_downloads, self.plan_downloads) if path and path.is_dir()]

    def create_plan_downloads(self) -> Path:
        if not self.plan_downloads.is_dir():
            self._store.prune_entries()
            self.plan_downloads.mkdir(parents=True, exist_ok=True)
        return self.plan_downloads

    def has_plan_packages(self) -> bool:
        return self._is_setup_private or bool(self._install_entry) or self.plan_downloads.is_dir()

    def list_virtualenvs(self) -> list[str]:
        return [path for path in self._list_candidate_paths() if python.is_virtualenv(self._worktree / path)]

    def provision_worktree(self, list_tracked: Callable[[], list[str]], *, copy: bool) -> None:
        """Reapply all layers, which discards the changes that commands made to them."""
        self._list_tracked = list_tracked
        if self._version_files:  # The plan may since have committed one.
            self._index_tracked_paths(list_tracked())
        self._resolve_layers()
        self._apply_layers(copy=copy)

    def refresh_layers(self, *, copy: bool, force: bool) -> None:
        """Before a command, reapply the layers if a manifest changed, `force` is set or `copy` is newly set."""
        has_new_manifests = bool(self._setup_command) and self._compute_setup_key() != self._setup_key
        if has_new_manifests:
            self._resolve_layers()
        if force or has_new_manifests or (copy and not self._has_copied_packages):
            self._apply_layers(copy=copy)

    def _resolve_layers(self) -> None:
        if self._setup_command:
            self._index_tracked_paths(self._list_tracked())
            if (key := self._compute_setup_key()) != self._setup_key:
                self._setup_entry, self._install_entry, self._setup_key = None, None, ""
                self._setup_entry = self._resolve_setup_result(self._setup_command, key)
                self._setup_key = self._compute_setup_key()
        self._install_entry = self._store.find_entry(self._get_install_key())

    def _resolve_setup_result(self, command: str, key: str) -> StoreEntry:
        """Return the result for `key`. Setup can run any source file, so a result from edited files is per plan."""
        self._is_setup_private = False
        if entry := self._find_setup_result(key):
            return entry
        if not (changed_paths := self._base.list_changed_paths()):
            return self._create_setup_result(command, key, key_prefix="")
        key_prefix = f"{self._plan_id}-"
        if not any(map(is_manifest, changed_paths)) and not self._find_setup_result(key_prefix + key):
            self._base.run_setup()
            if entry := self._find_setup_result(key):
                return entry
        self._is_setup_private = True
        return self._create_setup_result(command, key_prefix + key, key_prefix)

    def _find_setup_result(self, key: str) -> StoreEntry | None:
        return entry if (entry := self._store.find_entry(key)) and entry.downloads else None

    def _compute_setup_key(self) -> str:
        digest = hashlib.sha256(os.fsencode(self._setup_command or ""))
        for path in self.manifests:
            content = directories.read_regular_file(self._worktree / path)
            digest.update(os.fsencode(f"\0{path}\0") + hashlib.sha256(content).digest())
        return f"setup-{digest.hexdigest()[:32]}"

    def _get_install_key(self) -> str:
        """Return a key that is specific to the plan, and to the `setup` result that its installs are based on."""
        return f"added-{self._plan_id}-{self._setup_entry.directory.name if self._setup_entry else 'lent'}"

    def _apply_layers(self, *, copy: bool) -> None:
        setup_sources = self._setup_entry.sources if self._setup_entry else {}
        installs = self._install_entry.sources if self._install_entry else {}
        sources = self._user_sources | self._version_files | setup_sources | installs
        # The plan may since have committed a file that setup creates.
        sources = {path: source for path, source in sources.items() if path not in self._committed_paths}
        stale_paths = {*self.provisioned_paths, *sources} - self._committed_paths
        directories.discard_paths((self._worktree / path for path in stale_paths), self._layout.trash)
        self.provisioned_paths, self._has_copied_packages = set(), copy
        for path, source in sources.items():
            target = self._worktree / path
            if not (target.parent.is_dir() and directories.is_real_path(target.parent)):
                continue
            self.provisioned_paths.add(path)
            if source.path.is_symlink() or not _is_dependency_directory(source.path, path):
                directories.copy_paths([source.path], target.parent)
                continue
            if _is_node_modules(path):
                node.create_overlay(source, path, self._worktree, copy=copy)
            elif path in installs:
                python.restore_virtualenv(source, path, self._worktree)
            else:
                python.create_overlay(source, path, self._worktree)
            directories.replace_file(target / ".gitignore", b"*\n")

    def get_install_fingerprints(self, cwd: str = "") -> dict[str, set[object]]:
        self._projects.add(cwd)
        return {
            path: (node if _is_node_modules(path) else python).get_install_fingerprint(directory)
            for path in self._list_candidate_paths()
            if _is_dependency_directory(directory := self._worktree / path) and directories.is_real_path(directory)
        }

    def save_installs(self, old_fingerprints: dict[str, set[object]]) -> None:
        """Store the directories that changed since `old_fingerprints`, for later worktrees of this plan."""
        fingerprints = self.get_install_fingerprints()
        if not (changed_paths := {path for path in fingerprints if fingerprints[path] != old_fingerprints.get(path)}):
            return
        old_entry = self._install_entry
        retained_paths = old_entry.sources.keys() & fingerprints.keys() if old_entry else set()
        self._install_entry = self._store.save_entry(changed_paths | retained_paths)
        self._store.publish_entry(self._get_install_key(), self._install_entry)
        self.provisioned_paths |= changed_paths
        if old_entry:
            directories.discard_paths([old_entry.directory], self._layout.trash)

    def _create_setup_result(self, command: str, key: str, key_prefix: str) -> StoreEntry:
        if not (lock := files.acquire_lock(self._store.get_lock_path(key))):
            self._on_note("Waiting for another plan's run of setup")
            lock = files.acquire_lock(self._store.get_lock_path(key), timeout=2 * SETUP_TIMEOUT_SECONDS)
        if not lock:
            raise Error("setup_busy", "Another plan is still running setup.", "Stop that plan, and try again.")
        with lock:
            if entry := self._find_setup_result(key):
                return entry
            self._on_note(f"Running setup: {command}")
            self._apply_layers(copy=True)
            tracked = self._list_tracked()
            untracked = set(_find_untracked_paths(self._worktree, tracked))
            old_fingerprints = self.get_install_fingerprints()
            downloads = self._store.create_directory()
            try:
                self._run_setup(command, downloads)
            except BaseException:
                directories.discard_paths([downloads], self._layout.trash)
                raise
            finally:
                outputs = set(_find_untracked_paths(self._worktree, tracked)) - untracked
                self.provisioned_paths |= outputs
            fingerprints = self.get_install_fingerprints()
            outputs |= {path for path in fingerprints if fingerprints[path] != old_fingerprints.get(path)}
            entry = self._store.save_entry(outputs, downloads)
            for name in {key, key_prefix + self._compute_setup_key()}:  # Setup may have updated a lock file.
                self._store.publish_entry(name, entry)
            return entry


def _is_node_modules(path: str) -> bool:
    return posixpath.basename(path) == node.NODE_MODULES


def _is_dependency_directory(directory: Path, path: str = "") -> bool:
    return os.path.isdir(directory) if _is_node_modules(path or directory.name) else python.is_virtualenv(directory)


def _collect_parents(paths: list[str]) -> set[str]:
    parents = {""}
    for path in paths:
        while (path := path.rpartition("/")[0]) not in parents:
            parents.add(path)
    return parents


def _find_untracked_paths(worktree: Path, tracked_paths: list[str]) -> Iterator[str]:
    """Yield the outermost paths in `worktree` that contain no tracked file."""
    parents = _collect_parents(tracked_paths)
    tracked_entries = {*tracked_paths, *parents, ".git"}
    for parent in parents:
        if (directory := worktree / parent).is_dir() and directories.is_real_path(directory):
            yield from {posixpath.join(parent, name) for name in os.listdir(directory)} - tracked_entries
